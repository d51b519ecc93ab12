import os

import hypothesis
import pytest

from tests.checkpoints import write_tiny

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# Every run tries the same examples, and a busy machine fails none of them.
hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


@pytest.fixture(scope="session", autouse=True)
def rorqual_cache(tmp_path_factory):
    """Keep the user's own cache and options out of the tests."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("RORQUAL_")]:
            patch.delenv(name)
        patch.setenv("RORQUAL_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def tiny_dense(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("dense"), "llama")


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("moe"), "granitemoe")
