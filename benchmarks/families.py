"""The speed of families, with random weights in real layer shapes. Run it on an idle machine."""

import argparse
import json
import math
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ml_dtypes
import numpy as np

from benchmarks.bench import scratch_folder
from benchmarks.report import Figure, Row, Runs, markdown
from benchmarks.tools import progress
from rorqual.backends.cpu import CpuBackend
from rorqual.backends.ops import Model, Tensor
from rorqual.core.options import EngineOptions, WeightFormat
from rorqual.engine import Engine
from rorqual.models import Checkpoint, load_model
from rorqual.models.loaders.arrays import stored_bytes
from rorqual.tools.bench import timing
from rorqual.tools.bench.limits import measure_bandwidth, step_cost
from rorqual.tools.bench.workloads import Workload
from rorqual.util import host

DECODE, PREFILL = Workload(8, generated=32), Workload(256)
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
TWO_OF_EACH = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
# Any setting that is not here has its family's default.
QWEN = {
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "intermediate_size": 12288,
    "num_key_value_heads": 8,
}
GEMMA = TWO_OF_EACH | {
    "model_type": "gemma3_text",
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "sliding_window": 1024,
}
GPT_OSS = TWO_OF_EACH | {
    "model_type": "gpt_oss",
    "num_local_experts": 32,
    "quantization_config": {"quant_method": "mxfp4"},
}
# With 16 of its 256 experts. A token reads as many bytes as with all.
DEEPSEEK = FP8 | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
}
MODELS: dict[str, tuple[dict[str, Any], dict[str, WeightFormat]]] = {
    "Qwen3-8B": (QWEN, {"q8": "q8", "q4": "q4"}),
    "Qwen3-8B-FP8": (QWEN | FP8, {"FP8": "stored"}),
    "Gemma-3-4B": (GEMMA, {"q8": "q8", "q4": "q4"}),
    "gpt-oss-20b": (GPT_OSS, {"MXFP4": "stored"}),
    "DeepSeek-V3": (DEEPSEEK, {"FP8": "stored"}),
}
_NOISE_BYTES = 1 << 24  # Repeated as far as need be: no cache knows that bytes are equal.


