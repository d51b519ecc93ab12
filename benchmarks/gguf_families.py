"""Tiny checkpoints of every architecture, as llama.cpp converts and quantises them.

A file of floats must give the logits, drafts and image rows of its safetensors. A quantised one
must give those of the same values in float32, but for its 8-bit activations: so about as well as
`--weights q8` does.

With `--record`, it writes down the converter's settings for the tests instead, and checks that
their imitation of the converter gives its tensors.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import gguf_converter
from benchmarks.report import Row, markdown
from benchmarks.tools import progress, run
from rorqual.backends.blocks import BLOCK_TYPES
from rorqual.models.loaders.gguf.file import GgufFile
from rorqual.models.loaders.tensors import widened
from tests import gguf_cases
from tests.gguf_cases import (
    CASES,
    MTP_HEADS,
    VISION_CASES,
    distance,
    drafts,
    image_rows,
    logits,
    typical_distance,
)
from tests.ggufs import write

EXACT = 1e-3  # The most distance that passes for floats.
ONE_PRODUCT = 0.01  # The same for a tower of one quantised map, which q8 leaves in floats.
FUSING = ("qwen3next", "qwen35moe", "qwen4exp")  # These can fuse their experts.
MODEL, MMPROJ = "m.gguf", "mmproj.gguf"


def convert(source: Path, root: Path, cases: Sequence[str], *, wide: bool) -> None:
    """Write each case's checkpoint into `hf` in its folder, and its files beside that."""
    conversions = []
    for case in cases:
        (folder := root / case).mkdir()
        files: dict[str, list[str]] = {MODEL: []}
        if case in CASES:
            gguf_cases.write_case(folder / "hf", case, wide=wide)
            files["fused.gguf"] = ["--fuse-qkv", *["--fuse-gate-up-exps"] * case.startswith(FUSING)]
        else:
            gguf_cases.write_vision_case(folder / "hf", case)
            (root / f"{case} q8").mkdir()
            files |= {
                MMPROJ: ["--mmproj"],
                f"../{case} q8/{MMPROJ}": ["--mmproj", "--outtype=q8_0"],
            }
        for name, options in files.items():
            is_headless = case.startswith(("qwen4exp", "qwen3_5")) and MMPROJ not in name
            start = [str(folder / "hf"), f"--outfile={folder / name}", "--outtype=f32"]
            conversions.append(json.dumps(start + options + ["--no-mtp"] * is_headless))
    run(sys.executable, gguf_converter.__file__, source, *conversions)


def in_floats(path: Path, out: Path) -> Path:
    file = GgufFile(path)
    settings = {key: value for key, value in file.metadata.items() if value != []}
    arrays = {name: widened(each).read().astype("f4") for name, each in file.tensors.items()}
    out.parent.mkdir(exist_ok=True)
    return write(out, settings, arrays)


def check_text(folder: Path, quantiser: Path, mix: str) -> Row:
    original, file, packed = folder / "hf", folder / MODEL, folder / "packed.gguf"
    run(quantiser, "--allow-requantize", file, packed, mix, 1)
    types = {each.dtype for each in GgufFile(packed).tensors.values()} & BLOCK_TYPES.keys()
    expected, has_head = logits(original), folder.name in MTP_HEADS
    rounded = logits(wide := in_floats(packed, folder / "wide.gguf"))
    return {
        "Floats": distance(logits(file), expected),
        "Fused": distance(logits(folder / "fused.gguf"), expected),
        "Drafts": distance(drafts(file), drafts(original)) if has_head else "",
        "Quantised": typical_distance(logits(packed), rounded),
        "As q8": typical_distance(logits(wide, weights="q8"), rounded),
        "Types": " ".join(sorted(types)),
    }


def check_vision(folder: Path) -> Row:
    packed, wide = (folder.with_name(f"{folder.name} {kind}") / MODEL for kind in ("q8", "wide"))
    in_floats(packed.with_name(MMPROJ), wide.with_name(MMPROJ))
    for copy in (packed, wide):
        os.link(folder / MODEL, copy)
    return {
        "Floats": distance(image_rows(folder / MODEL), image_rows(folder / "hf")),
        "Fused": "",
        "Drafts": "",
        "Quantised": distance(image_rows(packed), image_rows(wide)),
        "As q8": distance(image_rows(wide, "q8"), image_rows(wide)),
        "Types": "Q8_0",
    }


def check(llama_cpp: Path, root: Path, cases: Sequence[str], mix: str) -> list[str]:
    """Print the distances, and give the cases that fail."""
    convert(llama_cpp / "source", root, cases, wide=True)
    quantiser, rows, failed = llama_cpp / "build/bin/llama-quantize", [], []
    for case in cases:
        row = (
            check_text(root / case, quantiser, mix) if case in CASES else check_vision(root / case)
        )
        rounded = 1.5 * row["As q8"] or ONE_PRODUCT
        limits = {"Floats": EXACT, "Fused": EXACT, "Drafts": EXACT, "Quantised": rounded}
        failed += [case] * (not all((row[name] or 0) <= most for name, most in limits.items()))
        shown = {k: f"{v:.2g}" if isinstance(v, float) else v for k, v in row.items()}
        rows.append({"Case": case} | shown)
        progress(" | ".join(rows[-1].values()))
    print(
        markdown(f"GGUF files, in floats and {mix}", "Differences, as shares of the values.", rows)
    )
    return failed


def record(llama_cpp: Path, root: Path) -> list[str]:
    """Record the settings, and give the tensors that the imitation gets wrong."""
    convert(llama_cpp / "source", root, cases := [*CASES, *VISION_CASES], wide=False)
    files = {case: [GgufFile(root / case / MODEL)] for case in cases}
    for case in VISION_CASES:
        files[case].append(GgufFile(root / case / MMPROJ))
    with gguf_cases.RECORDED.open("w") as out:
        for case in cases:
            print(json.dumps([case, *map(_network_settings, files[case])]), file=out)
    wrong = []
    for case in cases:
        imitations = gguf_cases.converted(root / case / "hf", case)
        for file, (_, ours) in zip(files[case], imitations, strict=True):
            wrong += [f"{case} {name}" for name in file.tensors.keys() ^ ours.keys()]
            for name in file.tensors.keys() & ours.keys():
                real, own = file.tensors[name].read(), ours[name]
                if isinstance(own, tuple):
                    real, own = real.view(np.uint8), own[1]
                if real.shape != own.shape or not np.allclose(real, own, rtol=1e-6, atol=0):
                    wrong.append(f"{case} {name}")
    return wrong


def _network_settings(file: GgufFile) -> dict[str, object]:
    kept = ("general.architecture", f"{file.metadata['general.architecture']}.")
    return {key: value for key, value in file.metadata.items() if key.startswith(kept)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gguf_families", description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=(cases := [*CASES, *VISION_CASES]))
    parser.add_argument("--mix", default="Q4_K_M", help="the quantiser's name for one")
    parser.add_argument("--record", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        os.environ["RORQUAL_CACHE"] = root
        if given.record:
            failed = record(given.llama_cpp, Path(root))
        else:
            failed = check(given.llama_cpp, Path(root), given.cases or cases, given.mix)
    sys.exit(f"these differ: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
