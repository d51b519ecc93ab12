from dataclasses import replace

import pytest

from tests.checkpoints import write_tiny
from tests.drafters import train_tiny
from tests.models.v41.tiny import write_v41


@pytest.fixture(scope="session")
def interpreter():
    from rorqual.backends.torch.device import open_device

    return open_device("interpreter")


@pytest.fixture(scope="session")
def small_v41(tmp_path_factory):
    """One layer of each mode, with sizes at which 20 tokens pass the window and fill the pool."""
    return write_v41(
        tmp_path_factory.mktemp("v41"),
        num_hidden_layers=4,
        compress_ratios=[0, 2, 1, 1, 0],
        kv_source_layer_ids=[1, 2],
        index_source_layer_ids=[1, 2, 3],
        index_n_heads=3,
        index_topk=4,
        sliding_window=6,
        candidate_source_layer_id=2,
        candidate_topk_blocks=3,
        candidate_block_size=2,
        n_routed_experts=3,
        engram_layer_ids=[1],
        engram_num_embeddings=[660],
        num_nextn_predict_layers=1,
        dspark_target_layer_ids=[3],
    )


@pytest.fixture(scope="session")
def small_gemma4(tmp_path_factory):
    """Its last layer shares the KV of the first, and its routers have an input of their own."""
    return write_tiny(
        tmp_path_factory.mktemp("gemma4"),
        "gemma4_text",
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        layer_types=["full_attention"] * 2,
        num_kv_shared_layers=1,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=32,
    )


@pytest.fixture(scope="session")
def drafter(tiny_dense, tmp_path_factory):
    return train_tiny(tiny_dense, tmp_path_factory.mktemp("drafter"))


@pytest.fixture(autouse=True, scope="module")
def torch_threads():
    """A back end on the host sets them for the whole process."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True, scope="module")
def quicker_interpreter():
    """It spends most of its time on checks that it then ignores, and on patching itself again."""
    from triton.runtime import interpreter

    call, patched = interpreter.InterpretedFunction.__call__, set()

    def patching_once(function, *arguments, **named):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **named)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **named)

    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "__call__", patching_once)
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        yield
