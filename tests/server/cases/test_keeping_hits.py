import json
from dataclasses import replace

import pytest

from rorqual.core.options import PREFIX_RULES
from tests.scripted import serving
from tests.server.dsml import calls, thought
from tests.server.sdks import APIS, Chat, assistant, result, system, tool, user

pytestmark = pytest.mark.slow

STRING = {"type": "string"}
READ, WRITE = tool("read", path=STRING), tool("write", path=STRING, text=STRING)
BILLING = "x-anthropic-billing-header: cc_version=2.1.1.aaa; cch={};"
EVERY_KIND_OF_TEMPLATE = pytest.mark.parametrize("family", ["dsml", "granite", "smollm2"])


def through(answer):
    """Its prompt and reply, less the end token, which was drawn but need not be computed."""
    return answer.prompt_tokens + answer.output_tokens - 1


def test_a_billing_line_is_dropped_from_the_system_text_only(api, service):
    for number in (11111, 22222):
        api.ask(system(f"{BILLING.format(number)}\nBe brief."), user("hi"))
    api.ask(system("Be brief."), user("hi"))
    assert len({tuple(request.prompt) for request in service.requests}) == 1
    assert "Be brief." in service.prompt_text()
    api.ask(user(BILLING.format(11111)))
    assert BILLING.format(11111) in service.prompt_text()


def test_a_billing_block_is_dropped(messages, service):
    for number in (11111, 22222):
        texts = (BILLING.format(number), "Be brief.")
        messages.ask(user("hi"), extra={"system": [{"type": "text", "text": t} for t in texts]})
    messages.ask(system("Be brief."), user("hi"))
    assert len({tuple(request.prompt) for request in service.requests}) == 1


@pytest.mark.parametrize("family", ["dsml", "granite", "mistral"])  # The last has no such role.
def test_later_system_messages_stay_in_place(api, service):
    history = [user("hello"), system("900 tokens left")]
    first = api.ask(*history, thinking=False)
    second = api.ask(*history, first, user("more"), system("800 tokens left"), thinking=False)
    before, after = (request.prompt for request in service.requests)
    assert after[: len(before)] == before
    assert (first.text, second.text) == ("ok", "ok")
    text = service.prompt_text()
    places = [text.rindex(each) for each in ("hello", "900 tokens", "more", "800 tokens")]
    assert places == sorted(places)
    assert second.cached_tokens >= through(first)


@EVERY_KIND_OF_TEMPLATE
def test_a_reply_keeps_the_tokens_that_were_generated(api, service):
    encode = service.processor.tokenizer.encode
    service.script = ["a", "\n", "\n", "b", "e", "e"]
    generated = [token for piece in service.script for token in encode(piece)]
    assert generated != encode("a\n\nbee")
    first = api.ask(user("hi"), thinking=False)
    second = api.ask(user("hi"), first, user("more"), thinking=False)
    assert service.requests[1].prompt[first.prompt_tokens :][: len(generated)] == generated
    assert second.cached_tokens >= through(first)

    api.ask(user("hi"), assistant("a\n\nbees"), user("more"), thinking=False)
    afresh = encode("a\n\nbees")
    assert service.requests[2].prompt[first.prompt_tokens :][: len(afresh)] == afresh


def test_reasoning_gives_the_same_tokens_however_it_is_spelled(server, service, streamed):
    turn = assistant("", ("c1", "read", '{"path": "a.py"}'), reasoning="check a.py")
    renamed = {("reasoning" if k == "reasoning_content" else k): v for k, v in turn.items()}
    for kind, spelled in [*((kind, turn) for kind in APIS), (Chat, renamed)]:
        with kind(server.url, streamed) as api:
            api.ask(user("fix it"), spelled, result("c1", "pass"), tools=[READ], thinking=True)
    assert len({tuple(request.prompt) for request in service.requests}) == 1
    assert "<think>check a.py</think>" in service.prompt_text()


def test_reasoning_that_a_client_drops_is_restored(api, service):
    service.script = [thought("check a.py"), calls(("read", {"path": "a.py"}))]
    options = {"tools": [READ], "thinking": True}
    first = api.ask(user("fix it"), **options)
    [call] = first.calls
    assert first.reasoning == "check a.py"
    for turn in (assistant("", call), first):
        assert api.ask(user("fix it"), turn, result(call.id, "pass"), **options).cached_tokens >= (
            through(first)
        )
    assert service.requests[1].prompt == service.requests[2].prompt

    unknown = assistant("", ("c9", "read", '{"path": "b.py"}'))
    api.ask(user("fix b"), unknown, result("c9", "pass"), **options)
    assert "check a.py" not in service.prompt_text()


@EVERY_KIND_OF_TEMPLATE
def test_tools_in_another_order_hit_and_a_changed_one_does_not(api, service):
    first = api.ask(user("hi"), tools=[READ, WRITE])
    assert api.ask(user("hi"), tools=[WRITE, READ]).cached_tokens == first.prompt_tokens - 1
    api.ask(user("hi"), tools=[READ, WRITE | {"description": "Overwrites."}])
    assert "Overwrites." in service.prompt_text()


@pytest.mark.parametrize("kind", APIS)
def test_an_operator_can_keep_the_clients_order(service, kind, streamed):
    pipeline = replace(service.pipeline(), rules=set(PREFIX_RULES) - {"tool-order"})
    service.pipeline = lambda: pipeline
    with serving(service) as server, kind(server.url, streamed) as api:
        api.ask(user("hi"), tools=[WRITE, READ])
    assert service.prompt_text().index("Does write") < service.prompt_text().index("Does read")


@pytest.mark.parametrize("family", ["granite"])
def test_arguments_keep_their_order_and_any_equal_spelling_hits(api, service):
    written = '{"path":"a","old":"x","new":"y"}'
    edit = tool("edit", new=STRING, old=STRING, path=STRING)
    service.script = ['<|tool_call|>[{"name":"edit","arguments":', written, "}]"]
    first = api.ask(user("hi"), tools=[edit])
    [call] = first.calls
    assert list(json.loads(call.arguments)) == ["path", "old", "new"]
    respelled = json.dumps(json.loads(written), sort_keys=True, indent=1)
    for turn in (first, assistant("", call._replace(arguments=respelled))):
        second = api.ask(user("hi"), turn, result(call.id, "done"), tools=[edit])
        assert second.cached_tokens >= through(first)
        assert written in service.prompt_text()

    unseen = assistant("", ("c1", "edit", '{"path": "b", "old": "xx", "new": "yy"}'))
    api.ask(user("hi"), unseen, result("c1", "done"), tools=[edit])
    assert service.prompt_text().index('"xx"') < service.prompt_text().index('"yy"')


def test_other_requests_in_between_cost_a_conversation_nothing(api, service):
    history = [system("You are an agent. " * 300), user("Begin. " * 500)]
    first = api.ask(*history, thinking=False)
    for number in range(4):
        api.ask(system(f"You write title {number}."), user("Begin. " * 500), thinking=False)
    second = api.ask(*history, first, user("Go on."), thinking=False)
    assert second.cached_tokens >= through(first)
