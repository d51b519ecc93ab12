"""The kernels in plain PyTorch: for devices without Triton, and as the reference for its kernels.

PyTorch chooses the order of a sum by the shape of a batch, so these cannot promise the same bits.
"""

from rorqual.backends.torch.plain.heads import attend, cache_heads, cache_mla, plan_limits
from rorqual.backends.torch.plain.products import combine, group, grouped_product, product, route
from rorqual.backends.torch.plain.recurrent import convolve, recur
from rorqual.backends.torch.plain.rows import gate, inject, normalise, weigh_streams
from rorqual.backends.torch.plain.sampling import log_softmax, penalise, sample_tokens
from rorqual.backends.torch.plain.sparse import attend_sparse, highest, pack, score, score_blocks

__all__ = [
    "attend", "attend_sparse", "cache_heads", "cache_mla", "combine", "convolve", "gate", "group",
    "grouped_product", "highest", "inject", "log_softmax", "normalise", "pack", "penalise",
    "plan_limits", "product", "recur", "route", "sample_tokens", "score", "score_blocks",
    "weigh_streams",
]  # fmt: skip