@dataclass(frozen=True, eq=False)
class Wishes(Checkpoint):
    """Notes the tensors that a family asks for."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def tensor(self, name: str, *shape: int) -> Tensor:
        self.shapes[self.stored_name(name)] = shape
        return Tensor(name, shape, "BF16", self.folder, lambda: np.zeros(shape))


def stored_tensors(config: dict[str, Any]) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Names, types and shapes, as the publishers' checkpoints have them."""

    def find(name: str) -> Any:  # Gemma 4 is published with its experts fused.
        return (config["model_type"] == "gemma4_text" and name.endswith("gate_up_proj")) or None

    load_model(wishes := Wishes("", Path(), config, {}, find))
    method = config.get("quantization_config", {}).get("quant_method")
    if "model.embed_tokens.weight" not in wishes.shapes:  # It is tied to the head.
        wishes.shapes["model.embed_tokens.weight"] = wishes.shapes.pop("lm_head.weight")
    for name, shape in wishes.shapes.items():
        if method == "fp8" and "_proj" in name:
            yield name, "F8_E4M3", shape
            yield f"{name}_scale_inv", "F32", tuple(math.ceil(size / 128) for size in shape)
        elif method == "mxfp4" and len(shape) == 3:
            experts, inputs, outputs = shape
            yield f"{name}_blocks", "U8", (experts, outputs, inputs // 32, 16)
            yield f"{name}_scales", "F8_E8M0", (experts, outputs, inputs // 32)
        else:
            yield name, "BF16", shape


def write_random(folder: Path, config: dict[str, Any]) -> None:
    """Weights are about 0.02 in size, and gains and biases about 1."""
    random = np.random.default_rng(0)
    normal = random.standard_normal(_NOISE_BYTES // 4 + 1, np.float32)  # No row is that long.
    noise = {
        "BF16": (0.02 * normal).astype(ml_dtypes.bfloat16),
        "F8_E4M3": (100 * normal).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn),
        "F32": 2e-4 * (1 + 0.1 * normal),
        "U8": random.integers(0, 256, _NOISE_BYTES + 1, np.uint8),
        "F8_E8M0": random.integers(119, 122, _NOISE_BYTES + 1, np.uint8),
    }
    header, end = {}, 0
    for name, kind, shape in stored_tensors(config):
        offsets = [end, end := end + stored_bytes(kind, shape)]
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": offsets}
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        for name, entry in header.items():
            values = noise[entry["dtype"]]
            values = np.roll(values, random.integers(len(values)))
            count = math.prod(entry["shape"])
            if "norm" in name or name.endswith(("layer_scalar", ".scale", "expert_scale")):
                values = (1 + values[:count]).astype(values.dtype)
            for first in range(0, count, len(values)):
                file.write(values[: count - first].view(np.uint8))


def measure(model: Model, options: EngineOptions, runs: int) -> Row:
    """Each run is set against the bandwidth just before it."""
    cost = step_cost(model, options, DECODE)
    head = max(each.size for each in cost.packings.values() if each.outputs == model.vocab_size)
    experts = cost.expert_bytes
    bandwidths, speeds, of_step, of_layers, of_experts = [], [], [], [], []
    with (
        closing(Engine.open(model, options)) as engine,
        closing(CpuBackend(model, options)) as backend,
    ):
        prefill = max(timing.speed(engine, PREFILL) for _ in range(2))
        for _ in range(runs):
            bandwidths.append(bandwidth := measure_bandwidth(options.threads or 1))
            speeds.append(timing.speed(engine, DECODE))
            seconds = timing.profile(backend, model.vocab_size, DECODE)
            ends = [
                name
                for name in seconds
                if name == "sample" or name.endswith(f" {model.vocab_size}")
            ]
            in_layers = sum(seconds.values()) - sum(seconds[name] for name in ends)
            of_step.append(cost.bytes * speeds[-1] / bandwidth)
            of_layers.append((cost.bytes - head) / in_layers / bandwidth)
            if experts:
                of_experts.append(experts / seconds["mix experts"] / bandwidth)
    return {
        "MB a token": Figure(cost.bytes / 1e6, ".0f"),
        "Decode": Runs(speeds, ".1f"),
        "GB/s at best": Runs([each / 1e9 for each in bandwidths], ".1f"),
        "Share": Runs(of_step, ".0%"),
        "Layers alone": Runs(of_layers, ".0%"),
        "Experts alone": Runs(of_experts, ".0%") if of_experts else "",
        "Prefill": Figure(prefill, ".0f"),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.families", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    parser.add_argument("--isa")
    arguments, rows = parser.parse_args(), []
    for name in arguments.models:
        config, formats = MODELS[name]
        with scratch_folder() as folder, patch.dict(os.environ, RORQUAL_CACHE=str(folder)):
            progress(f"Writing {name}")
            write_random(folder, config)
            model = load_model(Checkpoint.open(str(folder)))
            for label, weights in formats.items():
                progress(f"Packing and timing it as {label}")
                options = EngineOptions(
                    threads=arguments.threads,
                    isa=arguments.isa,
                    weights=weights,
                    memory=256 << 20,
                    draft="off",
                )
                rows.append(
                    {"Shapes of": name, "Weights": label} | measure(model, options, arguments.runs)
                )
    caption = (
        "Tokens a second of these few layers, and the share of the memory's bandwidth that decode "
        "draws: medians, ± half the range of the runs. With so few layers the output head is "
        "much of a step, so the layers and the experts are also given alone."
    )
    print(markdown("Families", caption, rows))


if __name__ == "__main__":
    main()
