"""Chatting through a pipeline, with no server in between."""

import asyncio
from dataclasses import dataclass, replace

from rorqual.frontend.conversation import Conversation, Message, Tool
from rorqual.frontend.miss_analysis.miss import Miss
from rorqual.frontend.reply import Delta
from rorqual.frontend.settings import Settings
from tests.frontend.families import family_processor
from tests.scripted import ScriptedService

TEXT = {"type": "string"}
READ = Tool("read", "Read a file.", {"type": "object", "properties": {"path": TEXT}})
EDIT = Tool("edit", "Edit a file.", {"type": "object", "properties": {"path": TEXT, "new": TEXT}})


@dataclass
class Said:
    prompt: list[int]
    whole: Delta
    miss: Miss | None
    cached: int
    grammar: str | None
    reasoning_tokens: int

    @property
    def message(self):
        whole = self.whole
        return Message("assistant", whole.text, None, whole.reasoning or None, whole.calls)

    @property
    def computed(self):
        """The prompt, and the reply without its end token."""
        return [*self.prompt, *(token.id for token in self.whole.tokens[:-1])]


async def ask_soon(pipeline, conversation, **settings):
    async with pipeline.prepare("id", [conversation], Settings.of(**settings)) as generation:
        [whole] = await generation.whole()
    [reply] = generation.replies
    request, cached = reply.request, reply.cached_tokens
    miss = generation.miss()
    return Said(list(request.prompt), whole, miss, cached, request.grammar, reply.reasoning_tokens)


class Talk:
    """A scripted model of one family. The keywords are the pipeline's."""

    def __init__(self, family="smollm2", processor=None, **fields):
        self.processor = processor or family_processor(family)
        self.service = ScriptedService(processor=self.processor, max_context=32768)
        self.service.cached = self._longest_prefix
        self.pipeline = replace(self.service.pipeline(), **fields)
        self.cache = []

    def ask(self, messages, *script, settings=None, **fields):
        self.service.script = script or ["Fine."]
        conversation = Conversation(messages, **fields)
        said = asyncio.run(ask_soon(self.pipeline, conversation, **settings or {}))
        self.cache.append(said.computed)
        return said

    def ids(self, messages, **fields):
        return self.pipeline.tokenize(Conversation(messages, **fields))

    def text(self, messages, **fields):
        return self.processor.tokenizer.decode(self.ids(messages, **fields))

    def _longest_prefix(self, request):
        return max((shared(request.prompt[:-1], each) for each in self.cache), default=0)


def shared(one, other):
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(one), len(other)))


def user(text):
    return Message("user", text)


def system(text):
    return Message("system", text)


def assistant(text):
    return Message("assistant", text)


def results(said):
    return [Message("tool", "done", tool_call_id=call.id) for call in said.whole.calls]
