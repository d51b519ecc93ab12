"""Per-layer embeddings (PLE): a table of n-grams, whose rows are added to the streams."""

from dataclasses import replace
from itertools import accumulate

import numpy as np

from rorqual.backends.blocks import GGUF_TYPES, Array, read_finite
from rorqual.backends.ops import Ops, RmsNorm, T, Tensor
from rorqual.backends.recurrent import Convolution
from rorqual.backends.sparse import NgramRows, Ngrams
from rorqual.core.errors import StartupError
from rorqual.models.blocks import read_norm
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import derived
from rorqual.models.ngrams import map_rows, prime_moduli
from rorqual.models.qwen4_exp.config import Config

_TYPES = ("BF16", "F16", "F32", "F8_E4M3", *GGUF_TYPES)
_GGUF_TABLE = "model.ngram_embedding"  # Such a file has one, outside its layers.


class PerLayerEmbedding:
    def __init__(self, weights: Checkpoint, config: Config, index: int) -> None:
        name, self.hidden = f"{config.layer_name(index)}.ple", config.hidden_size
        width, inputs = config.hc_count * self.hidden, config.ple_embed_dim or self.hidden
        self.kv = weights.linear(
            inputs, {f"{name}.key_proj": width, f"{name}.value_proj": self.hidden}
        )
        key, query, self.before_convolution = (
            read_norm(weights, config, f"{name}.norm_{side}", width)
            for side in ("key", "query", "conv")
        )
        gain = replace(key.gain, read=lambda: key.gain.read() * query.gain.read())
        self.norm = RmsNorm(gain, key.epsilon)
        kernel = weights.tensor(f"{name}.conv1d.weight", width, 1, config.ple_conv_kernel_size)
        self.convolution = Convolution(_dilated(kernel, config.ngram_size), silu=True)
        nth = sorted(set(config.ple_layer_ids or ())).index(index + 1)
        table = f"{name}.ple_embedding.ngram_embedding"
        if weights.find_stored(f"{_GGUF_TABLE}.weight"):
            table = _GGUF_TABLE
        self.ngrams = _read_ngrams(weights, config, table, nth, inputs // config.ngram_heads)
        self.scale = weights.find_stored(f"{table}.weight_scale")  # An FP8 table has one.
        moduli = self.ngrams.moduli
        implied = {
            "layer_multipliers": self.ngrams.multipliers,
            "ngram_heads_vocab_sizes": moduli,
            "ngram_heads_offsets": tuple(accumulate(moduli[:-1], initial=0)),
        }
        self.constants = {  # Of the hashes. The checkpoint may store them too.
            stored: values
            for each, values in implied.items()
            if (stored := weights.find_stored(f"{name}.ple_embedding.{each}"))
        }

    def __call__(self, ops: Ops[T], streams: T) -> T:
        for stored, implied in self.constants.items():
            if not np.array_equal(stored.read(), implied):
                fault = "differs from what config.json implies, which is not supported"
                raise StartupError(f"{stored.file}: tensor {stored.name} {fault}")
        scale = float(read_finite(self.scale).item()) if self.scale else 1.0
        rows = ops.add(ops.look_up(self.ngrams), scale=scale)
        values = ops.inject(streams, ops.linear(rows, self.kv), self.norm)
        normed = ops.group_norm(values, self.hidden, *self.before_convolution)
        return ops.add(streams, ops.add(values, ops.convolve(normed, self.convolution)))


def _dilated(kernel: Tensor, step: int) -> Tensor:
    """Spread a convolution's taps `step` tokens apart, with zeros between them."""
    shape = (kernel.shape[0], (kernel.shape[2] - 1) * step + 1)

    def spread(stored: Array) -> Array:
        taps = np.zeros(shape, stored.dtype)
        taps[:, ::step] = stored[:, 0]
        return taps

    return derived(kernel, shape, spread)


def _read_ngrams(weights: Checkpoint, config: Config, name: str, nth: int, dim: int) -> Ngrams:
    """Read a table, which is stored whole or in shards of consecutive rows."""
    base = config.ngram_vocab_size_base
    moduli = config.ngram_heads_vocab_sizes or prime_moduli(base, config.ngram_heads, nth)
    rows = sum(moduli) + -sum(moduli) % config.make_ngram_vocab_size_divisible_by
    shards = {f"{name}.weight": rows}
    if not (first := weights.find_stored(f"{name}.weight")):
        first = weights.find_stored(f"{name}.shard_0.weight")
        most = -(-rows // config.split_ngram_parts)
        starts = enumerate(range(0, rows, most))
        shards = {f"{name}.shard_{i}.weight": min(most, rows - start) for i, start in starts}
    kind = first.dtype if first and first.dtype in _TYPES else _TYPES[0]
    files = {weights.bytes(shard, kind, count, dim): count for shard, count in shards.items()}
    if (kind == "F8_E4M3") != bool(weights.find_stored(f"{name}.weight_scale")):
        raise StartupError(f"{weights.name}: {name} must have a weight_scale if, and only if, FP8")
    eos = np.ravel(config.eos_token_id or 0)[0].item()
    ids, file = np.arange(config.vocab_size, dtype=np.float32), next(iter(files)).path
    return Ngrams(
        classes=Tensor("classes", ids.shape, "F32", file, lambda: ids),
        pad=eos,
        multipliers=config.layer_multipliers or multipliers_of(config, nth),
        moduli=moduli,
        dim=dim,
        map=lambda: NgramRows([map_rows(file, count) for file, count in files.items()]),
        files=tuple(files),
        separator=eos,
        dtype=kind,
    )


def multipliers_of(config: Config, nth: int) -> tuple[int, ...]:
    """Draw a table's hash multipliers by SplitMix64: odd, and with no product past 63 bits."""
    bound, drawn = max((2**63 - 1) // config.vocab_size // 2, 1), []
    for step in range(2, config.ngram_size + 2):
        x = (config.seed + 10007 * nth + step * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            x = (x ^ x >> shift) * factor % 2**64
        drawn.append(2 * (x % bound) + 1)
    return tuple(drawn)
