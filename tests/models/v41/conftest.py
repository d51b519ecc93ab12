import pytest

from tests.models.v41.tiny import TINY_VISION, write_v41


@pytest.fixture(scope="session")
def whole_v41(tmp_path_factory):
    """With every part, in floats."""
    return write_v41(tmp_path_factory.mktemp("v41"), floats=True, vision=TINY_VISION)


@pytest.fixture(scope="session")
def plain(whole_v41):
    from tests.models.v41.reference import Reference  # Only some tests need MLX.

    return Reference(whole_v41)
