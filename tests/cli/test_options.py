import logging
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from rorqual.cli import app, main
from rorqual.cli.other_servers import translate
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions
from rorqual.util.units import parse_size


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse(line):
    _, bound, _ = app.parse_args(line, exit_on_error=False)
    bound.apply_defaults()
    return bound.arguments


def failure(capsys, line):
    with pytest.raises(SystemExit) as ending:
        main(line.split())
    out, err = capsys.readouterr()
    assert ending.value.code != 0
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("rorqual: ")
    return err


def test_the_defaults_are_the_engines():
    given = parse("serve m")
    assert given["options"].for_engine(given["server"].max_queue) == EngineOptions()
    assert (given["server"].host, given["server"].port) == ("127.0.0.1", 8000)


def test_a_flag_beats_the_environment_which_beats_the_file(monkeypatch):
    Path("r.toml").write_text(
        'model = "m"\nport = 1\nthreads = 1\nmax-context = 1\nmax_queue = 1\nmemory = "1.5G"\n'
        'isa = "avx2"\nsystem = "for chat only"'
    )
    for name, value in {"CONFIG": "r.toml", "PORT": "2", "MAX_CONTEXT": "2", "ISA": ""}.items():
        monkeypatch.setenv(f"RORQUAL_{name}", value)
    given = parse("serve --port 3 --weights stored")
    assert (given["model"], given["server"].port) == (["m"], 3)
    assert given["options"].for_engine(given["server"].max_queue) == EngineOptions(
        threads=1, max_context=2, max_queue=1, memory=3 * 2**29, isa="avx2", weights="stored"
    )


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--jinja -c 4096 -m m -t 2 -a x",
            "m --max-context 4096 --threads 2 --served-model-name x",
        ),
        ("-hf o/r:Q8_0 --ctx-size 0 -t -1 -v", "o/r:Q8_0 --log-level debug"),
        ("--model=m --max_model_len 32K --enable-prefix-caching", "m --max-context 32768"),
        ("m --temp 0 --repeat-penalty 1.1", "m --temperature 0 --repetition-penalty 1.1"),
        ("-m a --embeddings -m b", "a b"),
        ("--port 1 -- -c", "--port 1 -- -c"),
    ],
)
def test_other_servers_flags_mean_ours(theirs, ours):
    assert parse(translate(["serve", *theirs.split()])) == parse(f"serve {ours}")


def test_a_fleet_takes_sampling_and_the_log_level_from_variables_and_the_file(monkeypatch):
    Path("r.toml").write_text('top-k = -1\nlog-level = "error"')
    monkeypatch.setenv("RORQUAL_TEMPERATURE", "0.5")
    given = parse("fleet m --config r.toml")
    assert given["sampling"].checked() == {"temperature": 0.5, "top_k": 0}
    assert given["server"].log_level == "error"


@pytest.mark.slow
def test_every_command_reads_variables_and_the_file(monkeypatch):
    Path("r.toml").write_text(
        'speed = 2\nworkload = ["decode"]\nepochs = 7\nout = "o"\njson = true'
    )
    variables = {"CONFIG": "r.toml", "GPU_HOUR": "1", "RUNS": "9", "PROMPTS": "p", "SINCE": "2d"}
    for name, value in variables.items():
        monkeypatch.setenv(f"RORQUAL_{name}", value)
    plan, simulation, bench = map(parse, ("plan", "simulate t", "bench m"))
    assert (plan["device"].gpu_hour, plan["json"]) == ("1", True)
    assert (simulation["device"].gpu_hour, simulation["shape"].speed) == ("1", "2")
    assert (bench["runs"], bench["workload"]) == (9, ["decode"])
    training = parse("drafter train m")
    assert (training["prompts"], training["out"]) == (Path("p"), Path("o"))
    assert training["recipe"].epochs == 7
    assert parse("keys usage")["since"] == "2d"


