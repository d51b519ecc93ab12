import gc
import os
import signal
import sys
import uuid

import hypothesis
import pytest

from tests.checkpoints import write_tiny
from tests.pictures import write_tiny_vlm
from tests.seaweedfs import environment, running_seaweedfs

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it once, whoever imports it first.
# Idle threads of torch and numpy would spin on the core that the other test process needs.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}
# Many containers set this. Each of the hundreds of processes that tests start would compile anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A shell's background job ignores SIGINT, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Every run tries the same examples, and a busy machine fails none of them.
hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spare the garbage collector the millions of objects that imports leave for good."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Files that build C++ go first, so that no process is left to finish one alone."""
    items.sort(key=lambda item: item.path.name not in ("test_install.py", "test_native_checks.py"))


@pytest.fixture(scope="session", autouse=True)
def rorqual_cache(tmp_path_factory):
    """Keep the user's own cache, options and credentials out of the tests."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("RORQUAL_", "AWS_"))]:
            patch.delenv(name)
        patch.setenv("RORQUAL_CACHE", str(folder))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield folder


@pytest.fixture(scope="session")
def tiny_dense(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("dense"), "llama")


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("moe"), "granitemoe")


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    return write_tiny_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with running_seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """The URL of an empty prefix, with the environment set up to reach it."""
    for name, value in environment(s3_endpoint).items():
        monkeypatch.setenv(name, value)
    return f"s3://store/{uuid.uuid4().hex}"
