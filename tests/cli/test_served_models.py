"""Which models a command line and a configuration file name, and with which options."""

from pathlib import Path

import pytest

from rorqual.cli.served_models import read_specs
from tests.cli.test_options import failure, parse

FILE = """
max-context = 100
temperature = 0.5
memory = "2G"

[models.chat]
model = "org/big:Q4_K_M"
max-context = 200
disable-rule = ["date", "replay"]
memory = "1G"

[models."org/small-1.5"]
top_k = 3
all = 2
"""


@pytest.fixture(autouse=True)
def with_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.toml").write_text(FILE)


def specs(line):
    given = parse(line)
    groups = (given.get(name) for name in ("config", "server", "options", "sampling", "workers"))
    return read_specs(given["model"], *groups)


def named(line):
    return {spec.name: spec.model for spec in specs(line)}


def test_names_and_paths_with_an_equals_sign(monkeypatch):
    Path("lr=3").mkdir()
    url = "https://huggingface.co/o/r/resolve/main/m.gguf?download=true"
    assert named(f"serve a=o/r o/r:Q8_0 lr=3 b=lr=3 {url} o/n={url}") == {
        "a": "o/r",
        "o/r:Q8_0": "o/r:Q8_0",
        "lr=3": "lr=3",
        "b": "lr=3",
        url: url,
        "o/n": url,
    }
    assert named("serve m --served-model-name x") == named("serve x=m") == {"x": "m"}
    monkeypatch.setenv("RORQUAL_MODEL", "a=m, n")
    assert named("serve") == {"a": "m", "n": "n"}


def test_a_table_beats_the_options_for_all():
    chat, small = specs("serve --config r.toml --max-context 150")
    assert (chat.name, chat.model, small.model) == ("chat", "org/big:Q4_K_M", "org/small-1.5")
    assert (chat.engine.max_context, small.engine.context_cap) == (200, 150)
    assert (chat.engine.memory, small.engine.memory) == (1 << 30, None)
    assert (chat.without_rules, small.without_rules) == (["date", "replay"], None)
    assert (chat.sampling, small.sampling) == (
        {"temperature": 0.5},
        {"temperature": 0.5, "top_k": 3},
    )


def test_the_command_line_chooses_among_the_tables():
    [chat] = specs("serve chat --config r.toml")
    assert (chat.model, chat.engine.max_context) == ("org/big:Q4_K_M", 200)
    Path("r.toml").write_text('model = ["x", "chat=y"]\n' + FILE)
    assert named("serve --config r.toml") == {
        "x": "x",
        "chat": "y",
        "org/small-1.5": "org/small-1.5",
    }


def test_each_model_of_a_fleet_has_its_own_workers():
    chat, small = specs("fleet --config r.toml --all 1")
    assert (chat.layout.workers, small.layout.workers) == ({"all": (1, 1)}, {"all": (2, 2)})
    assert small.engine.memory == 2 << 30


@pytest.mark.parametrize(
    ("line", "text", "complaint"),
    [
        ("serve a a", "", "two models are named a"),
        ("serve a b --served-model-name x", "", "give each of several as NAME=MODEL"),
        ("serve a b --default-model c", "", "'c', but the models are a, b"),
        ("serve a b --memory-budget 0", "", "memory-budget must be above 0"),
        ("serve a b", "[models.a]\nport = 1", "models.a: port is for all models"),
        ("serve a b", "[models.a]\nthreads = 1", "models.a: threads is for all models"),
        ("serve a b", "[models.a]\nctx-size = 1", "models.a: there is no option 'ctx-size': here"),
        ("serve a b", '[models.a]\nkv = "q3"', "models.a: Invalid value"),
        ("serve a b", "[models.a]\ntop-p = 7", "models.a: top-p"),
        ("serve", "[models.qwen3.5]\nkv = 'q8'", 'needs quotes: [models."qwen3.5"]'),
        ("serve", '[models."a=o/r"]\nkv = "q8"', 'write [models."a"], and give it model'),
        ("serve", '[models.a]\nmodel = ""', "models.a: model must be one name or path"),
        ("serve", 'models = ["a", "b"]', "a list goes in model"),
        ("serve", "[[models]]\nmodel = 'a'", "a table for each"),
        ("serve", "", "MODEL"),
        ("chat", 'model = ["a", "b"]', "name one as MODEL"),
        ("serve ./a ./b --port 0 --store none", "", "no model can be opened; ./a"),
    ],
)
def test_a_mistake_is_named_in_one_line(capsys, line, text, complaint):
    Path("r.toml").write_text(text)
    assert complaint in failure(capsys, f"{line} --config r.toml")
