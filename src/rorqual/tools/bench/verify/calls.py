"""A call of each kernel, at any shape. Every result has one row for each chosen row."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.ops import SILU, SQUARED_RELU, Activation, Function, Routing
from rorqual.backends.step import MOST_TENTATIVE
from rorqual.backends.torch.formats import ENTRY, INDEX, WINDOW, Form
from rorqual.backends.torch.operands import (
    IN_PROMPT,
    SCALE_BLOCK,
    Epilogue,
    Filter,
    HeadNorms,
    Heads,
    HeadShape,
    Paged,
    Router,
    Rule,
    SamplingTensors,
    Sinkhorn,
    Slots,
    Uses,
)
from rorqual.backends.torch.operations import run_experts
from rorqual.tools.bench.verify.inputs import Inputs, pages_for

Results = Sequence[Tensor]


def normalise(make: Inputs, width: int, centred: bool = False, adds: bool = False) -> Results:
    norm = make.norm(width)._replace(bias=make.vector(width) if centred else None)
    residual = make.rows(width) if adds else None
    return [make.device.kernels.normalise(make.rows(width) + 0.5, norm, residual)]


def group_norm(make: Inputs, groups: int, size: int) -> Results:
    """Normalise groups with a gain for each, and with one for all."""
    x, each, shared = make.rows(groups, size), make.norm(groups * size), make.norm(size)
    norms = (each._replace(gain=each.gain.view(groups, size)), shared)
    return [make.device.kernels.normalise(x, norm, None) for norm in norms]


def gate(make: Inputs, width: int, gates: int, *functions: Function, adds: bool = False) -> Results:
    x, raw, residual = make.rows(width), 3 * make.rows(gates), make.rows(width) if adds else None
    return [make.device.kernels.gate(x, raw, function, residual) for function in functions]


def product(
    make: Inputs,
    kind: str,
    shape: tuple[int, int, int],
    activation: Activation | None = None,
    gated: bool = False,
) -> Results:
    maps, outputs, inputs = shape
    w = make.weight(kind, *shape, bias=True)
    residual = None if activation else make.rows(maps * outputs)
    epilogue = Epilogue(activation, gated, 0.7, residual)
    return [make.device.kernels.product(make.rows(maps * inputs), w, epilogue)]


def route(make: Inputs, experts: int, top_k: int, routing: Routing) -> Results:
    logits = make.noise(make.count, experts)
    logits[::3] = logits[::3].round()  # Ties, where there is no bias.
    biases = make.noise(2, experts) / 4
    router, given = Router(routing, top_k, make.put(biases)), make.numbers(-1, 1, make.count)
    return make.device.kernels.route(make.own(logits), router, make.own(given))


def experts(
    make: Inputs, kind: str, shape: tuple[int, int, int], top_k: int, gated: bool = True
) -> Results:
    """Run experts, of which the first has every row and the last has none.

    Those that are not gated take the squared ReLU, and no residual.
    """
    (count, inner, width), kernels = shape, make.device.kernels
    gate_up = make.weight(kind, count, 2 * inner if gated else inner, width, bias=True)
    down = make.weight(kind, count, width, inner)
    chosen = make.noise(make.count, count - 2).argsort()[:, :top_k] + 1
    chosen[:, -1] = 0
    x, picks = make.rows(width), make.own(chosen, torch.int32)
    epilogue = Epilogue(SILU if gated else SQUARED_RELU, gated)
    outputs = run_experts(kernels, x, picks, gate_up, down, epilogue)
    shares, residual = make.rows(top_k), 0.1 * make.rows(width) if gated else None
    return [kernels.combine(outputs, shares, 1.5, residual)]


def cache_heads(
    make: Inputs,
    shape: tuple[int, int, int],
    kv: str,
    norms: int = 0,
    rotated: int | None = None,
    planes: int = 2,
) -> Results:
    """Write heads. Of queries, keys and values, the first `norms` have a norm.

    A row holds `planes` of each KV head: its key and value, its key alone, or nothing.
    """
    heads, kv_heads, dim = shape
    cache, slots = _room(make, 2 * kv_heads, dim, kv)
    qkv, angles = make.rows((heads + planes * kv_heads) * dim), make.angles(rotated or dim)
    settings = (heads, angles, HeadNorms(*(make.norm(dim) for _ in range(norms))))
    return [make.device.kernels.cache_heads(qkv, *settings, cache, slots), _written(cache, slots)]


def cache_mla(make: Inputs, shape: tuple[int, int, int], kv: str, interleaved: bool) -> Results:
    heads, rank, rope_dim = shape
    cache, slots = _room(make, 1, rank + rope_dim, kv)
    rows = (make.rows(heads * rank), make.rows(heads * rope_dim), make.rows(rank + rope_dim))
    settings = (make.angles(rope_dim), make.norm(rank), interleaved)
    return [make.device.kernels.cache_mla(rows, *settings, cache, slots), _written(cache, slots)]


def attend(
    make: Inputs,
    chunks: Sequence[range],
    shape: tuple[int, int, int],
    kv: str = "f16",
    window: int | None = None,
    value_dim: int | None = None,
) -> Results:
    """Run attention. With a window it has sinks, and with `value_dim` its keys hold its values."""
    heads, kv_heads, dim = shape
    cache = make.heads(pages_for(chunks), 1 if value_dim else 2 * kv_heads, dim, kv)
    queries = make.own(make.noise(make.count, heads, dim).half(), make.half)
    ranges, sinks = make.ranges(chunks, window), make.vector(heads) if window else None
    settings = (2 / math.sqrt(dim), sinks, value_dim or dim)
    plan = make.plan(chunks, window, HeadShape(*shape, value_dim or dim))
    return [make.device.kernels.attend(queries, cache, ranges, plan, *settings)]


def convolve(make: Inputs, length: int, channels: int, taps: int, bare: bool = False) -> Results:
    """Convolve a whole chunk for each row: with a bias and SiLU, unless it is `bare`."""
    weight, bias = make.put(make.noise(channels, taps)), None if bare else make.vector(channels)
    x, log = make.rows(length, channels), make.rows(2, taps - 1 + MOST_TENTATIVE, channels)
    settings = (Filter(weight, bias, not bare), log.flatten(0, 1), make.spans(length))
    return [make.device.kernels.convolve(x.flatten(0, 1), *settings).view(len(x), -1), log]


def recur(make: Inputs, length: int, shape: tuple[int, int, int, int], delta: bool) -> Results:
    """Run a whole chunk for each row, by the delta rule or else by Mamba-2's."""
    key_heads, key_dim, heads, value_dim = shape
    width = 2 * key_heads * key_dim + heads * (value_dim + (2 if delta else 1))
    rule = Rule(key_heads, make.vector(heads) - 2, make.vector(heads))
    if not delta:
        rule = rule._replace(skip=make.vector(heads), step_limits=(0.3, 1.5))
    x, log = make.rows(length, width), make.rows(2, MOST_TENTATIVE, width)
    states = make.rows(2, heads, value_dim, key_dim)
    blocks = (states.flatten(0, 1), log.flatten(0, 1), make.spans(length))
    return [make.device.kernels.recur(x.flatten(0, 1), rule, *blocks).view(len(x), -1), states, log]


