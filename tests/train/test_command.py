"""`rorqual drafter train`, on tiny models."""

import json
import shutil
import subprocess
import sys

import gguf
import pytest
import safetensors.torch
import torch
import transformers

from rorqual.cli import main
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.train import run, steps
from rorqual.train.layout import read_drafter
from rorqual.train.progress import Progress
from rorqual.train.run import Target
from rorqual.train.work import locked
from tests import ggufs
from tests.checkpoints import write_tiny
from tests.drafters import train, train_tiny, write_prompts

pytestmark = pytest.mark.slow

BRIEF = ("--max-tokens", 8, "--layers", 1, "--epochs", 2)


@pytest.fixture(scope="module")
def trained(tiny_moe, tmp_path_factory):
    """The folder, and the replies that the report is about."""
    walked, walk = {}, run.walk

    def noting(drafter, examples, what):
        walked[what] = [example.reply for example in examples]
        return walk(drafter, examples, what)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "walk", noting)
        folder = train_tiny(tiny_moe, tmp_path_factory.mktemp("drafter"))
    assert not set(walked["test"]) & set(walked["calibration"])
    return folder, walked["test"]


def test_it_writes_the_published_layout(trained, tiny_moe):
    folder, _ = trained
    config = json.loads((folder / "config.json").read_text())
    assert config["architectures"] == ["Qwen3DSparkModel"]
    assert (config["num_target_layers"], config["target_model"]) == (2, str(tiny_moe))
    assert len(config["confidence_temperatures"]) == config["block_size"] == 5
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    assert {each.dtype for each in weights.values()} == {torch.bfloat16}
    backbone = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder))
    assert {name: tuple(each.shape) for name, each in weights.items()} == {
        **{name: tuple(each.shape) for name, each in backbone.state_dict().items()},
        "lm_head.weight": (320, 128),
        "fc.weight": (128, 128 * len(config["target_layer_ids"])),
        "hidden_norm.weight": (128,),
        "markov_head.markov_w1.weight": (320, 32),
        "markov_head.markov_w2.weight": (320, 32),
        "confidence_head.proj.weight": (1, 160),
        "confidence_head.proj.bias": (1,),
    }
    table = safetensors.torch.load_file(tiny_moe / "model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(weights["embed_tokens.weight"], table)
    torch.testing.assert_close(weights["lm_head.weight"], table / 1.5)
    assert not (folder / "work").exists()


def test_the_report_is_what_the_written_drafter_does_with_transformers_states(trained, tiny_moe):
    folder, replies = trained
    drafter, report = read_drafter(folder), json.loads((folder / "report.json").read_text())
    target = transformers.AutoModelForCausalLM.from_pretrained(tiny_moe, dtype=torch.float32)
    rounds = tokens = 0
    for reply in replies:
        ids, at = torch.tensor(reply.tokens), reply.start
        with torch.no_grad():
            layers = target(ids[None], output_hidden_states=True).hidden_states[1:]
        features = torch.cat([layers[each][0] for each in drafter.shape.target_layer_ids], 1)
        while at < len(ids) - 1:
            states = drafter(features[:at], ids[at, None], torch.tensor([at]))
            actual = ids[at + 1 : at + 6]
            own = [ids[: at + 1].tolist()]
            drafts = drafter.draft(states, ids[at, None], own)[0, 1 : 1 + len(actual)]
            at, rounds = at + 1 + int((drafts == actual).cumprod(0).sum()), rounds + 1
        tokens += len(ids) - 1 - reply.start
    assert report["tokens_per_round"] == pytest.approx(tokens / rounds, rel=0.03)
    assert report["tokens_per_round"] > 2  # This model mostly repeats itself.


def test_a_run_interrupted_in_each_phase_ends_with_the_same_bytes(
    tiny_dense, tmp_path, monkeypatch, capsys
):
    prompts = write_prompts(tmp_path / "prompts.txt", 20)
    train(tiny_dense, prompts, tmp_path / "unbroken", *BRIEF)
    advance = Progress.advance

    def interrupting(progress, note=""):
        advance(progress, note)
        if (progress._what, progress._done) == point:
            raise KeyboardInterrupt

    monkeypatch.setattr(steps, "SAVE_SECONDS", 0)
    monkeypatch.setattr(Progress, "advance", interrupting)
    for point in [("replies", 5), ("hidden states", 7), ("steps", 3)]:  # noqa: B007
        with pytest.raises(SystemExit, match="130"):
            train(tiny_dense, prompts, tmp_path / "broken", *BRIEF)
    point = None
    train(tiny_dense, prompts, tmp_path / "broken", *BRIEF)
    resumed = [line for line in capsys.readouterr().err.splitlines() if "earlier run" in line]
    assert resumed[0].startswith("replies: ")
    assert "replies: 20" not in resumed[0]
    assert "hidden states: 7 of 20, from an earlier run" in resumed
    assert "steps: 3 of 4, from an earlier run" in resumed
    for name in ("config.json", "model.safetensors"):
        assert len({(tmp_path / each / name).read_bytes() for each in ("broken", "unbroken")}) == 1


@pytest.mark.parametrize("change", ["nothing", "a layer", "stop tokens", "weights", "context"])
def test_kept_work_serves_only_the_same_model(tiny_dense, tmp_path, capsys, change):
    model, out = shutil.copytree(tiny_dense, tmp_path / "model"), tmp_path / "out"
    prompts = write_prompts(tmp_path / "prompts.txt", 16)
    train(model, prompts, out, *BRIEF, "--keep-work")
    assert (out / "work").stat().st_mode & 0o077 == 0, "others could read the replies"
    (out / "config.json").unlink()
    if change == "a layer":  # As when an adapter is merged: the config and the head stay.
        weights = safetensors.torch.load((model / "model.safetensors").read_bytes())
        weights["model.layers.0.mlp.down_proj.weight"] *= 2
        safetensors.torch.save_file(weights, model / "model.safetensors")
    elif change == "stop tokens":
        (model / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    options = {"weights": ("--weights", "q4"), "context": ("--max-context", 48)}.get(change, ())
    train(model, prompts, out, *BRIEF, *options)
    reused = "replies: 16 of 16, from an earlier run" in capsys.readouterr().err
    assert reused == (change == "nothing")


def test_a_prompt_that_memory_cannot_hold_is_named_before_any_work(tmp_path, capsys):
    model = write_tiny(tmp_path / "model", max_position_embeddings=2**17)
    prompts = write_prompts(tmp_path / "prompts.txt", 10)
    prompts.write_text(prompts.read_text() + "\n" + "a" * 60_000)
    with pytest.raises(SystemExit, match="1"):
        train(model, prompts, tmp_path / "out", *BRIEF)
    assert "prompts.txt: line 11: " in capsys.readouterr().err


def test_the_tables_of_a_quantised_model_are_decoded(tiny_dense, tmp_path):
    settings, tensors = ggufs.describe(tiny_dense)
    kind, expected = gguf.GGMLQuantizationType.Q4_0, []
    for name in ("token_embd.weight", "output.weight"):
        tensors[name] = ("Q4_0", blocks := gguf.quantize(tensors[name], kind))
        expected.append(torch.from_numpy(gguf.dequantize(blocks, kind)))
    path = ggufs.write(tmp_path / "model.gguf", settings, tensors)
    tables = Target.of(load_model(Checkpoint.open(str(path)))).tables()
    torch.testing.assert_close(list(tables), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("qwen3_5_text", "with recurrent layers"),
        ("gemma4_text", "whose layers share KV"),
        ("gemma4_unified_text", "a plain linear map"),
    ],
)
def test_a_target_that_cannot_have_a_drafter_is_refused_at_once(family, words, tmp_path, capsys):
    model = write_tiny(tmp_path / "model", family)
    capsys.readouterr()
    with pytest.raises(SystemExit, match="1"):
        train(model, write_prompts(tmp_path / "prompts.txt", 10), tmp_path / "out", *BRIEF)
    [line] = capsys.readouterr().err.splitlines()
    assert words in line
    assert not (tmp_path / "out").exists()


def test_bad_arguments_are_refused_in_one_line(tiny_dense, tmp_path, capsys):
    def refusal(out, *options, count=20):
        with pytest.raises(SystemExit, match="1"):
            train(tiny_dense, write_prompts(tmp_path / "prompts.txt", count), out, *options)
        [line] = capsys.readouterr().err.splitlines()
        return line

    assert "already holds config.json" in refusal(tiny_dense)
    assert "too few distinct prompts: 3" in refusal(tmp_path, count=3)
    assert "block-size must be between 1 and 16" in refusal(tmp_path, "--block-size", 0)
    assert "cannot make the folder" in refusal(tmp_path / "prompts.txt")
    with locked(tmp_path / "work"):
        assert "another run is training" in refusal(tmp_path)


def test_a_folder_named_work_keeps_what_is_not_ours(tiny_dense, tmp_path, capsys):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "notes.txt").write_text("Mine.")
    prompts = write_prompts(tmp_path / "prompts.txt", 10)
    arguments = [tiny_dense, "--prompts", prompts, "--out", tmp_path, "--threads", 1, *BRIEF]
    main(["drafter", "train", *map(str, arguments)])
    assert "tokens per round" in capsys.readouterr().out
    assert [each.name for each in (tmp_path / "work").iterdir()] == ["notes.txt"]


def test_without_the_extra_it_says_what_to_install():
    program = "import sys; sys.modules['torch'] = None; from rorqual.cli import main; main()"
    command = [sys.executable, "-c", program, "drafter", "train", "m", "--prompts=p", "--out=o"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert (
        done.stderr == "rorqual: training a drafter needs the torch extra: pip install '.[torch]'\n"
    )
