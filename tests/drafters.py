"""A tiny drafter, trained by the command."""

import contextlib
import io
import json
import random
import string

from rorqual.cli import main


def write_prompts(path, count, seed=0):
    draw = random.Random(seed)
    lines = (
        "".join(draw.choices(string.ascii_letters, k=draw.randint(4, 24))) for _ in range(count)
    )
    path.write_text("\n".join(lines))
    return path


def train(model_folder, prompts, out_folder, *options):
    """The command's report."""
    arguments = [model_folder, "--prompts", prompts, "--out", out_folder, "--threads", 1, *options]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["drafter", "train", "--json", "--memory", "16M", *map(str, arguments)])
    return json.loads(printed.getvalue())


def train_tiny(model_folder, out_folder):
    """For a model of `write_tiny`. Returns `out_folder`, which also holds report.json."""
    out_folder.mkdir(parents=True, exist_ok=True)
    prompts = write_prompts(out_folder / "prompts.txt", 200)
    options = ["--max-tokens", 40, "--layers", 1, "--markov-rank", 32, "--epochs", 2]
    report = train(model_folder, prompts, out_folder, *options)
    (out_folder / "report.json").write_text(json.dumps(report))
    return out_folder