def pack(make: Inputs, heads: int, dim: int, rope_dim: int, form: Form) -> Results:
    x = make.noise(make.count, heads, dim) * 10.0 ** make.numbers(-6, 4, make.count, heads, 1)
    x[::4] = (x[::4] * 4).round() / 4  # For ties and zeros.
    return [make.device.kernels.pack(make.own(x), make.angles(rope_dim), form)]


def score(make: Inputs, chunks: Sequence[range], heads: int, dim: int) -> Results:
    ranges, most = make.ranges(chunks, None), max(chunk.stop for chunk in chunks) // 2
    keys = make.packed(INDEX, pages_for(chunks), PAGE_TOKENS // 2, dim)
    queries = make.own(make.packed(INDEX, make.count, heads, dim))
    numbers = make.put(torch.arange(most), torch.int32)
    entries = torch.where(numbers < ranges.ends[:, None] // 2, numbers, -1)
    paged = Paged(keys, ranges.block_tables, ranges.chunks)
    scores = make.device.kernels.score(queries, make.rows(heads), paged, entries)
    return [scores.nan_to_num(neginf=0), scores.isinf()]


def score_blocks(make: Inputs, chunks: Sequence[range], heads: int, dim: int) -> Results:
    ranges, keys = make.ranges(chunks, None), make.noise(pages_for(chunks), PAGE_TOKENS // 4, dim)
    paged = Paged(make.put(keys), ranges.block_tables, ranges.chunks)
    scores = make.device.kernels.score_blocks(make.rows(heads, dim), paged, ranges.ends // 4)
    return [scores.nan_to_num(neginf=0), scores.isinf()]


def attend_selected(
    make: Inputs, chunks: Sequence[range], shape: tuple[int, int, int], count: int
) -> Results:
    """Run attention over at most `count` positions, chosen at random for each row."""
    (heads, kv_heads, dim), whole = shape, make.ranges(chunks, None)
    cache = make.heads(pages_for(chunks), 2 * kv_heads, dim, "f16")
    queries = make.own(make.noise(make.count, heads, dim).half(), make.half)
    numbers = make.own(make.numbers(0, 1 << 20, make.count, count), torch.int32)
    selected, ends = numbers % whole.ends[:, None], whole.ends.clamp(max=count)
    ranges = whole._replace(ends=ends, selected=selected)
    plan = make.plan(chunks, None, HeadShape(*shape, dim), count)
    return [make.device.kernels.attend(queries, cache, ranges, plan, 2 / math.sqrt(dim), None, dim)]


def highest(make: Inputs, width: int, count: int) -> Results:
    """Select from rows that have from none to all of their scores. Every other has many ties."""
    scores = make.noise(make.count, width)
    scores[::2] = scores[::2].round()
    present = torch.linspace(0, 1, make.count)[:, None] ** 3 * width
    scores = scores.masked_fill(torch.arange(width) >= present, -math.inf)
    return [make.device.kernels.highest(make.own(scores), count)]


def attend_sparse(
    make: Inputs, chunks: Sequence[range], shape: tuple[int, int, int], window: int, chosen: int
) -> Results:
    (heads, dim, rope_dim), pages = shape, pages_for(chunks)
    ranges, rows = make.ranges(chunks, window), make.packed(WINDOW, pages, PAGE_TOKENS, dim)
    entries = Paged(make.packed(ENTRY, pages, PAGE_TOKENS, dim), ranges.block_tables, ranges.chunks)
    numbers = make.own(make.numbers(0, max(chunk.stop for chunk in chunks), make.count, chosen))
    numbers = torch.where(numbers < ranges.ends[:, None], numbers, -1)
    asked = (make.rows(heads * dim), make.angles(rope_dim), rows, ranges)
    settings = ((entries, numbers) if chosen else None, 1 / math.sqrt(dim), make.vector(heads))
    return [make.device.kernels.attend_sparse(*asked, *settings)]


def streams(make: Inputs, count: int, width: int) -> Results:
    kernels, x, size = make.device.kernels, make.rows(count * width), count * (count + 2)
    sinkhorn = Sinkhorn(make.vector(size), make.vector(3), rounds=20, floor=1e-6, epsilon=1e-20)
    return [
        kernels.weigh_streams(x, make.rows(size), sinkhorn),
        kernels.inject(x, make.rows((count + 1) * width), make.norm(count * width)),
    ]


def penalise(make: Inputs, size: int) -> Results:
    table = make.numbers(0, 3, 4, size) + IN_PROMPT * make.numbers(0, 2, 4, size)
    recent = make.numbers(size - 4, size, make.count, 3)  # Some are the same.
    amounts = torch.tensor([IN_PROMPT, 1, 1]) * make.numbers(0, 2, make.count, 3)
    rows = make.numbers(0, 4, make.count)
    own = (make.own(each, torch.int32) for each in (rows, recent, amounts))
    rates = make.own(0.5 + make.noise(make.count, 3).abs())
    return [make.device.kernels.penalise(make.rows(size), Uses(make.put(table), *own), rates)]


def sample_tokens(make: Inputs, size: int, masked: bool) -> Results:
    def cycle(*values: float) -> Tensor:
        return make.own(torch.tensor(values)[torch.arange(make.count) % len(values)])

    logits, kernels = make.own(2 * make.noise(make.count, size)), make.device.kernels
    keys = make.own(make.numbers(-(2**31), 2**31 - 1, make.count, 2))
    filters = (cycle(0, 5, 1).int(), cycle(1.0, 0.6, 1.0, 0.9, 0.0), cycle(0.0, 0.0, 0.0, 0.2))
    params = SamplingTensors(cycle(1.5, 0.7, 1.0, 2.0, 1.0, 3.0, 0.0), *filters, keys)
    masks = make.own(make.numbers(0, 256, make.count, -(-size // 8)), torch.uint8)
    return [
        kernels.sample_tokens(logits, params, masks if masked else None),
        kernels.log_softmax(logits),
    ]


def _room(make: Inputs, planes: int, dim: int, kv: str) -> tuple[Heads, Slots]:
    pages = make.count // PAGE_TOKENS + 2
    places = make.own(make.noise(pages * PAGE_TOKENS).argsort()[: make.count], torch.int32)
    return make.heads(pages, planes, dim, kv), Slots(places // PAGE_TOKENS, places % PAGE_TOKENS)


def _written(cache: Heads, slots: Slots) -> Tensor:
    rows = cache.rows[slots.pages, :, slots.offsets].float()
    if cache.scales is None:
        return rows
    scales = cache.scales[slots.pages, :, slots.offsets]
    return rows * scales.repeat_interleave(SCALE_BLOCK, -1)[..., : rows.shape[2]]
