"""Hybrid models beside llama.cpp and ik_llama.cpp, with random weights in real layer shapes.

Run it on an idle machine. The files take about 45 GB, and are kept in `--folder` for the next run.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from benchmarks import server
from benchmarks.families import write_random
from benchmarks.peers import IkLlamaCpp, LlamaCpp
from benchmarks.report import Row, Runs, markdown
from benchmarks.tools import progress
from rorqual.core.options import EngineOptions, WeightFormat
from rorqual.models import Checkpoint, load_model
from rorqual.tools.bench.limits import measure_bandwidth, step_cost
from rorqual.tools.bench.workloads import WORKLOADS
from rorqual.util import host

# A fifth of the real vocabularies, so that the head is about its real share of these few layers.
VOCABULARY, TOKENIZER = 49152, "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN = {"vocab_size": VOCABULARY, "num_hidden_layers": 4}
GEMMA = {"vocab_size": VOCABULARY, "final_logit_softcapping": 30.0, "sliding_window": 1024}
# Any setting that is not here has transformers' default.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3.5-9B": ("qwen3_5_text", QWEN),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", QWEN),
    "Gemma-4-E4B": (
        "gemma4_text",
        GEMMA
        | {
            "hidden_size": 2560,
            "intermediate_size": 10240,
            "num_key_value_heads": 2,
            "sliding_window": 512,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
            "num_hidden_layers": 6,
            "num_kv_shared_layers": 3,
            "vocab_size_per_layer_input": VOCABULARY,
        },
    ),
    "Gemma-4-26B-A4B": (
        "gemma4_text",
        GEMMA
        | {
            "hidden_size": 2816,
            "intermediate_size": 2112,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "num_global_key_value_heads": 2,
            "attention_k_eq_v": True,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "num_hidden_layers": 3,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
        },
    ),
}
KINDS: dict[WeightFormat, str] = {"q8": "Q8_0", "q4": "Q4_0"}
# The converter does not know the stand-in tokenizer as transformers reads it for Qwen's MoE.
PATCHES = {
    "qwen3_5_moe_text": "from conversion.base import TextModel\n"
    "TextModel.get_vocab_base_pre = lambda *_: 'qwen2'"
}
# The fork cannot read the projections that the converter merges in a dense Qwen3.5.
FORK_PATCHES = PATCHES | {
    "qwen3_5_text": "from conversion.qwen import Qwen3_5TextModel\n"
    "Qwen3_5TextModel._SHARED_INPUT_MERGES = ()"
}


def write_model(folder: Path, family: str, settings: dict[str, Any]) -> None:
    """Write random weights, and the sort of tokenizer that the converter expects of the family."""
    folder.mkdir(parents=True, exist_ok=True)
    config = transformers.AutoConfig.for_model(family, **settings)
    name = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
    if family.startswith("qwen"):
        transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    else:
        pieces = ["<pad>", "<eos>", "<bos>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
        pieces += ["\n", "a", "b", "ab"]
        pieces += [f"w{number}" for number in range(len(pieces), VOCABULARY)]
        numbers = {piece: number for number, piece in enumerate(pieces)}
        plain = tokenizers.Tokenizer(
            tokenizers.models.BPE(numbers, [("a", "b")], byte_fallback=True)
        )
        plain.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
        special = {f"{piece[1:-1]}_token": piece for piece in pieces[:4]}
        whole = transformers.PreTrainedTokenizerFast(tokenizer_object=plain, **special)
        whole.save_pretrained(folder)
    write_random(folder, json.loads(config.to_json_string()) | {"architectures": [name]})


def race(
    folder: Path, weights: WeightFormat, files: dict[LlamaCpp, Path], threads: int, rounds: int
) -> list[Row]:
    """Give a row for prefill and one for decode. Each round runs every engine once."""
    model, rows = load_model(Checkpoint.open(str(folder))), []
    options = ["--weights", weights, "--draft", "off", "--threads", str(threads), "--memory", "1GB"]
    with server.serve(str(folder), options, folder.parent / "cache") as ours:
        for name in ("prefill", "decode"):
            workload, speeds, shares = WORKLOADS[name], [], []
            theirs: dict[LlamaCpp, list[float]] = {peer: [] for peer in files}
            read = step_cost(model, EngineOptions(weights=weights), workload).bytes
            ours.speed(workload)
            for _ in range(rounds):
                speeds.append(ours.speed(workload))
                if workload.generated:
                    shares.append(read * speeds[-1] / measure_bandwidth(threads))
                for peer, file in files.items():
                    theirs[peer].append(peer.speed(file, workload))
            ratios = [own / max(rest) for own, *rest in zip(speeds, *theirs.values(), strict=True)]
            rows.append(
                {"Shapes of": folder.name, "Weights": weights, "Workload": name}
                | {"Rorqual": Runs(speeds, ".1f")}
                | {peer.name: Runs(each, ".1f") for peer, each in theirs.items()}
                | {"To the best": Runs(ratios, ".2f")}
                | {"Share of bandwidth": Runs(shares, ".0%") if shares else ""}
            )
            progress(" | ".join(map(str, rows[-1].values())))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hybrids", description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True)
    parser.add_argument("--ik-llama-cpp", type=Path)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--weights", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    given, rows = parser.parse_args(), []
    llama = LlamaCpp(given.llama_cpp, given.threads)
    for name in given.models:
        if not ((folder := given.folder / name) / "model.safetensors").exists():
            progress(f"Writing {name}")
            write_model(folder, *MODELS[name])
        checkpoint, family = Checkpoint.open(str(folder)), MODELS[name][0]
        options = ["--no-mtp"] if name.startswith("Qwen") else []
        for weights in given.weights:
            convert = partial(llama.convert, checkpoint, KINDS[weights], given.folder, options)
            files = {llama: convert(PATCHES.get(family, ""))}
            if given.ik_llama_cpp:
                fork = IkLlamaCpp(given.ik_llama_cpp, given.threads)
                files[fork] = convert(FORK_PATCHES.get(family, ""))
            if given.rounds:
                rows += race(folder, weights, files, given.threads, given.rounds)
    if rows:
        print(markdown("Hybrids", "Tokens a second: medians, ± half the range of the runs.", rows))


if __name__ == "__main__":
    main()
