"""DeepSeek-V4.1's format, against the publisher's own way from a request to token ids."""

import json
import sys
from types import SimpleNamespace

import deepseek_recipe as recipe
import pytest
import tokenizers

from benchmarks.airline import CORPUS, derive_tools, interleave, read_conversations
from rorqual.core.errors import RequestError, StartupError
from rorqual.frontend.conversation import IMAGE, Conversation, Tool
from rorqual.frontend.text_processor import TextProcessor
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.server.formats import read_conversation
from tests.checkpoints import CHAT_TEMPLATE, SMOLLM2_135M
from tests.frontend.talk import READ, Talk, results, shared, user

pytestmark = pytest.mark.slow

KINDS = recipe.SpecialToken
SPECIAL = [
    k.default_str() for k in (KINDS.Bos, KINDS.Eos, KINDS.System, KINDS.User, KINDS.Assistant)
]
ADDED = [k.default_str() for k in (KINDS.ThinkingStart, KINDS.ThinkingEnd, KINDS.Dsml)]


@pytest.fixture(scope="module")
def tokenizer():
    folder = Checkpoint.open(SMOLLM2_135M).folder
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([tokenizers.AddedToken(each, normalized=False) for each in ADDED])
    return Tokenizer(backend, {})


@pytest.fixture(scope="module")
def processor(tokenizer):
    return TextProcessor.build(
        tokenizer, None, {"eos_token_id": tokenizer.backend.token_to_id(SPECIAL[1])}, {}
    )


@pytest.fixture(scope="module")
def both_ways(processor):
    theirs = recipe.Tokenizer.from_str(processor.tokenizer.backend.to_str())
    encoding = recipe.DeepseekV41Encoding().with_tokenizer(theirs)

    def encode(body):
        raw = json.dumps(body | {"model": "DeepSeek-V4.1-Flash"})
        converted = recipe.ChatCompletionRequest(raw).convert(recipe.ConversionOptions())
        ours = processor.encode_chat(read_conversation(raw.encode()), 1 << 20)
        return ours, encoding.encode(converted.conversation)

    return encode


@pytest.mark.skipif(not CORPUS.exists(), reason=f"{CORPUS} is absent")
def test_every_conversation_of_the_corpus_has_the_publishers_ids(both_ways):
    conversations = read_conversations()
    steps = list(interleave(conversations, derive_tools(conversations), careless=False))
    last = {step.conversation: step for step in steps}
    assert len(last) == 100
    for step in [*last.values(), *steps[::40]]:
        ours, theirs = both_ways(step.body)
        assert ours == theirs, step.conversation


CHAT = [
    {"role": "user", "content": f"What does {SPECIAL[3]} or </think> mean?"},
    {"role": "assistant", "content": "A marker.", "reasoning_content": "They look like markers."},
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "And here?"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tools": TOOLS},
        {"thinking": {"type": "disabled"}},
        *({"reasoning_effort": effort} for effort in ("low", "medium", "high", "max")),
    ],
    ids=str,
)
def test_settings_and_text_that_spells_control_tokens(both_ways, processor, fields):
    ours, theirs = both_ways({"messages": CHAT} | fields)
    assert processor.tokenizer.decode(ours) == processor.tokenizer.decode(theirs)
    assert ours == theirs
    assert ours.count(processor.tokenizer.backend.token_to_id(SPECIAL[3])) == 2


def test_a_call_is_read_and_its_turn_is_a_hit(processor):
    talk, question = Talk(processor=processor), user("Read a.txt")
    call = processor.chat.traits.tool_parser.write([("read", {"path": "a.txt"})])
    first = talk.ask([question], f"I should read it.</think>\n\n{call}", tools=[READ])
    assert first.whole.reasoning == "I should read it."
    assert [(each.name, json.loads(each.arguments)) for each in first.whole.calls] == [
        ("read", {"path": "a.txt"})
    ]
    second = talk.ask([question, first.message, *results(first)], tools=[READ])
    assert shared(second.prompt, first.computed) == len(first.computed)


def test_an_image_stands_where_the_publisher_puts_its_token(tokenizer):
    token = "<\uff5cdeepseek_image\uff5c>"
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.add_special_tokens([token])
    layout = SimpleNamespace(token=token, spell=lambda image: token * 3)
    chat = TextProcessor.build(Tokenizer(backend, {}), None, {}, {}, layout).chat
    conversation = Conversation([user(f"a{IMAGE}{'0' * 64}b")], images={"0" * 64: None})
    theirs = recipe.Conversation([recipe.UserMessage(f"a{token}b", [recipe.BytesImageSource(b"")])])
    expected = recipe.DeepseekV41Encoding().render_conversation(theirs).prompt
    ours = backend.decode(chat.encode(conversation, 999).ids.tolist(), skip_special_tokens=False)
    assert ours == expected.replace(token, token * 3)


def test_what_the_package_cannot_take_is_the_requests_error(processor):
    with pytest.raises(RequestError, match="cannot render"):
        Talk(processor=processor).ids(
            [user("Hi")], tools=[Tool("f", parameters={"maximum": 10**40})]
        )


def test_a_template_wins_and_needs_no_package(tokenizer, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepseek_recipe", None)
    assert (
        Talk(processor=TextProcessor.build(tokenizer, CHAT_TEMPLATE, {}, {}))
        .text([user("Hi")])
        .startswith("<|im_start|>")
    )
    with pytest.raises(StartupError, match="needs the deepseek extra"):
        TextProcessor.build(tokenizer, None, {}, {})
