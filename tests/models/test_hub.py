"""Downloads, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints import write_tiny
from tests.gguf_cases import converted, write_vision_case
from tests.ggufs import describe, write

pytestmark = pytest.mark.slow

REPO = "someone/tiny"
COMMIT = "c0ffee00" * 5
# The client reads its settings when it is imported, so each load is a process of its own.
LOAD = """
import sys
from huggingface_hub import constants
from rorqual.core.errors import StartupError
from rorqual.models import Checkpoint, load_model
constants.DOWNLOAD_CHUNK_SIZE = 1024
try:
    print(load_model(Checkpoint.open(sys.argv[1])).vocab_size)
except StartupError as error:
    print(error)
"""
EACH = """
import sys
from rorqual.models import Checkpoint, load_model
print(len([load_model(Checkpoint.open(name)) for name in sys.argv[1].split()]))
"""
MODELS = """
import sys
from rorqual.cli import main
main(["models", *sys.argv[1].split(), "--json"])
"""
DEFAULTS = LOAD.replace("load_model(", "(").replace(".vocab_size", ".generation_config")
TOWER = LOAD.replace(".vocab_size", ".tower.width")
# What `AutoTokenizer` leaves in the cache.
TOKENIZER = """
import sys
from huggingface_hub import hf_hub_download
for file in ("config.json", "tokenizer_config.json", "tokenizer.json"):
    hf_hub_download(sys.argv[1], file)
print("fetched")
"""
SERVE = """
import sys
from rorqual.core.errors import StartupError
from tests.driving import open_backend
try:
    with open_backend(sys.argv[1], memory=2**24) as backend:
        print(backend.numerics_id)
except StartupError as error:
    print(error)
"""
AS_Q8 = """
import sys
from rorqual import LLM, StartupError
try:
    LLM(sys.argv[1], weights="q8", store="none")
except StartupError as error:
    print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_head()

    def do_GET(self):
        hub = self.server
        if self.path.startswith("/api/models/"):
            return self.describe()
        body = self.send_head()
        if self.file == hub.stalls:
            self.wfile.write(body[: len(body) // 2])
            hub.closing.wait(60)
        else:
            self.wfile.write(bytes(len(body)) if self.file == hub.garbles else body)
        return None

    def describe(self):
        """Answer a question about a repository's commit, or about its files."""
        hub, path = self.server, self.path.removeprefix("/api/models/")
        hub.requests.append(("API", path, 0))
        hub.agents.add(self.headers["User-Agent"])
        files = [
            {"type": "file", "path": n, "size": len(f), "oid": ""} for n, f in hub.files.items()
        ]
        body = json.dumps(files if "/tree/" in path else {"id": REPO, "sha": hub.commit}).encode()
        found = path.startswith((REPO, "someone/gated"))  # Anyone may list a gated one.
        self.send_response(200 if found and "/revision/none" not in path else 404)
        if "/revision/none" in path:
            self.send_header("X-Error-Code", "RevisionNotFound")
        if not (found or hub.is_mirror):
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def send_head(self):
        hub = self.server
        repo, _, rest = self.path[1:].partition("/resolve/")
        self.file = rest.partition("/")[2]
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        start = int(first)
        hub.requests.append(("PEEK" if last else self.command, self.file, start))
        hub.agents.add(self.headers["User-Agent"])
        status, body, headers = 404, b"", {"X-Repo-Commit": hub.commit}
        if repo != REPO:
            headers["X-Error-Code"] = "GatedRepo" if "gated" in repo else "RepoNotFound"
        elif self.file not in hub.files:
            headers["X-Error-Code"] = "EntryNotFound"
        else:
            whole = hub.files[self.file]
            is_part = start or (last and not hub.is_mirror)
            status, body = (
                (206, whole[start : int(last or len(whole)) + 1]) if is_part else (200, whole)
            )
            headers["ETag"] = hashlib.sha256(whole).hexdigest()
            if is_part:
                headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(whole)}"
        if status == 404 and hub.is_mirror:
            headers = {}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *args):
        pass


