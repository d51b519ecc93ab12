"""What mlx-lm lacks of DeepSeek-V4.1, in plain NumPy around its layers: Engram, drafter, vision.

Each function takes the few settings that tests get wrong on purpose.
"""

import json
import math
import os
import re
import unicodedata
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from PIL import ImageOps
from tokenizers import Tokenizer

os.environ["MLX_DISABLE_COMPILE"] = "1"  # It would call a C++ compiler.

import mlx.core as mx
from mlx_lm.models import deepseek_v41 as mlx_v41


def norm(x, epsilon=1e-20):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def classes_of(tokenizer):
    keys = []
    for token in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token], skip_special_tokens=False)
        apart = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text))
        bare = "".join(c.lower() for c in apart if not unicodedata.category(c).startswith("M"))
        key = re.sub("[ \t\r\n]+", " ", bare)
        key = key if key == " " else key.strip()
        keys.append(tokenizer.id_to_token(token) if "\ufffd" in text else key or text)
    distinct = list(dict.fromkeys(keys))
    return [distinct.index(key) for key in keys]


def canvas_size(width, height, vision):
    patch, budget = vision["patch_size"], vision["max_image_tokens"]
    cell = patch * vision["downsample_ratio"]
    if width * height < vision["min_pixels"]:
        growth = (vision["min_pixels"] / (width * height)) ** 0.5
        width, height = int(width * growth), int(height * growth)
    if math.ceil(height / cell) * (math.ceil(width / cell) + 1) + 2 <= budget:
        return width + -width % patch, height + -height % patch
    wide = math.sqrt((budget - 2) / (height / width) + 1 / 4) - 1 / 2
    tall = wide * (height / width)
    if wide < 1:
        return cell, (budget - 2) // 2 * cell
    if tall < 1:
        return (budget - 3) * cell, cell
    factor = min(cell * math.floor(wide) / width, cell * math.floor(tall) / height)
    return tuple(math.floor(side * factor / patch) * patch for side in (width, height))


def exact_gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


