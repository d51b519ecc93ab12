"""A gateway and its workers relax a schema alike."""

import json

import pytest

from rorqual.core.events import Accepted
from rorqual.core.request import Sampling
from rorqual.core.service import ServiceInfo
from rorqual.engine import Engine
from rorqual.engine.grammar import GrammarVocabulary
from rorqual.frontend.conversation import JsonSchema
from rorqual.frontend.grammars.replies import text_grammar
from rorqual.store.store import Store
from tests.distributed.fleets import Fleet, Reply
from tests.driving import open_backend, random_tokens, request_for

pytestmark = pytest.mark.slow

END = 2


async def test_a_fleet_names_what_it_does_not_enforce_and_gives_the_same_reply(tiny_dense):
    vocabulary = GrammarVocabulary((tiny_dense / "tokenizer.json").read_text, END)
    info = ServiceInfo(numerics_id="tiny", vocab_size=320, max_context=256, summary="")

    def engine():
        return Engine(open_backend(tiny_dense).thing, Store(), info, 8, vocabulary)

    schema = {"type": "string", "pattern": "^(?!a)[a-f]{30}$"}
    grammar = text_grammar(JsonSchema(schema, "schema", strict=False))
    fields = {"grammar": grammar, "stop_tokens": frozenset([END]), "sampling": Sampling(seed=1)}
    request = request_for(random_tokens(100, 1), 60, **fields)
    async with Fleet("prefill", "decode", engine=engine, vocabulary=vocabulary) as fleet:
        routed = await fleet.ask(request)
        alone = await Reply(fleet.of("decode")[0].engine, request)
    assert routed.events[0] == alone.events[0] == Accepted(("schema.pattern",))
    assert routed.ids == alone.ids
    pieces = json.loads(vocabulary.read())["model"]["vocab"]
    text = "".join({id_: piece for piece, id_ in pieces.items()}[id_] for id_ in routed.ids[:-1])
    assert len(json.loads(text)) == 30
