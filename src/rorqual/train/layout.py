"""A drafter on disk: config.json and model.safetensors, as DeepSpec publishes them for Qwen3."""

import json
from dataclasses import asdict, fields
from pathlib import Path

import safetensors.torch
import torch

from rorqual.train.network import Drafter, DrafterConfig
from rorqual.train.objective import ANCHORS
from rorqual.train.work import CONFIG, WEIGHTS, write_whole

_FIXED = {
    "architectures": ["Qwen3DSparkModel"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "attention_bias": False,
    "tie_word_embeddings": False,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
    "num_anchors": ANCHORS,
}


def round_as_stored(drafter: Drafter) -> None:
    """Round the weights as the file will, so that what is measured is what is written."""
    for weight in drafter.parameters():
        weight.data = weight.data.bfloat16().float()


def write_drafter(drafter: Drafter, folder: Path, target_model: str) -> None:
    config = {
        **_FIXED,
        **asdict(drafter.shape),
        "layer_types": ["full_attention"] * drafter.shape.num_hidden_layers,
        "confidence_temperatures": [round(each, 4) for each in drafter.temperatures.tolist()],
        "target_model": target_model,
        "frequent_tokens": drafter.frequent.nonzero()[:, 0].tolist(),
    }
    weights = {name: weight.bfloat16() for name, weight in drafter.state_dict().items()}
    write_whole(folder / WEIGHTS, safetensors.torch.save(weights, {"format": "pt"}))
    write_whole(folder / CONFIG, json.dumps(config, indent=2).encode() + b"\n")


def read_drafter(folder: Path) -> Drafter:
    """Read what `write_drafter` wrote, in float32: the reference for the kernels."""
    config = json.loads((folder / CONFIG).read_bytes())
    config["target_layer_ids"] = tuple(config["target_layer_ids"])
    shape = DrafterConfig(**{field.name: config[field.name] for field in fields(DrafterConfig)})
    weights = safetensors.torch.load_file(folder / WEIGHTS)
    tables = (weights[f"{name}.weight"].float() for name in ("embed_tokens", "lm_head"))
    drafter = Drafter(shape, *tables)
    drafter.load_state_dict(weights)
    drafter.temperatures = torch.tensor(config["confidence_temperatures"])
    if listed := config.get("frequent_tokens"):
        drafter.frequent = torch.isin(torch.arange(shape.vocab_size), torch.tensor(listed))
    return drafter.requires_grad_(False)