class Reference:
    """Of a checkpoint that was written with `floats`."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.text = SimpleNamespace(**self.config["text_config"])
        self.classes = classes_of(Tokenizer.from_file(str(folder / "tokenizer.json")))
        self.weights = {
            name: np.array(array if array.dtype == mx.uint8 else array.astype(mx.float32))
            for file in folder.glob("*.safetensors")
            for name, array in mx.load(str(file)).items()
        }
        self.layers = self._mlx_layers("layers")
        self.draft_layers = self._mlx_layers(
            "mtp",
            num_hidden_layers=self.text.num_nextn_predict_layers,
            compress_ratios=[0] * self.text.num_nextn_predict_layers,
            kv_source_layer_ids=[],
            index_source_layer_ids=[],
            n_routed_experts=self.text.dspark_n_routed_experts,
            num_experts_per_tok=self.text.dspark_num_experts_per_tok,
        )

    def _mlx_layers(self, prefix, **changes):
        text = vars(self.text) | changes | {"engram_layer_ids": []}
        model = mlx_v41.Model(mlx_v41.ModelArgs.from_dict(self.config | {"text_config": text}))
        own = {
            name.replace(prefix, "layers", 1): mx.array(array)
            for name, array in self.weights.items()
            if re.match(rf"{prefix}\.\d+\.(attn|ffn|hc)", name)
        }
        ends = {f"{name}.weight" for name in ("embed", "norm", "head")}
        own |= {name: mx.array(self.weights[name]) for name in ends}
        model.load_weights(list(model.sanitize(own).items()))
        return model.layers

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def normed(self, name, x, epsilon=1e-20):
        return norm(x, epsilon) * self.weights[f"{name}.weight"]

    def run(self, tokens, image_rows=(), image_bias="bias_vl", **engram):
        """The logits, and the mean stream as it enters each layer. Images have the token -1."""
        tokens = np.array(tokens)
        x = self.weights["embed.weight"][tokens]
        x[tokens < 0] = np.reshape(image_rows, (-1, x.shape[-1]))
        (streams, shares), shared, entering = self._spread(x), {}, []
        seen = np.arange(tokens.shape[1])[:, None] - np.arange(self.text.sliding_window)
        seen = mx.array(np.tile(np.maximum(seen, -1), (len(tokens), 1, 1)))
        for i, layer in enumerate(self.layers):
            if i in self.text.engram_layer_ids:
                streams = mx.array(self._engram(i, tokens, np.array(streams), **engram))
            entering.append(np.array(streams).mean(2))
            biases = (self.weights[f"layers.{i}.ffn.gate.{name}"] for name in (image_bias, "bias"))
            by_row = np.where(tokens.reshape(-1, 1) < 0, *biases)
            layer.mlp.gate.e_score_correction_bias = mx.array(by_row)
            cache = mlx_v41.LayerCache(self.text.sliding_window)
            streams, shares = layer(
                streams, shares, start_pos=0, window_idx=seen, cache=cache, shared=shared
            )
        return self.linear("head", self.normed("norm", self._merge(streams, shares))), entering

    def _spread(self, x):
        streams = np.stack([x] * self.text.hc_mult, 2)
        shares = np.zeros(streams.shape[:3], np.float32)
        shares[..., 0] = 1
        return mx.array(streams), mx.array(shares)

    def _merge(self, streams, shares):
        return np.einsum("btsc,bts->btc", np.array(streams), np.array(shares))

    def _engram(self, layer, tokens, streams, gate_scale=1.0, **hashing):
        name, (*lead, count, width) = f"layers.{layer}.engram", streams.shape
        rows = np.array([self.table_rows(layer, each, **hashing) for each in tokens.tolist()])
        values = self.weights[f"{name}.embed.weight"][rows].view(ml_dtypes.float8_e4m3fn)
        scales = 2.0 ** (self.weights[f"{name}.embed.scale"][rows] - 127.0)
        found = (values.astype(np.float64) * scales.repeat(32, -1)).reshape(*lead, -1)
        made = self.linear(f"{name}.wkv", found).reshape(*lead, count + 1, width)
        query = norm(streams) * self.weights[f"{name}.q_weight"]
        key = norm(made[:, :, :count]) * self.weights[f"{name}.k_weight"]
        match = gate_scale * (query * key).sum(-1, keepdims=True) / math.sqrt(width)
        gate = sigmoid(np.sign(match) * np.sqrt(np.maximum(abs(match), 1e-6)))
        gate[tokens < 0] = 0
        return (streams + gate * made[:, :, count:]).astype(np.float32)

    def table_rows(self, layer, tokens, look_back=3, lag=0, images_end_ngrams=True):
        text, heads = self.text, self.text.engram_n_heads
        numbers = range(text.engram_vocab_size, 4 * text.engram_vocab_size)
        primes = [n for n in numbers if all(n % d for d in range(2, n))]
        primes = primes[text.engram_layer_ids.index(layer) * 3 * heads :][: 3 * heads]
        bound = (2**63 - 1) // text.engram_compressed_vocab_size // 2
        odd = 2 * np.random.default_rng(10007 * layer).integers(0, bound, 4) + 1
        pad = self.classes[text.engram_pad_token_id]
        history, grams = [pad] * 4, []
        for token in [-1] * lag + tokens[: len(tokens) - lag]:
            if token < 0 and images_end_ngrams:
                history = [pad] * 4
            newest = pad if token < 0 else self.classes[token]
            history = [newest, *history[:look_back], pad, pad, pad][:4]
            grams.append(history)
        hashes = np.bitwise_xor.accumulate(np.array(grams) * odd, 1)[:, 1:].repeat(heads, 1)
        return hashes % primes + np.cumsum([0, *primes[:-1]])

    def draft(self, entering, anchors, position, *, wider=0, later=0, markov=1.0, causal=False):
        """The likeliest tokens after the anchors, which are at `position`, and the confidences."""
        text, size = self.text, self.text.dspark_block_size
        last, first = f"mtp.{len(self.draft_layers) - 1}", position - text.sliding_window - wider
        taps = np.concatenate([entering[i] for i in text.dspark_target_layer_ids], -1)
        context = self.normed("mtp.0.main_norm", self.linear("mtp.0.main_proj", taps))
        context = mx.array(context[:, max(first, 0) : position])
        block = [[anchor] + [text.dspark_noise_token_id] * (size - 1) for anchor in anchors]
        streams, shares = self._spread(self.weights["embed.weight"][block])
        seen = np.tile(np.arange(context.shape[1] + size), (len(anchors), size, 1))
        if causal:
            seen[seen > context.shape[1] + np.arange(size)[:, None]] = -1
        for layer in self.draft_layers:
            attention, cache = layer.self_attn, mlx_v41.LayerCache(seen.shape[-1])
            rows = attention.kv_norm(attention.kv_proj(context))
            turning = {"rope_dim": attention.rope_dim, "offset": max(first, 0)}
            cache.window = mlx_v41._fake_quant_fp8(
                mlx_v41._apply_rope(rows, attention.rope, **turning)
            )
            place = {"start_pos": position + later, "window_idx": mx.array(seen)}
            streams, shares = layer(streams, shares, cache=cache, shared={}, **place)
        tokens, confidences = [np.array(anchors)], []
        for state in self._merge(streams, shares).swapaxes(0, 1):
            before = self.weights[f"{last}.markov_head.embed.weight"][tokens[-1]]
            logits = self.linear("head", self.normed(f"{last}.norm", state))
            logits += markov * self.linear(f"{last}.markov_head.head", before)
            tokens.append(logits.argmax(-1))
            odds = self.linear(f"{last}.confidence_head.proj", np.hstack([state, markov * before]))
            confidences.append(sigmoid(odds[:, 0]))
        return np.transpose(tokens[1:]), np.transpose(confidences)

    def span(self, picture, shift=0, **tower):
        """The rows of a PIL image."""
        vision, weights = self.config["vision_config"], self.weights
        patch, side = vision["patch_size"], vision["downsample_ratio"]
        canvas = ImageOps.pad(picture, canvas_size(*picture.size, vision), color=(127,) * 3)
        planes = np.asarray(canvas).transpose(2, 0, 1) / 255 * 2 - 1
        down, across = canvas.height // patch, canvas.width // patch
        places = np.array([(y, x) for y in range(down) for x in range(across)])
        patches = [planes[:, y : y + patch, x : x + patch].ravel() for y, x in places * patch]
        states = self._tower(np.array(patches), places, **tower)
        grid = np.zeros((states.shape[1], down + side + shift, across + side))
        grid[:, places[:, 0] + shift, places[:, 1]] = states.T
        rows = [weights["image_start"]]
        for y in range(0, down, side):
            for x in range(0, across, side):
                inner = self.linear("aligner.w1", grid[:, y : y + side, x : x + side].ravel())
                rows.append(self.linear("aligner.w2", exact_gelu(inner)))
            rows.append(weights["image_newline"])
        return np.array([*rows, weights["image_end"]])

    def _tower(self, patches, places, scale=1.0, move=lambda places: places, unseen=0):
        vision = self.config["vision_config"]
        heads = vision["num_attention_heads"]
        quarter = vision["hidden_size"] // heads // 4
        rates = vision["rope_theta"] ** (-np.arange(quarter) / quarter)
        turns = np.exp(1j * move(places)[:, :, None] * rates).reshape(len(places), -1)

        def turned(x):
            return (x[..., : 2 * quarter] + 1j * x[..., 2 * quarter :]) * turns

        x = self.linear("vision.patch_embed.proj", patches)
        for name in (f"vision.blocks.{i}" for i in range(vision["num_hidden_layers"])):
            qkv = self.linear(f"{name}.attn.wqkv", self.normed(f"{name}.norm1", x, 1e-6))
            q, k, v = qkv.reshape(len(x), 3, heads, -1).transpose(1, 2, 0, 3)
            scores = (turned(q) @ turned(k).conj().swapaxes(1, 2)).real / math.sqrt(4 * quarter)
            odds = np.exp(scale * scores)
            odds[..., :unseen] = 0
            mixed = odds / odds.sum(-1, keepdims=True) @ v
            x = x + self.linear(f"{name}.attn.wo", np.hstack(mixed))
            both = self.linear(f"{name}.mlp.w1", self.normed(f"{name}.norm2", x, 1e-6))
            gate, up = np.split(both, 2, -1)
            x = x + self.linear(f"{name}.mlp.w2", gate * sigmoid(gate) * up)
        return self.normed("vision.norm", x, 1e-6)
