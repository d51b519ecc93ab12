"""Steps that undo the converter's changes to a layer's tensors, in place and under their names.

A quantised block spans many columns, so only rows are ever moved.
"""

import math
from collections.abc import Mapping
from decimal import Context, Decimal

import numpy as np

from rorqual.backends.blocks import Array
from rorqual.backends.ops import Tensor
from rorqual.models.loaders.gguf.header import Json
from rorqual.models.loaders.tensors import derived, reshaped, some_rows, widened

Tensors = dict[str, Tensor]

_CONVOLUTIONS = ("ssm_conv1d.weight", "shortconv.conv.weight", "ple_conv1d.weight")
_VECTORS = ("ssm_a", "ssm_d", "ssm_norm.weight")


def split(tensors: Tensors, fused: str, sizes: Mapping[str, int]) -> None:
    """Replace a tensor, if it is there, by its consecutive parts of so many rows."""
    if not (whole := tensors.pop(fused, None)):
        return
    rows, first = whole.shape[-2:][0], 0
    if rows != sum(sizes.values()) or min(sizes.values()) < 1 or sizes.keys() & tensors.keys():
        raise ValueError(f"tensor {whole.name} of shape {list(whole.shape)} does not fit its layer")
    for name, size in sizes.items():
        tensors[name] = some_rows(whole, first, size)
        first += size


def split_experts(tensors: Tensors) -> None:
    if fused := tensors.get(name := "ffn_gate_up_exps.weight"):
        halves = ("ffn_gate_exps.weight", "ffn_up_exps.weight")
        split(tensors, name, dict.fromkeys(halves, fused.shape[-2:][0] // 2))


def split_qkv(tensors: Tensors, *, gated: bool) -> None:
    """Split attention's fused map. A delta net's has the same name, but no attn_output."""
    for role in ("weight", "bias"):
        fused, out = tensors.get(f"attn_qkv.{role}"), tensors.get("attn_output.weight")
        if fused and out:
            queries = out.shape[-1] * (1 + gated)
            keys = (fused.shape[0] - queries) // 2
            sizes = {f"attn_q.{role}": queries, f"attn_k.{role}": keys, f"attn_v.{role}": keys}
            split(tensors, f"attn_qkv.{role}", sizes)


def restore_small_tensors(tensors: Tensors) -> None:
    """Give routers and recurrent layers' parameters in floats, and in their original shapes."""
    for name, tensor in tensors.items():
        if name in _CONVOLUTIONS:
            tensors[name] = reshaped(tensor, tensor.shape[0], 1, math.prod(tensor.shape[1:]))
        elif name in _VECTORS:
            tensors[name] = reshaped(tensor, math.prod(tensor.shape))
        elif name == "ffn_gate_inp_shexp.weight":
            tensors[name] = reshaped(tensor, 1, math.prod(tensor.shape))
        elif name == "ffn_gate_inp.weight":
            tensors[name] = widened(tensor)
    if rates := tensors.get("ssm_a"):
        tensors["ssm_a"] = derived(rates, rates.shape, _log_rates)


def _log_rates(negated: Array) -> Array:
    """Invert -exp(x), in decimal, since the last bits of libm's `log` differ between machines."""
    exact = Context(prec=20, traps=[])
    rates = np.where(negated == 0, np.finfo(np.float32).tiny, -negated.astype(np.float32))
    return np.array([float(Decimal(rate).ln(exact)) for rate in rates.tolist()], np.float32)


def gains_without_one(tensors: Tensors, config: Json) -> None:
    """Take from each norm's gain the 1 that the family adds. A delta net's norm has none."""
    for name, tensor in tensors.items():
        if "norm" in name and name != "ssm_norm.weight":
            gain = widened(tensor)
            tensors[name] = derived(gain, gain.shape, lambda each: each.astype(np.float64) - 1)


def rope_halves_apart(tensors: Tensors, config: Json) -> None:
    """Reorder RoPE's pairs of channels from side by side to half a head apart."""

    def reorder(rows: Array) -> Array:
        pairs = rows.reshape(len(rows) // config["head_dim"], -1, 2, rows[0].size)
        return pairs.swapaxes(1, 2).reshape(rows.shape)

    for name, tensor in tensors.items():
        if name.startswith(("attn_q.", "attn_k.")):
            tensors[name] = derived(tensor, tensor.shape, reorder)