class Hub(ThreadingHTTPServer):
    commit = COMMIT
    stalls = garbles = None  # The file that it does this to.
    is_mirror = False  # These do not say why something was not found, and may ignore a range.

    def __init__(self, folder, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.files |= {"pytorch_model.bin": b"unused", "consolidated.safetensors": b"unused"}
        self.files["tokenizer.model"] = b"unused"
        self.shard = max(name for name in self.files if name.startswith("model-"))
        self.home, self.requests, self.agents, self.closing = home, [], set(), threading.Event()

    def start_load(self, name=REPO, program=LOAD, **settings):
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "NO_PROXY": "127.0.0.1"}
        env |= {"HF_HOME": str(self.home), "HF_TOKEN": "test", **settings}
        command = [sys.executable, "-c", program, name]
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)

    def load(self, name=REPO, **settings):
        self.requests.clear()
        (line,) = self.start_load(name, **settings).communicate()[0].splitlines()
        return line

    def fetched(self):
        return {file for method, file, _ in self.requests if method == "GET"}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("sharded"), sharded=True)


@pytest.fixture
def hub(sharded, tmp_path):
    with Hub(sharded, tmp_path) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.closing.set()
        hub.shutdown()


@pytest.mark.parametrize("is_mirror", [False, True])
def test_only_the_needed_files_are_fetched_and_only_once(hub, sharded, is_mirror):
    hub.is_mirror = is_mirror
    assert hub.load() == "320"
    assert hub.fetched() == {path.name for path in sharded.iterdir()}
    assert not any("torch" in agent for agent in hub.agents)  # What telemetry would tell.
    assert hub.load() == "320"
    assert hub.requests == []


@pytest.mark.parametrize("is_mirror", [False, True])
def test_what_another_program_left_in_the_cache_is_completed(hub, is_mirror):
    hub.is_mirror = is_mirror
    hub.files["generation_config.json"] = b'{"temperature": 0.3}'
    assert hub.load(program=TOKENIZER) == "fetched"
    assert hub.load(program=DEFAULTS) == "{'temperature': 0.3}"
    assert hub.fetched() == {"generation_config.json", "chat_template.jinja"}
    assert (hub.load(program=DEFAULTS), hub.requests) == ("{'temperature': 0.3}", [])


def test_offline_a_cached_model_starts_and_says_if_its_defaults_may_be_missing(hub, capfd):
    assert hub.load(program=TOKENIZER) == "fetched"
    assert hub.load(program=DEFAULTS, HF_HUB_OFFLINE="1") == "{}"
    assert "has a generation_config.json" in capfd.readouterr().err
    assert hub.load(program=DEFAULTS) != "{}"


def test_a_shard_that_was_damaged_in_the_cache_is_refused(hub):
    sound = hub.load(program=SERVE)
    [blob] = hub.home.rglob(hashlib.sha256(hub.files[hub.shard]).hexdigest())
    damaged = bytearray(blob.read_bytes())
    damaged[-998] ^= 1
    blob.write_bytes(damaged)
    assert f"{hub.shard} is damaged" in (refusal := hub.load(program=SERVE))
    assert f"delete {blob} to have it fetched again" in refusal
    blob.unlink()
    assert (hub.load(program=SERVE), hub.fetched()) == (sound, {hub.shard})


def test_a_single_file_of_weights_is_fetched_once(hub, tiny_dense):
    hub.files = {path.name: path.read_bytes() for path in tiny_dense.iterdir()}
    assert hub.load() == "320"
    assert hub.load() == "320"
    assert hub.requests == []


@pytest.mark.parametrize("change", [{"model_type": "mamba"}, {"hidden_act": "gelu"}])
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, change):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    assert next(iter(change)) in hub.load()
    assert not any("safetensors" in file for _, file, _ in hub.requests)


