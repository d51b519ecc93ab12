import math
import pickle
from array import array

import pytest

from rorqual.core.errors import (
    ContextOverflowError,
    EngineError,
    OverloadedError,
    RequestError,
    UnsupportedError,
)
from rorqual.core.events import Accepted, Event, Finished, Prefilled, Prefilling, Token
from rorqual.core.request import Image, Request, Sampling, Scope
from rorqual.core.service import ServiceStats, TierStats
from rorqual.distributed.rpc.wire import Fault, MalformedError, Wire

WIRE = Wire(Event | Request | ServiceStats | Fault)
REQUEST = Request(
    id="a",
    prompt=[1, 2, 3],
    images=[Image(file=b"\xff", digest=b"d", width=1, height=2, positions=[1])],
    output=[4],
    sampling=Sampling(seed=2**64 - 1, logit_bias={3: -0.1}, temperature=0.7),
    stop_tokens=frozenset({2}),
    scope=Scope("tenant", "salt"),
    retention=math.inf,
)


@pytest.mark.parametrize(
    "message",
    [
        Accepted(),
        Prefilling(1, 2),
        Prefilled(3, (Token(1, -0.1),)),
        Token(7, -math.inf, ((1, -1e-45),), b"\0\1"),
        Finished("stop"),
        REQUEST,
        ServiceStats(tiers=(TierStats(name="s3", faults={"slow": 1}),)),
    ],
)
def test_a_message_comes_back_the_same(message):
    assert WIRE.decode(WIRE.encode(message)) == message


@pytest.mark.parametrize("ids", [range(3), array("I", [0, 1, 2]), (0, 1, 2)])
def test_any_sequence_of_ids_travels(ids):
    assert WIRE.decode(WIRE.encode(Request(id="a", prompt=ids))).prompt == [0, 1, 2]


@pytest.mark.parametrize(
    "error",
    [
        RequestError("bad", "prompt"),
        ContextOverflowError(9, 8),
        UnsupportedError("images", "images"),
        OverloadedError("full", 7),
        EngineError("broken"),
    ],
)
def test_an_error_keeps_its_kind_words_and_details(error):
    arrived = WIRE.decode(WIRE.encode(Fault.of(error))).error()
    assert (type(arrived), str(arrived)) == (type(error), str(error))
    assert vars(error).items() <= vars(arrived).items()


@pytest.mark.parametrize(
    "data",
    [
        b"",
        pickle.dumps(REQUEST),
        WIRE.encode(REQUEST)[:-3],
        WIRE.encode(Sampling()),
        WIRE.encode(Token("seven")),
        WIRE.encode(REQUEST).replace(b"\xa5top_k\x00", b"\xa5top_k\xff"),
        b"\x92\xa5Token" + b"\x91" * 100_000,
    ],
    ids=["empty", "pickle", "cut", "unknown", "mistyped", "out of range", "deep"],
)
def test_other_bytes_are_refused(data):
    with pytest.raises(MalformedError):
        WIRE.decode(data)