def test_what_to_erase_is_taken_only_from_the_command_line(monkeypatch):
    Path("r.toml").write_text("delete-damaged = true")
    with pytest.raises(StartupError, match="give --delete-damaged on the command line"):
        parse("cache verify --config r.toml")
    monkeypatch.setenv("RORQUAL_TENANT", "ada")
    with pytest.raises(StartupError, match="RORQUAL_TENANT: give --tenant on the command line"):
        parse("cache purge")
    assert parse("cache purge --tenant bob")["tenant"] == "bob"


def test_a_url_on_the_command_line_hides_a_model_in_the_environment(monkeypatch):
    monkeypatch.setenv("RORQUAL_MODEL", "m")
    assert parse("chat")["model"] == "m"
    assert parse("chat --url http://127.0.0.1:1")["model"] is None


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("serve", "MODEL"),
        ("srve", "srve"),
        ("serve ./m --prot 1", "--prot"),
        ("serve ./m --port x", "--port"),
        ("serve ./m --port 70000", "port must be between"),
        ("serve ./m --port 0 --weights q3", "q3"),
        ("serve ./m --port 0 --threads 0", "threads must be"),
        ("serve ./m --port 0 --memory lots", "memory must be a size"),
        ("serve ./m --port 0 --config none.toml", "cannot read none.toml"),
        ("serve ./m --port 0 --tls-key k", "--tls-key needs --tls-cert"),
        ("serve ./m --port 0 --tls-cert c", "cannot use c for TLS: No such file"),
        ("serve ./m --port 0", "./m"),
        ("serve ./m --port 0 --top-p 2", "top-p must be"),
        ("serve ./m --port 0 --log-level loud", "loud"),
        ("serve ./m --port 0 --allow-origin *", "needs keys"),
        ("serve ./m -ngl 99", "there is no -ngl here: --backend torch"),
        ("fleet ./m --kv_cache_dtype=fp8", "--kv q8"),
        ("serve ./m -c", "-c needs a value"),
        ("chat", "either a MODEL or the --url"),
        ("chat ./m --url http://127.0.0.1:1", "either a MODEL or the --url"),
    ],
)
def test_a_bad_command_line_gives_one_line(capsys, line, complaint):
    assert complaint in failure(capsys, line)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("prot = 1", "no option 'prot'"),
        ("ctx_size = 1", "here it is max-context"),
        ("port = ", "not valid TOML"),
        ("threads = [1]", "threads must be a string or a number"),
        ('threads = "x"', "r.toml"),
    ],
)
def test_a_bad_file_gives_one_line(capsys, content, complaint):
    Path("r.toml").write_text(content)
    assert complaint in failure(capsys, "serve ./m --port 0 --config r.toml")


def test_the_log_level_holds_from_the_start(capsys, caplog):
    caplog.set_level(logging.INFO, "rorqual")  # So that the level is put back afterwards.
    failure(capsys, "serve ./m --port 0 --log-level error")
    assert logging.getLogger("rorqual").level == logging.ERROR


def test_a_bad_variable_is_named(capsys, monkeypatch):
    monkeypatch.setenv("RORQUAL_THREADS", "many")
    assert "RORQUAL_THREADS" in failure(capsys, "serve ./m --port 0")


def test_a_file_that_is_no_certificate(capsys):
    Path("c").write_text("hello")
    assert "expected a PEM certificate" in failure(capsys, "serve ./m --port 0 --tls-cert c")


def test_a_taken_port_fails_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = failure(capsys, f"serve ./m --port {port}")
    assert f"port {port}: Address already in use" in line


def test_sizes():
    texts = ["4096", "2k", "512M", "1.5 GiB", "1TB"]
    assert [parse_size("x", text) for text in texts] == [4096, 2048, 2**29, 3 * 2**29, 2**40]
    for text in ("", "-1G", "G", "1e9", "1P", "9" * 400):
        with pytest.raises(StartupError, match="x must be a size"):
            parse_size("x", text)


def test_the_version_is_printed_without_importing_the_engine():
    command = [sys.executable, "-X", "importtime", "-m", "rorqual", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.count("\n") == 1
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "rorqual.cli" in imported
    assert not imported & {"numpy", "tokenizers", "starlette", "rorqual.engine"}
