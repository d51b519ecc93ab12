"""Engram: tables of n-grams, whose rows are added to the streams. They stay in their files."""

import math
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from rorqual.backends.ops import Ops, RmsNorm, T, Tensor
from rorqual.backends.sparse import NgramRows, Ngrams
from rorqual.core.errors import StartupError
from rorqual.models.deepseek_v41.config import Config
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import TILE
from rorqual.models.ngrams import map_rows, prime_moduli
from rorqual.util.tokenizers_compat import compile_spec, make_normalizer


class Engram:
    def __init__(self, weights: Checkpoint, config: Config, layer: int, classes: list[int]) -> None:
        name, nth = f"layers.{layer}.engram", config.engram_layer_ids.index(layer)
        rows, dim = config.engram_num_embeddings[nth], config.engram_head_dim
        moduli = moduli_of(config, nth)
        if sum(moduli) > rows:
            raise StartupError(
                f"{weights.name}: engram_num_embeddings is {rows} for layer {layer}, "
                f"but its hashes need {sum(moduli)} rows"
            )
        values = weights.bytes(f"{name}.embed.weight", "F8_E4M3", rows, dim)
        scales = weights.bytes(f"{name}.embed.scale", "F8_E8M0", rows, dim // TILE)
        shape = (config.hc_mult, config.hidden_size)
        query, key = (weights.tensor(f"{name}.{side}_weight", *shape) for side in "qk")
        gain = replace(
            query,
            shape=(math.prod(shape),),
            dtype="F32",
            read=lambda: (query.read().astype(np.float32) * key.read().astype(np.float32)).ravel(),
        )
        self.norm = RmsNorm(gain, config.rms_norm_eps)
        self.kv = weights.linear(len(moduli) * dim, {f"{name}.wkv": (shape[0] + 1) * shape[1]})
        table = np.array(classes, np.float32)
        self.ngrams = Ngrams(
            classes=Tensor("classes", table.shape, "F32", query.file, lambda: table),
            pad=classes[config.engram_pad_token_id],
            multipliers=multipliers_of(config, layer),
            moduli=moduli,
            dim=dim,
            map=lambda: NgramRows([map_rows(values, rows)], map_rows(scales, rows)),
            files=(values, scales),
        )

    def __call__(self, ops: Ops[T], streams: T) -> T:
        found = ops.linear(ops.look_up(self.ngrams), self.kv)
        return ops.inject(streams, found, self.norm, residual=streams)


def multipliers_of(config: Config, layer: int) -> tuple[int, ...]:
    """Give a layer's hash multipliers: odd, and such that no product passes 63 bits."""
    bound = max((2**63 - 1) // config.engram_compressed_vocab_size // 2, 1)
    drawn = np.random.default_rng(10007 * layer).integers(0, bound, config.engram_max_ngram_size)
    return tuple(2 * int(value) + 1 for value in drawn)


def moduli_of(config: Config, nth: int) -> tuple[int, ...]:
    each = (config.engram_max_ngram_size - 1) * config.engram_n_heads
    return prime_moduli(config.engram_vocab_size, each, nth)


def read_classes(checkpoint: Checkpoint, config: Config) -> list[int]:
    """Give each token a number for its text, with case, accents and spacing set aside."""
    path = checkpoint.folder / "tokenizer.json"
    try:
        tokenizer = compile_spec(Tokenizer.from_file(str(path)))
    except Exception as error:  # The library raises no narrower type.
        raise StartupError(f"Engram needs {path}, which cannot be read: {error}") from None
    steps = [{"type": name} for name in ("NFKC", "NFD", "StripAccents", "Lowercase")]
    one_space = {"type": "Replace", "pattern": {"Regex": r"[ \t\r\n]+"}, "content": " "}
    plain = make_normalizer({"type": "Sequence", "normalizers": [*steps, one_space]})
    trim = make_normalizer({"type": "Strip", "strip_left": True, "strip_right": True})

    def key(token: int) -> str:
        text: str = tokenizer.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:
            return str(tokenizer.id_to_token(token))
        spaced = plain(text)
        return spaced if spaced == " " else trim(spaced) or text

    numbers: dict[str, int] = {}
    tokens = range(tokenizer.get_vocab_size())
    classes = [numbers.setdefault(key(token), len(numbers)) for token in tokens]
    if len(numbers) != config.engram_compressed_vocab_size or len(tokens) > config.vocab_size:
        raise StartupError(
            f"{path} does not fit Engram's tables: its {len(tokens)} tokens make {len(numbers)} "
            f"classes, but engram_compressed_vocab_size is {config.engram_compressed_vocab_size} "
            f"and vocab_size is {config.vocab_size}"
        )
    return classes + [0] * (config.vocab_size - len(tokens))  # No text makes those that pad.
