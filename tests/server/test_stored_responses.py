"""Fetching a stored response, listing its input, and deleting it."""

import json
from contextlib import closing, contextmanager
from dataclasses import replace

import openai
import pytest
from openai.types.responses import Response, ResponseItemList

from rorqual.core.metadata import MemoryMetadata
from rorqual.core.options import StoreOptions
from rorqual.core.request import Scope
from rorqual.server.auth.checks import KeyAuth
from rorqual.server.auth.keyring import Keyring
from rorqual.store.store import Store
from rorqual.store.tier_io import TierIo
from tests.scripted import ScriptedService, serving
from tests.server.dsml import calls, thought
from tests.server.sdks import Responses, assistant, events_of, result, system, tool, user
from tests.store.test_metadata import collect_after

READ = tool("read", path={"type": "string"})


@pytest.fixture
def service(make_processor):
    return ScriptedService(thought("Hm."), "ok", processor=make_processor("dsml"))


@contextmanager
def keeping(service, metadata):
    """Serve with this as the store of responses."""
    pipeline = replace(ScriptedService.pipeline(service), metadata=metadata)
    service.pipeline = lambda: pipeline
    with serving(service) as server, Responses(server.url) as api:
        yield api


@contextmanager
def on_disk(service, folder):
    with (
        closing(Store.open(StoreOptions(locations=(str(folder),)))) as store,
        keeping(service, store.metadata) as api,
    ):
        yield api


def after(answer):
    return {"previous_response_id": answer.raw.id}


def texts(items):
    return [item.content[0].text for item in items]


def assert_gone(api, answer, **options):
    resource = api.resource
    for ask in (resource.retrieve, resource.input_items.list, resource.delete):
        with pytest.raises(openai.NotFoundError):
            ask(answer.raw.id, **options)
    for fields in (after(answer), {"input": [{"id": answer.raw.output[-1].id}]}):
        with pytest.raises(openai.BadRequestError, match="not found"):
            api.ask(user("more"), extra=fields)


@pytest.mark.parametrize("max_tokens", [80, 4096], ids=["cut off", "whole"])
def test_a_response_is_fetched_as_it_was_given(responses, http, service, max_tokens):
    service.script = [thought("Hm."), "On it.", calls(("read", {"path": "a" * 99}))]
    fields = {"instructions": "Be brief.", "top_logprobs": 1, "metadata": {"a": "b"}}
    body = responses.json(user("hi"), tools=[READ], max_tokens=max_tokens, extra=fields)
    answer = http.post(responses.path, json=body)
    given = events_of(answer.text)[-1]["response"] if responses.streamed else answer.json()
    assert [item["type"] for item in given["output"]] == ["reasoning", "message", "function_call"]
    assert http.get(f"{responses.path}/{given['id']}").json() == given
    assert responses.resource.retrieve(given["id"]).output_text == "On it."


def test_input_items_come_in_full_and_in_pages(responses, http):
    history = [system("Be brief."), *(user(f"{n}") | {"id": "same"} for n in range(24))]
    first = responses.send({"model": "any", "input": history})
    second = responses.ask(user("last"), extra=after(first))
    expected = ["Be brief.", *map(str, range(24)), "Hm.", "ok", "last"]
    listing = responses.resource.input_items.list
    page = listing(second.raw.id)
    assert (texts(page.data), page.has_more) == (expected[:-21:-1], True)
    assert texts(listing(second.raw.id, limit=5)) == expected[::-1]
    items = list(listing(second.raw.id, limit=7, order="asc"))
    assert texts(items) == expected
    before = {"before": items[5].id}
    assert listing(second.raw.id, limit=2, order="asc", extra_query=before).data == items[3:5]
    for bad in ({"limit": 0}, {"limit": 101}, {"order": "up"}, {"after": "absent"}):
        with pytest.raises(openai.BadRequestError) as refusal:
            listing(second.raw.id, **bad)
        assert refusal.value.param == next(iter(bad))


