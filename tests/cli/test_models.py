"""`rorqual models list` and `rm`, on caches that the tests lay out."""

import gc
import hashlib
import json
import shutil

import pytest
from huggingface_hub import constants

from rorqual.cli import main
from tests.driving import open_backend
from tests.ggufs import describe, write

COMMIT = "c0ffee00" * 5


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("RORQUAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def download(hub, repo, files, commit=COMMIT, ref="main"):
    """Lay files out as the hub's client does, and give their folder."""
    root = hub / f"models--{repo.replace('/', '--')}"
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "refs" / ref).write_text(commit)
    for name, data in files.items():
        blob = root / "blobs" / hashlib.sha256(data).hexdigest()
        blob.write_bytes(data)
        (root / "snapshots" / commit / name).symlink_to(f"../../blobs/{blob.name}")
    return root / "snapshots" / commit


@pytest.fixture
def run(capsys):
    def run(*arguments):
        main(["models", *map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def sizes(listed):
    return {row["name"]: (row["downloaded_bytes"], row["packed_bytes"]) for row in listed["models"]}


def pack(model):
    with open_backend(model):
        pass
    gc.collect()


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit):
        main(["models", *map(str, arguments)])
    return capsys.readouterr().err


def test_copies_share_packed_weights_until_the_last_is_removed(hub, run, tiny_dense, tmp_path):
    files = {path.name: path.read_bytes() for path in tiny_dense.iterdir()}
    copy = shutil.copytree(tiny_dense, tmp_path / "copy")
    pack(download(hub, "a/b", files))
    pack(copy)
    download(hub, "other/t5", {"config.json": b'{"model_type": "t5"}'})
    [size] = [file.stat().st_size for file in (tmp_path / "cache/weights").iterdir()]
    listed, downloaded = run("list"), sum(map(len, files.values()))
    assert sizes(listed) == {"a/b": (downloaded, size), str(copy): (0, size)}
    assert listed["packed_bytes"] == size
    [removed] = run("rm", "hf.co/a/b")["removed"]
    assert removed == {"name": "a/b", "downloaded_bytes": downloaded, "packed_bytes": 0}
    assert [path.name for path in hub.iterdir()] == ["models--other--t5"]
    assert run("rm", copy)["removed"][0]["packed_bytes"] == size
    assert {path.name: path.read_bytes() for path in copy.iterdir()} == files
    assert not run("list")["models"]


def test_one_quantisation_goes_and_the_projector_with_the_last(hub, run, capsys):
    files = {f"m-Q8_0-0000{n}-of-00002.gguf": b"8" * n for n in (1, 2)}
    folder = download(hub, "a/b", files | {"m-Q4_K_M.gguf": b"4444", "mmproj-F16.gguf": b"p" * 10})
    assert sizes(run("list")) == {"a/b:Q4_K_M": (14, 0), "a/b:Q8_0": (13, 0)}
    assert "may be a/b:Q4_K_M or a/b:Q8_0" in refusal(capsys, "rm", "a/b")
    assert "neither downloaded nor packed" in refusal(capsys, "rm", "a/b:Q8_0", "a/b:Q2_K")
    assert "neither downloaded nor packed" in refusal(capsys, "rm", "a b/c:Q8_0")
    assert "cannot open" in refusal(capsys, "rm", "~no one/m.gguf")
    assert run("rm", "A/B@main:q8_0")["removed"][0]["downloaded_bytes"] == 3
    assert {path.name for path in folder.iterdir()} == {"m-Q4_K_M.gguf", "mmproj-F16.gguf"}
    run("rm", "a/b")
    assert not list(hub.iterdir())


def test_what_others_need_in_the_hubs_cache_stays(hub, run, tmp_path):
    files = {"config.json": b'{"model_type": "llama"}', "model.safetensors": b"weights"}
    folder = download(hub, "a/b", files | {"pytorch_model.bin": b"theirs"})
    fork, old = download(hub, "a/fork", files), download(hub, "a/b", files, "ab" * 20, "v1")
    (own := tmp_path / "mine").write_bytes(b"mine")
    (folder / "model-2.safetensors").symlink_to(own)
    (folder.parents[1] / "blobs" / f"{'0' * 64}.incomplete").write_bytes(b"abc")
    assert run("rm", "a/b@v1")["removed"][0]["downloaded_bytes"] == 0
    assert (list(old.iterdir()), (folder / "model.safetensors").read_bytes()) == ([], b"weights")
    assert run("rm", "a/b")["removed"][0]["downloaded_bytes"] == len(b"weights" + b"abc")
    assert {path.name for path in folder.iterdir()} == {"config.json", "pytorch_model.bin"}
    assert (own.read_bytes(), (fork / "model.safetensors").read_bytes()) == (b"mine", b"weights")


def test_a_file_that_the_user_wrote_into_the_hubs_cache_stays(hub, run, capsys):
    folder = download(hub, "a/b", {"m-Q8_0.gguf": b"downloaded"})
    (folder / "m-F16.gguf").write_bytes(b"converted")
    assert "neither downloaded nor packed" in refusal(capsys, "rm", "a/b:F16")
    run("rm", "a/b")
    assert [path.read_bytes() for path in folder.iterdir()] == [b"converted"]
    assert not run("list")["models"]


def test_a_model_in_use_stays_and_packed_weights_can_go_alone(
    hub, run, tiny_dense, tmp_path, capsys
):
    data = write(tmp_path / "m.gguf", *describe(tiny_dense)).read_bytes()
    download(hub, "a/b", {"m-F32.gguf": data})
    with open_backend("a/b:f32"):
        assert run("list")["models"][0]["in_use"]
        assert "a/b:F32 is in use" in refusal(capsys, "rm", "a/b")
    gc.collect()
    run("rm", "a/b", "--packed")
    assert sizes(run("list")) == {"a/b:F32": (len(data), 0)}


def test_what_has_lost_its_source_is_shown_and_removable(hub, run, tiny_dense, tmp_path, capsys):
    pack(file := write(tmp_path / "m.gguf", *describe(tiny_dense)))
    file.unlink()
    (tmp_path / "cache/weights" / ("ab" * 16)).write_bytes(bytes(2048))
    main(["models", "list"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[0] for row in rows] == ["Model", str(file), "unnamed", "Total"]
    assert rows[2][1:3] == ["-", "2K"]
    run("rm", "unnamed", file)
    assert not list((tmp_path / "cache/weights").iterdir())


def test_the_model_of_the_environment_is_not_removed(hub, monkeypatch, capsys):
    folder = download(hub, "a/b", {"m.gguf": b"weights"})
    for variable in ("RORQUAL_MODEL", "RORQUAL_NAMES"):
        monkeypatch.setenv(variable, "a/b")
    assert "name the models to remove" in refusal(capsys, "rm")
    assert (folder / "m.gguf").exists()
