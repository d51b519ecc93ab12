"""From messages with images to tokens, with SmolVLM's tokenizer and template."""

import asyncio
import subprocess
import sys
from dataclasses import replace
from datetime import datetime

import pytest

from rorqual.core.errors import ContextOverflowError, RequestError
from rorqual.core.options import PREFIX_RULES
from rorqual.core.request import Scope
from rorqual.frontend import images as image_loader
from rorqual.frontend.conversation import IMAGE, Message
from rorqual.frontend.images import MAX_IMAGES
from rorqual.frontend.miss_analysis.audit import Audit, estimating_format
from rorqual.frontend.prefix_rules.digests import Digests
from rorqual.frontend.settings import Settings
from rorqual.server.chat_completions.request import ChatHistory
from rorqual.server.parsing import convert
from tests.checkpoints import CHAT_TEMPLATE
from tests.frontend.talk import ask_soon, shared
from tests.pictures import drawn, image_part, parts, real_processor, saved, vision_processor
from tests.scripted import ScriptedService
from tests.server.sdks import assistant, result, system, user

pytestmark = pytest.mark.slow

ONE, OTHER = drawn(), drawn(seed=1)
IMAGE_ID = 49190
ONLY_PARTS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def conversation(*messages):
    return convert({"messages": messages}, ChatHistory).conversation()


def pipeline_for(template=None):
    return ScriptedService(
        "A whale.", processor=vision_processor(template), max_context=8192
    ).pipeline()


def request(pipeline, *messages, **settings):
    return (
        pipeline.prepare("id", [conversation(*messages)], Settings.of(**settings))
        .replies[0]
        .request
    )


def ask(pipeline, *messages):
    generation = pipeline.prepare("id", [conversation(*messages)], Settings())
    said = asyncio.run(ask_soon(pipeline, conversation(*messages)))
    return replace(said, miss=generation.miss())  # As it is known before the cache is asked.


@pytest.fixture
def decoded(monkeypatch):
    """The files that the front end decodes."""
    files, decode = [], image_loader.decode
    monkeypatch.setattr(image_loader, "decode", lambda file: files.append(file) or decode(file))
    return files


@pytest.mark.parametrize(
    "turns",
    [
        [[drawn(900, 100), "What is it?"]],
        [["Look:\n", drawn(60, 400), drawn(500, 90), "\nCompare them."]],
        [[drawn(9, 70)], ["A line."], ["And this?", drawn(70, 9)]],
    ],
)
def test_tokens_are_those_of_transformers(turns):
    processor, roles = real_processor(), ("user", "assistant", "user")
    ours = [
        {"role": role, "content": parts(*turn)} for role, turn in zip(roles, turns, strict=False)
    ]
    theirs = [
        m | {"content": [p if "text" in p else {"type": "image"} for p in m["content"]]}
        for m in ours
    ]
    images = [piece for turn in turns for piece in turn if not isinstance(piece, str)]
    text = processor.apply_chat_template(theirs, add_generation_prompt=True)
    [expected] = processor(text=text, images=[images])["input_ids"]

    made = request(pipeline_for(), *ours)
    assert made.prompt == expected
    assert [image.file for image in made.images] == list(map(saved, images))
    positions = [at for image in made.images for at in image.positions]
    assert positions == [at for at, id_ in enumerate(expected) if id_ == IMAGE_ID]


def test_text_that_spells_an_image_stays_text():
    pipeline, spelled = pipeline_for(), "<image><fake_token_around_image><row_1_col_1>\ufffc"
    plain, tricky = (request(pipeline, user(parts(t, ONE, t))) for t in ("a", spelled))
    special = pipeline.processor.tokenizer.special_ids
    assert [t for t in tricky.prompt if t in special] == [t for t in plain.prompt if t in special]
    assert pipeline.processor.tokenizer.decode(tricky.prompt).count(spelled) == 2
    assert IMAGE_ID not in request(pipeline, user(spelled)).prompt


def test_a_template_may_take_only_text_or_only_parts():
    small = image_part(ONE, detail="low")
    messages = system("Be brief."), user(parts("See", small, "this.")), assistant("Ok."), user("?")
    of_text, of_parts = (request(pipeline_for(t), *messages) for t in (CHAT_TEMPLATE, ONLY_PARTS))
    assert of_text.prompt == of_parts.prompt
    text = vision_processor().tokenizer.decode(of_text.prompt)
    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nSee<fake")
    assert of_text.prompt.count(IMAGE_ID) == 64
    with pytest.raises(RequestError, match="template shows 0 of these 1 images"):
        request(pipeline_for("{{ messages[-1].content }}"), *messages)