def test_every_kind_of_input_item_passes_the_sdks_strict_validation(responses, http):
    history = [
        user("hi"),
        assistant("On it.", ("c", "read", "{}"), reasoning="Hm."),
        result("c", "a"),
    ]
    body = responses.body(*history)
    body["input"] += [
        {"role": "assistant", "content": "Short."},
        {"type": "custom_tool_call", "call_id": "d", "name": "patch", "input": "+"},
        {"type": "custom_tool_call_output", "call_id": "d", "output": [{"text": "done"}]},
        {"type": "tool_search_call", "call_id": "e", "arguments": {"query": "a"}},
        {"type": "tool_search_output", "call_id": "e", "tools": [{"type": "function", **READ}]},
        {"type": "web_search_call", "id": "ws_1"},
    ]
    listed = http.get(f"{responses.path}/{responses.send(body).raw.id}/input_items").text
    assert len(ResponseItemList.model_validate_json(listed, strict=True).data) == 10


def test_a_delete_is_final_and_ends_the_responses_that_continue_it(service):
    with keeping(service, metadata := MemoryMetadata()) as api:
        first = api.ask(user("Whale?"))
        second = api.ask(user("more"), extra=after(first))
        api.resource.delete(first.raw.id)
        assert_gone(api, first)
        assert api.resource.retrieve(second.raw.id).output_text == "ok"
        with pytest.raises(openai.NotFoundError, match="continues"):
            api.resource.input_items.list(second.raw.id)
        with pytest.raises(openai.BadRequestError, match="previous_response_id: not found"):
            api.ask(user("again"), extra=after(second))
        # As if it had been evicted.
        metadata.forget(Scope(), first.raw.id.replace("resp_", "response-tombstone/1:").encode())
        assert_gone(api, first)


def test_a_follow_up_reads_only_the_last_response_until_the_others_are_due(service, monkeypatch):
    class Counting(MemoryMetadata):
        def get(self, scope, name, *rest, **options):
            reads.extend([name] * name.startswith(b"response/"))
            return super().get(scope, name, *rest, **options)

    def count_reads(answer):
        reads.clear()
        answers.append(api.ask(user("more"), extra=after(answer)))
        return len(reads)

    reads = []
    with keeping(service, Counting()) as api:
        answers = [api.ask(user("Whale?"))]
        assert [count_reads(answers[-1]) for _ in range(4)] == [1] * 4
        service.pipeline().erase(lambda _: True)
        assert count_reads(answers[3]) == 4
        assert service.requests[-1].prompt == service.requests[-2].prompt
        monkeypatch.setattr("rorqual.server.responses.store._RENEW_SECONDS", 0)
        assert count_reads(answers[4]) == 5
        monkeypatch.undo()
        api.resource.delete(answers[1].raw.id)
        with pytest.raises(openai.BadRequestError, match="previous_response_id: not found"):
            count_reads(answers[4])


def test_a_reference_in_a_long_input_is_looked_up_each_time(responses):
    first = responses.ask(user("Whale?"))
    body = {"model": "any", "input": [{"id": first.raw.output[-1].id}, *[user("more")] * 40]}
    responses.send(body)
    responses.resource.delete(first.raw.id)
    with pytest.raises(openai.BadRequestError, match="not found"):
        responses.send(body)


def test_a_delete_erases_the_text_and_no_server_writes_it_back(service, tmp_path, monkeypatch):
    monkeypatch.setattr("rorqual.store.metadata._RENEW_SECONDS", 0)

    def is_on_disk():
        return any(b"Migaloo" in path.read_bytes() for path in tmp_path.glob("records/*/*/*"))

    with on_disk(service, tmp_path) as one:
        service.script = ["Migaloo", "Migaloo"]
        fields = {"instructions": "Migaloo", "top_logprobs": 1}
        first = one.ask(*[user("Migaloo")] * 20, extra=fields)
        service.script = ["ok"]
        second = one.ask(user("more"), extra=after(first))
    assert is_on_disk()
    with on_disk(service, tmp_path) as one, on_disk(service, tmp_path) as other:
        other.ask(user("again"), extra=after(second))
        one.resource.delete(first.raw.id)
        other.ask(user("again"), extra=after(second))
    assert not is_on_disk()


