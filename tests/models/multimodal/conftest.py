from functools import cache

import pytest


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    from tests.models.multimodal.tiny import write_case

    return cache(lambda case: write_case(tmp_path_factory.mktemp("multimodal"), case))
