"""These tests need an NVIDIA GPU, and a run of their own: `make test-gpu`."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def gpu():
    import torch

    if os.environ["TRITON_INTERPRET"] != "0" or not torch.cuda.is_available():
        pytest.skip("it needs an NVIDIA GPU, and `make test-gpu`")
    torch.set_num_threads(1)