def test_a_delete_spares_responses_that_were_sent_the_same_text(responses):
    history, fields = [user(f"{n}") for n in range(20)], {"instructions": "Be brief."}
    *deleted, kept = (responses.ask(*history, extra=fields) for _ in range(3))
    for answer in deleted:
        responses.resource.delete(answer.raw.id)
    assert responses.resource.retrieve(kept.raw.id).instructions == "Be brief."
    assert len(list(responses.resource.input_items.list(kept.raw.id))) == 20


def test_a_delete_reaches_other_servers_and_outlasts_the_response(service, tmp_path):
    with on_disk(service, tmp_path) as one:
        first = one.ask(user("hi"))
    with on_disk(service, tmp_path) as one, on_disk(service, tmp_path) as other:
        assert other.resource.retrieve(first.raw.id) == one.resource.retrieve(first.raw.id)
        one.resource.delete(first.raw.id)
        assert_gone(other, first)
    collect_after(tmp_path, 400 * 24 * 3600)
    assert len(list(tmp_path.glob("records/*/*/*"))) == 1


def test_a_delete_that_cannot_be_recorded_fails(service, tmp_path, monkeypatch):
    with on_disk(service, tmp_path) as api:
        first = api.ask(user("hi"))
        with monkeypatch.context() as patch:
            patch.setattr(TierIo, "save_note", lambda *_: False)
            with pytest.raises(openai.InternalServerError, match="503"):
                api.resource.delete(first.raw.id)
        api.resource.delete(first.raw.id)
        assert_gone(api, first)


def test_only_its_tenant_and_salt_reach_a_response(service):
    with (
        serving(service, KeyAuth(Keyring(["ada", "bo"]))) as server,
        Responses(server.url, key="ada") as ada,
        Responses(server.url, key="bo") as bo,
    ):
        salt = {"cache_salt": "s"}
        plain, salted = ada.ask(user("hi")), ada.ask(user("hi"), extra=salt)
        assert_gone(bo, plain)
        assert_gone(bo, salted, extra_query=salt)
        assert_gone(ada, salted)
        assert_gone(ada, ada.ask(user("hi"), extra={"store": False}))
        assert ada.resource.retrieve(plain.raw.id).output_text == "ok"
        assert ada.resource.retrieve(salted.raw.id, extra_query=salt).output_text == "ok"


def test_a_response_that_the_first_release_stored_opens_whole(service):
    text = {"type": "output_text", "text": "Yes.", "annotations": []}
    output = [{"id": "msg_abc_0", "status": "completed", "type": "message", "role": "assistant"}]
    output[0]["content"] = [text]
    note = {"previous": None, "runs": ["d1"], "input": [user("Whale?")], "output": output}
    metadata = MemoryMetadata()
    metadata.put(Scope(), b"response/1:abc", json.dumps(note).encode(), 60)
    metadata.put(Scope(), b"response-items/1:d1", json.dumps([user("hi")] * 16).encode(), 60)
    with keeping(service, metadata) as api:
        raw = api.resource.with_raw_response.retrieve("resp_abc").http_response
        response = Response.model_validate_json(raw.text, strict=True)
        assert (response.id, response.status, raw.json()["output"]) == (
            "resp_abc",
            "completed",
            output,
        )
        assert texts(api.resource.input_items.list("resp_abc")) == ["Whale?", *["hi"] * 16]
        api.resource.delete("resp_abc")
        with pytest.raises(openai.NotFoundError):
            api.resource.retrieve("resp_abc")
