"""A graph's padding may hold anything, and none of it reaches a real row."""

import pytest
import torch

from rorqual.backends.step import Anchor, Chunk, LogitsRequest, Step
from rorqual.backends.torch import backend as backend_module
from rorqual.backends.torch import drafting
from rorqual.backends.torch.backend import TorchBackend
from rorqual.backends.torch.batch import BatchShape
from rorqual.core.options import EngineOptions
from rorqual.core.request import Sampling
from rorqual.models import Checkpoint, load_model
from tests.backends.torch.opening import on_torch
from tests.backends.torch.queued import Queued
from tests.backends.torch.test_recurrent import MODELS
from tests.checkpoints import FAMILIES, write_tiny
from tests.models.test_mtp import write_with_head

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

GREEDY = Sampling(temperature=0)


@pytest.fixture(autouse=True)
def dirty_memory():
    """PyTorch then fills what it allocates with NaN, or with the greatest integer."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def one_shape(monkeypatch):
    """It has spare rows, and its spare reads are real rows that nobody asked for."""
    monkeypatch.setattr(TorchBackend, "_try", lambda *_, **__: None)
    monkeypatch.setattr(backend_module, "shapes_for", lambda *_: [BatchShape((3, 10, 10), 3, 2)])
    monkeypatch.setattr(drafting, "shapes_for", lambda *_: [BatchShape((2, 2, 2), 2, 2)])


def two_prompts(backend):
    chunks = [Chunk([*range(5, 12)], 0, [1], [1]), Chunk([3, 4], 0, [2], [2])]
    chunks[1].recurrent_block = 1
    wanted = [LogitsRequest(row, GREEDY, keep_logits=True) for row in (6, 8)]
    return backend.launch(Step(chunks, wanted)).wait().tokens


@pytest.fixture
def selecting(tmp_path):
    settings = MODELS["qwen3_5_moe_text"] | {"indexer_budget": 4, "indexer_compress_ratio": 2}
    return write_tiny(tmp_path, "qwen4_exp_text", **settings)


@pytest.mark.parametrize("name", ["small_gemma4", "selecting"])
def test_padding_changes_no_bit(name, interpreter, request):
    folder, device = request.getfixturevalue(name), Queued(interpreter)
    padded, exact = (two_prompts(on_torch(folder, each)) for each in (device, interpreter))
    assert device.launches == 1
    assert padded == exact
    assert torch.frombuffer(bytearray(padded[0].logits), dtype=torch.float32).isfinite().all()


def test_an_mtp_head_drafts_in_padded_graphs(interpreter, tmp_path, monkeypatch):
    def block(device):
        options = EngineOptions(backend="torch", device="cpu", threads=1, memory=1 << 24)
        backend = TorchBackend(model, options, model.mtp_head(), device=device)
        token = two_prompts(backend)[0].id
        return backend.draft([Anchor(token, 7, [1], GREEDY)])[0]

    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "hidden_size": 128}
    small = FAMILIES["qwen3_5_text"] | MODELS["qwen3_5_text"] | one_layer
    monkeypatch.setitem(FAMILIES, "qwen3_5_text", small)
    model = load_model(Checkpoint.open(str(write_with_head(tmp_path, "qwen3_5_text")[0])))
    ours, plain = block(device := Queued(interpreter)), block(None)
    assert [graph.launches for graph in device.graphs] == [1, len(ours.tokens)]
    assert ours.tokens == plain.tokens
    assert ours.confidences == pytest.approx(plain.confidences, rel=1e-3)


def test_padding_takes_no_expert(small_gemma4, interpreter, monkeypatch):
    def group(*arguments):
        groups.append(grouping(*arguments))
        return groups[-1]

    groups, grouping = [], interpreter.kernels.group
    monkeypatch.setattr(interpreter.kernels, "group", group)
    backend = on_torch(small_gemma4, Queued(interpreter))
    graphs = backend._opened.runner._graphs
    graphs.rehearse(graphs._shapes[0])
    assert [each.loads.sum() for each in groups] == [0, 0]