@pytest.mark.parametrize("rules", [PREFIX_RULES, ()])
def test_images_follow_their_messages_when_those_are_moved(rules):
    third = drawn(seed=2)
    made = request(
        replace(pipeline_for(), rules=rules),
        user("Fetch both."),
        assistant("", ("a", "fetch", "{}"), ("b", "fetch", "{}")),
        result("b", parts(OTHER)),
        result("a", parts(ONE)),
        system(parts(third)),
    )
    expected = [ONE, OTHER, third] if rules else [third, ONE, OTHER]
    assert [image.file for image in made.images] == list(map(saved, expected))


def test_a_scope_decodes_an_image_once(decoded):
    pipeline = pipeline_for()
    first = request(pipeline, user(parts(ONE, ONE)))
    restarted = replace(pipeline_for(), metadata=pipeline.metadata)
    assert request(pipeline, user(parts(ONE, ONE))).images == first.images
    assert request(restarted, user(parts(ONE, ONE))).images == first.images
    assert len(decoded) == 1
    request(pipeline.for_tenant("another"), user(parts(ONE)))
    request(pipeline, user(parts(ONE)), cache_salt="pepper")
    assert len(decoded) == 3


def test_too_many_images_are_refused_before_most_are_decoded(decoded):
    pipeline, many = pipeline_for(), [drawn(8, 8, seed) for seed in range(100)]
    with pytest.raises(ContextOverflowError) as caught:
        request(pipeline, user(parts(*many)))
    assert (caught.value.tokens, len(decoded)) == (100 * 17 * 64, 16)
    with pytest.raises(RequestError, match=rf"content\[{MAX_IMAGES}\]: a request may hold"):
        request(pipeline, user([image_part(ONE)] * (MAX_IMAGES + 1)))


def test_a_reply_is_replayed_only_after_its_own_image():
    pipeline = pipeline_for()
    pipeline.service.script = [" A wh", "ale."]  # Not as the tokenizer would split it.
    said = ask(pipeline, user(parts(ONE, "What is it?")))
    for image, replayed in ((ONE, True), (OTHER, False)):
        later = request(
            pipeline, user(parts(image, "What is it?")), assistant("A whale."), user("?")
        )
        assert (shared(later.prompt, said.computed) == len(said.computed)) == replayed


def test_a_message_with_an_image_has_the_same_name_in_another_process():
    code = (
        "from rorqual.frontend.conversation import IMAGE, Message;"
        "from rorqual.frontend.prefix_rules.digests import Digests;"
        "print(Digests.begin(b'').then(0, [Message('user', IMAGE + '00')]).links[-1].hex())"
    )
    theirs = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert theirs == Digests.begin(b"").then(0, [Message("user", IMAGE + "00")]).links[-1].hex()


def test_a_long_conversation_gets_the_same_request_turn_by_turn_as_at_once():
    pipeline, messages = pipeline_for(), []
    for turn in range(7):
        messages += [user(parts(image_part(drawn(seed=turn), detail="low"), f"Turn {turn}."))]
        stepwise = request(pipeline, *messages)
        messages += [assistant("Fine.")]
    messages[8] = user(parts(drawn(300, 40)))
    edited = request(pipeline, *messages[:-1])
    fresh = request(pipeline_for(), *messages[:-1])
    assert (edited.prompt, edited.images) == (fresh.prompt, fresh.images)
    assert edited.images[:4] == stepwise.images[:4]
    assert edited.images[5].positions != stepwise.images[5].positions


def test_a_changed_image_explains_a_miss_and_a_new_one_does_not():
    pipeline, rest = pipeline_for(), (assistant("A whale."), user("At 12:30:45?"))
    first = ask(pipeline, user(parts(ONE, "What is it?")), *rest)
    assert ask(pipeline, user(parts(ONE, "Another question."))).miss is None
    assert ask(pipeline, user(parts(drawn(seed=2), "Another question."))).miss is None

    changed = ask(pipeline, user(parts(OTHER, "What is it?")), *rest)
    assert changed.prompt == first.prompt
    miss = changed.miss
    assert (miss.cause, miss.where) == ("edited_history", "messages[0].content")
    assert miss.token == first.prompt.index(IMAGE_ID)


def test_a_log_with_images_is_explained_without_a_model():
    audit, rest = Audit(estimating_format(), PREFIX_RULES, 3600), (assistant("Ok."), user("Why?"))
    *_, finding = (
        audit.add(conversation(user(parts(image)), *rest), Scope(), datetime(2026, 1, 1))
        for image in (ONE, OTHER)
    )
    assert (finding.miss.cause, finding.miss.where) == ("edited_history", "messages[0].content")
