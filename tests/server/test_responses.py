import itertools
from dataclasses import replace

import openai
import pytest

from rorqual.core.metadata import MemoryMetadata
from rorqual.core.request import Scope
from rorqual.server.auth.checks import KeyAuth
from rorqual.server.auth.keyring import Keyring
from rorqual.server.responses import store as response_store
from tests.scripted import ScriptedService, serving
from tests.server.dsml import calls, thought
from tests.server.sdks import Responses, events_of, result, tool, user

READ = tool("read", path={"type": "string"})
CALLING = [thought("Let me see."), "On it.", calls(("read", {"path": "a"}))]


@pytest.fixture
def service(make_processor):
    return ScriptedService(thought("Hm."), "ok", processor=make_processor("dsml"))


def after(answer):
    return {"previous_response_id": answer.raw.id}


@pytest.mark.parametrize("streamed", [True])
def test_the_order_of_events(responses, http, service):
    service.script = CALLING
    events = events_of(
        http.post(responses.path, json=responses.json(user("hi"), tools=[READ])).text
    )
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = [event["type"].removeprefix("response.") for event in events]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def prose(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    assert [kind for kind, _ in itertools.groupby(kinds)] == [
        *("created", "in_progress", *prose("reasoning_text"), *prose("output_text")),
        *(*item("function_call_arguments.delta", "function_call_arguments.done"), "completed"),
    ]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert events[-1]["response"]["usage"]["output_tokens_details"]["reasoning_tokens"] > 0


def test_a_chain_of_responses_gives_the_tokens_of_the_whole_history(responses, service):
    service.script = CALLING
    first = responses.ask(user("hi"), tools=[READ], extra={"instructions": "Be rude."})
    service.script = [thought("Hm."), "ok"]
    answered = result(first.calls[0].id, "text")
    second = responses.ask(answered, tools=[READ], extra=after(first))
    kindly = {"instructions": "Be kind."}
    third = responses.ask(user("more"), tools=[READ], extra=after(second) | kindly)
    responses.ask(user("hi"), first, answered, second, user("more"), tools=[READ], extra=kindly)
    assert service.requests[2].prompt == service.requests[3].prompt
    assert third.raw.previous_response_id == second.raw.id
    assert "Be rude." not in service.prompt_text()

    body = responses.body(user("more"), tools=[READ], extra=after(second) | kindly)
    assert responses.resource.input_tokens.count(**body).input_tokens == third.prompt_tokens


def test_stored_items_can_be_named_by_their_ids(responses, service):
    first = responses.ask(user("hi"), tools=[READ])
    responses.ask(user("hi"), first, user("more"), tools=[READ])
    first.replay = [{"type": "item_reference", "id": item["id"]} for item in first.replay]
    responses.ask(user("hi"), first, user("more"), tools=[READ])
    assert service.requests[1].prompt == service.requests[2].prompt
    first.replay[1]["id"] += "0"
    with pytest.raises(openai.BadRequestError, match=r"input\[2\]\.id: not found"):
        responses.ask(user("hi"), first)


def test_a_history_that_is_sent_whole_every_time_is_stored_once(service):
    pipeline = replace(service.pipeline(), metadata=MemoryMetadata(size=500_000))
    service.pipeline = lambda: pipeline
    history, answers = [], []
    with serving(service) as server, Responses(server.url) as api:
        for number in range(30):  # These inputs come to 1.4 MB, of which 90 KB are distinct.
            history += [user(f"{number} {n}") | {"id": "x" * 1000} for n in range(3)]
            answers += [api.send({"model": "any", "input": history})]
        for turn in (29, 6):
            api.ask(user("more"), extra=after(answers[turn]))
            chained = service.requests[-1].prompt
            api.ask(*history[: 3 * turn + 3], answers[turn], user("more"))
            assert service.requests[-1].prompt == chained


def test_a_request_cannot_name_stored_items_without_bound(responses, monkeypatch):
    monkeypatch.setattr(response_store, "MAX_READ_BYTES", 2**14)
    reference = {"id": responses.ask(user("hi")).raw.output[1].id}
    with pytest.raises(openai.BadRequestError, match="come to over 16K"):
        responses.send({"model": "any", "input": [reference] * 100})


def test_a_call_that_was_cut_off_is_not_stored(responses, service):
    service.script = [thought("Hm."), "On it.", calls(("read", {"path": "deep/" * 99}))]
    cut = responses.ask(user("hi"), tools=[READ], max_tokens=100)
    responses.ask(user("more"), tools=[READ], extra=after(cut))
    assert ("On it." in service.prompt_text(), "deep/" in service.prompt_text()) == (True, False)


def test_a_response_is_found_only_by_its_tenant_and_only_if_stored(service, streamed):
    with (
        serving(service, KeyAuth(Keyring(["ada", "bo"]))) as server,
        Responses(server.url, streamed, "ada") as ada,
        Responses(server.url, streamed, "bo") as bo,
    ):
        kept, unkept = ada.ask(user("hi")), ada.ask(user("hi"), extra={"store": False})
        assert ada.ask(user("more"), extra=after(kept)).text == "ok"
        for api, id_ in [(bo, kept.raw.id), (ada, unkept.raw.id), (ada, "../" * 999)]:
            with pytest.raises(openai.BadRequestError) as refusal:
                api.ask(user("more"), extra={"previous_response_id": id_})
            assert refusal.value.code == "previous_response_not_found"


def test_a_response_is_found_only_under_its_salt(responses):
    salted = {"cache_salt": "ada"}
    kept = responses.ask(user("hi"), extra=salted)
    assert responses.ask(user("more"), extra=after(kept) | salted).text == "ok"
    for other in ({}, {"cache_salt": "bo"}):
        with pytest.raises(openai.BadRequestError, match="previous_response_id: not found"):
            responses.ask(user("more"), extra=after(kept) | other)
        with pytest.raises(openai.BadRequestError, match=r"input\[0\]\.id: not found"):
            responses.send(
                {"model": "any", "input": [{"id": kept.raw.output[1].id}], "extra_body": other}
            )


def test_the_first_layout_of_a_stored_response_is_still_read(service):
    pipeline = service.pipeline()
    note = b'{"previous":null,"runs":[],"input":[{"role":"user","content":"Whale?"}],"output":[]}'
    pipeline.metadata.put(Scope(), b"response/1:abc", note, 60)
    service.pipeline = lambda: pipeline
    with serving(service) as server, Responses(server.url) as api:
        api.ask(user("more"), extra={"previous_response_id": "resp_abc"})
    assert "Whale?" in service.prompt_text()


def test_plain_text_with_instructions_and_settings(client, service):
    options = {"temperature": 0.5, "metadata": {"a": "b"}, "prompt_cache_retention": "24h"}
    answer = client.responses.create(model="any", input="hi", instructions="Be brief.", **options)
    assert (answer.output_text, answer.metadata, answer.temperature) == ("ok", {"a": "b"}, 0.5)
    [request] = service.requests
    assert (request.sampling.temperature, request.retention) == (0.5, 24 * 3600)
    assert service.prompt_text().index("Be brief.") < service.prompt_text().index("hi")


def test_prewarming(responses, service):
    answer = responses.ask(user("hi"), extra={"prompt_cache_options": {"prewarm": True}})
    assert (answer.raw.status, answer.raw.output, service.requests[0].max_tokens) == (
        "completed",
        [],
        0,
    )


@pytest.mark.slow
def test_an_incomplete_last_message_is_continued(responses, service):
    service.script = ["It is a", " whale."]
    cut = responses.ask(user("hi"), thinking=False, max_tokens=3)
    responses.ask(user("hi"), cut, thinking=False)
    assert service.prompt_text().endswith("It is a")


@pytest.mark.parametrize("status", [None, "incomplete"])
def test_a_continued_message_stays_in_one_piece(responses, service, status):
    service.script = ["ale."]
    begun = {"role": "assistant", "content": "It is a wh", "status": status}
    extra = {"continue_final_message": True, "thinking": {"type": "disabled"}}
    ended = responses.send({"model": "any", "input": [user("hi"), begun], "extra_body": extra})
    responses.ask(user("more"), thinking=False, extra=after(ended))
    assert "It is a whale." in service.prompt_text()
    computed, prompt = (request.prompt for request in service.requests)
    assert prompt[: len(computed)] == computed


def test_the_traces_of_hosted_tools_are_passed_over(responses, service):
    traces = [
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {}},
        {"type": "computer_call_output", "call_id": "c", "output": {"type": "screenshot"}},
        {"type": "reasoning", "summary": [], "encrypted_content": "opaque"},
    ]
    for items in (traces, []):
        responses.send({"model": "any", "input": [user("hi"), *items]})
    assert service.requests[0].prompt == service.requests[1].prompt


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"input": []}, "input"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "namespace", "name": "n", "tools": [{}]}]}, "tools[0].tools[0].name"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"max_output_tokens": -2}, "max_output_tokens"),
    ],
)
def test_a_bad_field_is_named(client, fields, path):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(model="any", input="hi", extra_body=fields)
    assert refusal.value.param == path
