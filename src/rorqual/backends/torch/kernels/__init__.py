"""The kernels in Triton.

A row's bits do not depend on its batch. Tiles and the order of every sum follow from the model's
shapes alone, nothing is added atomically, and one compiled kernel serves every size of batch.
"""

from rorqual.backends.torch.kernels.attention import attend, plan_limits
from rorqual.backends.torch.kernels.caching import cache_heads, cache_mla
from rorqual.backends.torch.kernels.indexer import highest, score, score_blocks
from rorqual.backends.torch.kernels.products import grouped_product, product
from rorqual.backends.torch.kernels.recurrent import convolve, recur
from rorqual.backends.torch.kernels.routing import combine, group, route
from rorqual.backends.torch.kernels.rows import gate, inject, normalise, weigh_streams
from rorqual.backends.torch.kernels.sampling import log_softmax, penalise, sample_tokens
from rorqual.backends.torch.kernels.sparse import attend_sparse, pack

__all__ = [
    "attend", "attend_sparse", "cache_heads", "cache_mla", "combine", "convolve", "gate", "group",
    "grouped_product", "highest", "inject", "log_softmax", "normalise", "pack", "penalise",
    "plan_limits", "product", "recur", "route", "sample_tokens", "score", "score_blocks",
    "weigh_streams",
]  # fmt: skip