@pytest.mark.parametrize(("is_mirror", "is_single"), [(False, False), (True, True)])
def test_an_unused_tensor_is_refused_before_the_weights_are_fetched(
    hub, tmp_path, is_mirror, is_single
):
    folder = write_tiny(tmp_path / "biased", sharded=not is_single, attention_bias=True)
    config, hub.is_mirror = hub.files["config.json"], is_mirror
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.files["config.json"] = config
    assert "_proj.bias' is not supported" in hub.load()
    assert not any(file.endswith(".safetensors") for file in hub.fetched())


def test_a_head_that_must_be_compared_with_the_embeddings_is_fetched_first(hub):
    tied = json.loads(hub.files["config.json"]) | {"tie_word_embeddings": True}
    hub.files["config.json"] = json.dumps(tied).encode()
    assert hub.load() == "320"


def test_a_killed_download_carries_on_where_it_stopped(hub):
    hub.stalls = hub.shard
    digest = hashlib.sha256(hub.files[hub.shard]).hexdigest()
    with hub.start_load() as process:
        while not any(path.stat().st_size for path in hub.home.rglob(f"{digest}.incomplete")):
            assert process.poll() is None
            hub.closing.wait(0.05)
        process.kill()
    hub.stalls = None
    assert hub.load() == "320"
    ((file, start),) = [(file, start) for method, file, start in hub.requests if method == "GET"]
    assert file == hub.shard
    assert start > 0


def test_a_garbled_download_is_not_kept(hub):
    hub.garbles = hub.shard
    assert f"{hub.shard} arrived damaged" in hub.load()
    hub.garbles = None
    assert hub.load() == "320"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someone/else", "neither a folder nor a model on the hub"),
        ("not a name", "neither a folder nor a model on the hub"),
        ("someone/gated", "is gated"),
    ],
)
def test_a_model_that_cannot_be_had_is_named(hub, name, message):
    assert f"{name} " in (line := hub.load(name))
    assert message in line


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("config.json", "has no config.json"),
        ("model-", "is missing"),
        ("model", "converted to safetensors"),
    ],
)
def test_a_file_that_the_repository_lacks_is_named(hub, missing, message):
    hub.files = {name: data for name, data in hub.files.items() if not name.startswith(missing)}
    assert message in hub.load()


def test_an_unreachable_hub_gives_one_line_and_no_warnings(hub, capfd):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        line = hub.load(HF_ENDPOINT=f"http://127.0.0.1:{deaf.getsockname()[1]}")
    assert "Connection refused" in line
    assert capfd.readouterr().err == ""


def test_offline_an_uncached_model_is_refused(hub):
    line = hub.load(HF_HUB_OFFLINE="1")
    assert "not in the cache" in line
    assert "offline" in line.lower()
    assert hub.requests == []


