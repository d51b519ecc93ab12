"""The kernels through Triton's real compiler and NVIDIA's assembler, without a GPU."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from benchmarks.compiling import SHARED_MEMORY
from tests.backends.torch.opening import all_kernels
from tests.checkpoints import write_tiny
from tests.models.quantised.writing import gptq, rewritten, to_gptq

pytestmark = pytest.mark.slow

TENSOR_MEMORY = 512  # Columns.
MATMUL_INSTRUCTIONS = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}


def compiling(cache, *arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "tests.backends.torch.compiling", *map(str, arguments)]
    root = Path(__file__).parents[3]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


def kernel_names():
    return {each.compiled.__name__ for each in all_kernels()}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, tiny_dense, small_v41, small_gemma4):
    families = ("deepseek_v3-fp8", "gpt_oss-mxfp4", "nemotron_h", "qwen4_exp_text")
    tiny = [write_tiny(tmp_path_factory.mktemp("case"), family) for family in families]
    maps = {"mlp": partial(to_gptq, seed=1), "embed|v_proj": partial(to_gptq, group=128)}
    settings = gptq(desc_act=True, dynamic={"embed|v_proj": {"group_size": 128}})
    packed, _ = rewritten(tiny_dense, tmp_path_factory.mktemp("packed"), settings, maps)
    models = [small_v41, small_gemma4, packed, *tiny]
    cache = tmp_path_factory.mktemp("triton")
    with ThreadPoolExecutor(2) as processes:
        started = {sm: processes.submit(compiling, cache, sm) for sm in SHARED_MEMORY}
        yield started | {"models": processes.submit(compiling, cache, 90, *models)}


@pytest.mark.parametrize("sm", SHARED_MEMORY)
def test_every_kernel_compiles_within_the_limits(sm, jobs):
    compiled = jobs[sm].result()
    assert {each["kernel"] for each in compiled} == kernel_names()
    for each in compiled:
        assert each["binary"] > 0, each
        assert each["shared"] <= SHARED_MEMORY[sm], each
        assert each["tensor memory"] <= TENSOR_MEMORY, each
        assert each["stack"] == 0, each
        assert not each["atomic"], each


@pytest.mark.parametrize("sm", SHARED_MEMORY)
def test_large_products_and_attention_use_the_best_tensor_cores(sm, jobs):
    large = {}  # A case's first is that for all its rows.
    for each in jobs[sm].result():
        if each["kernel"] in ("_multiply", "_attend", "_attend_sparse", "_score"):
            assert each["products"], each
            large.setdefault(each["case"], each["products"])
    assert len(large) == 16
    for case, names in large.items():
        assert all(name.startswith(MATMUL_INSTRUCTIONS[sm]) for name in names), case


def test_whole_models_are_queued_in_a_gpus_types_without_reading_the_device(jobs):
    assert set(jobs["models"].result()) == kernel_names()


def test_a_bias_is_added_last_even_if_one_tile_holds_all_the_inputs(tmp_path):
    assert compiling(tmp_path, 90, "--bias") == [1, 1]