def test_a_gguf_file_is_fetched_once_and_alone(hub, tiny_dense, tmp_path):
    write(tmp_path / "m.gguf", *describe(tiny_dense), split_max_tensors=12)
    parts = {f"q/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("*.gguf"))}
    hub.files = parts | {"other.gguf": b"unused"}
    name = f"{REPO}:{min(parts)}"
    assert (hub.load(name), hub.fetched()) == ("320", parts.keys())
    assert (hub.load(name), hub.requests) == ("320", [])
    assert f"{REPO} has no none.gguf; it has :other.gguf, :q/m-00001" in hub.load(
        f"{REPO}:none.gguf"
    )


def test_a_gguf_file_brings_its_mmproj(hub, tmp_path):
    files = converted(write_vision_case(tmp_path / "hf", "qwen3_5"), "qwen3_5")
    text, tower = (write(tmp_path / "m.gguf", *each).read_bytes() for each in files)
    hub.files = {"m-Q8_0.gguf": text, "mmproj-F16.gguf": tower, "mmproj-F32.gguf": b"unused"}
    misshapen = files[0][1] | {"output_norm.weight": np.ones(64, "f4")}
    hub.files["m-Q2_K.gguf"] = write(tmp_path / "m.gguf", files[0][0], misshapen).read_bytes()
    assert "output_norm.weight has shape [64]" in hub.load(f"{REPO}:Q2_K")
    assert not hub.fetched()
    assert hub.load(program=TOWER) == "128"
    assert hub.fetched() == {"m-Q8_0.gguf", "mmproj-F16.gguf"}


def gguf_bytes(folder, tmp_path, settings=None, tensors=None):
    usual = describe(folder)
    changed = usual[0] | (settings or {}), usual[1] | (tensors or {})
    return write(tmp_path / "m.gguf", *changed).read_bytes()


def test_a_repository_of_gguf_files_under_all_its_names(hub, tiny_dense, tmp_path, capfd):
    file = gguf_bytes(tiny_dense, tmp_path)
    hub.files = {"m-Q8_0.gguf": file + bytes(32), "m-Q4_K_M.gguf": file, "config.json": b"{}"}
    assert (hub.load(), hub.fetched()) == ("320", {"m-Q4_K_M.gguf"})
    assert f"using m-Q4_K_M.gguf; for another, add to {REPO} one of :Q8_0" in capfd.readouterr().err
    url = f"https://huggingface.co/{REPO}/resolve/main/m-Q4_K_M.gguf?download=true"
    assert (hub.load(f"{REPO} hf.co/{REPO}:q4_k_m {url}", program=EACH), hub.requests) == ("3", [])
    hub.commit = "ab" * 20
    assert (hub.load(f"{REPO}:q8_0"), hub.fetched()) == ("320", {"m-Q8_0.gguf"})
    assert hub.load(f"{REPO}:Q4_K_M {REPO}:Q8_0", program=EACH, HF_HUB_OFFLINE="1") == "2"


def test_a_revision_has_files_of_its_own(hub):
    assert hub.load(f"{REPO}@v1") == "320"
    assert ("API", f"{REPO}/revision/v1", 0) in hub.requests
    names = f"{REPO}@{COMMIT} https://hf.co/{REPO}/tree/v1"
    assert (hub.load(names, program=EACH), hub.requests) == ("2", [])
    assert not list(hub.home.rglob("refs/main"))
    assert hub.load(f"{REPO}@none") == f"{REPO} has no such branch, tag or commit"


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"output.weight": ("Q8_K", np.zeros((320, 292), "u1"))}, "has type Q8_K"),
        ({"output_norm.weight": np.ones(64, "f4")}, "output_norm.weight has shape [64]"),
    ],
)
def test_a_gguf_file_is_refused_by_its_header(hub, tiny_dense, tmp_path, tensors, message):
    divisors = {"rope_freqs.weight": np.ones(16, "f4")}  # These are read, as settings.
    hub.files = {"m.gguf": gguf_bytes(tiny_dense, tmp_path, tensors=tensors | divisors)}
    assert message in hub.load()
    assert not hub.fetched()


def test_quantising_a_quantised_file_is_refused_before_it_is_fetched(hub, tiny_dense, tmp_path):
    blocks = {"output.weight": ("Q8_0", np.zeros((320, 4 * 34), "u1"))}
    hub.files = {"m.gguf": gguf_bytes(tiny_dense, tmp_path, tensors=blocks)}
    assert "already quantised (Q8_0)" in hub.load(program=AS_Q8)
    assert not hub.fetched()


def test_a_sentencepiece_model_is_fetched_for_want_of_a_tokenizer_json(hub):
    hub.files["tokenizer.model"] = hub.files.pop("tokenizer.json")
    assert hub.load() == "320"
    assert "tokenizer.model" in hub.fetched()


def test_what_is_pulled_starts_offline(hub, tiny_vlm):
    hub.files = {path.name: path.read_bytes() for path in tiny_vlm.iterdir()}
    pulled = json.loads(hub.load(f"pull hf.co/{REPO}", program=MODELS))
    assert pulled["name"] == REPO
    assert {path.name for path in Path(pulled["path"]).iterdir()} == hub.files.keys()
