import asyncio
import gc
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import MappingProxyType

import numpy as np
import pytest

import rorqual
from rorqual import LLM, ContextOverflowError, EngineError, RequestError, StartupError
from rorqual.core.request import Request
from rorqual.distributed.rpc.wire import Wire
from rorqual.prompt.parts import CallArguments, CallEnd, CallStart, Text
from tests.checkpoints import GRANITE_MOE, SMOLLM2_135M
from tests.scripted import END, ScriptedService, logprob_of, real_processor
from tests.waiting import eventually

HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture
def service(monkeypatch):
    service = ScriptedService("Hello there")
    monkeypatch.setattr("rorqual.llm.open_pipeline", lambda *_: nullcontext(service.pipeline()))
    return service


@pytest.fixture
def llm(service):
    with LLM("scripted") as scripted:
        yield scripted


def test_the_public_names():
    assert all(getattr(rorqual, name).__name__ == name for name in rorqual.__all__)
    assert not hasattr(rorqual, "Engine")
    assert {name for name in vars(LLM) if name[0] != "_"} == {
        "generate",
        "embed",
        "rerank",
        "chat",
        "stream",
        "stream_parts",
        "close",
    }


@pytest.mark.slow
def test_a_completion(llm, service):
    service.cached = lambda request: 1
    ids = [*real_processor().tokenizer.encode("Hello there"), END]
    completion = llm.generate([5, 6, 7], logprobs=1)
    assert completion == rorqual.Completion(
        text="Hello there",
        token_ids=ids,
        finish_reason="stop",
        prompt_tokens=3,
        cached_tokens=1,
        logprobs=[logprob_of(id_) for id_ in ids],
        top_logprobs=[{id_: logprob_of(id_)} for id_ in ids],
    )
    assert str(completion) == "Hello there"
    assert llm.generate("Hi", stop=" the").text == "Hello"
    assert llm.generate("Hi").logprobs is None


@pytest.mark.slow
def test_a_list_runs_together_and_keeps_its_order(llm, service):
    together = threading.Event()

    def script(request):
        if service.open == 3:
            together.set()
        return [together, *request.prompt]

    service.script = script
    assert [each.text for each in llm.generate(["one", [81, 82], "two"])] == ["one", "ab", "two"]
    assert llm.generate([]) == []


@pytest.mark.slow
def test_the_forms_of_a_chat(llm, service):
    answers = [llm.chat("Hi"), llm.chat(HI), *llm.chat([HI, HI])]
    assert [*map(str, answers), "".join(llm.stream(HI))] == ["Hello there"] * 5
    assert len({tuple(request.prompt) for request in service.requests}) == 1


@pytest.mark.slow
def test_settings_of_any_kind_of_number_can_be_sent_to_other_processes(llm, service):
    settings = {"logprobs": True, "seed": False, "top_p": np.float64(0.5), "temperature": True}
    bias = MappingProxyType({True: np.float64(2)})
    llm.generate([True, 6], logit_bias=bias, cache_salt=np.str_("a"), **settings)
    wire = Wire(Request)
    sent = wire.decode(wire.encode(service.requests[0]))
    assert (sent.prompt, sent.logprobs, sent.scope.salt) == ([1, 6], 1, "a")
    assert (sent.sampling.top_p, sent.sampling.logit_bias) == (0.5, {1: 2})


@pytest.mark.slow
def test_mistakes_are_named(llm):
    with pytest.raises(RequestError, match="cache_salt must be a string"):
        llm.generate("Hi", cache_salt=7)
    with pytest.raises(TypeError, match="unknown setting 'max_new_tokens'"):
        llm.generate("Hi", max_new_tokens=1)
    with pytest.raises(RequestError, match="temperature"):
        llm.stream("Hi", temperature="hot")
    with pytest.raises(RequestError, match=r"messages\[0\]\.role is required"):
        llm.chat([{"content": "Hi"}])
    with pytest.raises(RequestError, match="prompt"):
        llm.generate(HI)
    with pytest.raises(RequestError, match="prompt"):
        llm.generate(None)
    with pytest.raises(ContextOverflowError):
        llm.generate(["Hi", " a" * 3000])


@pytest.mark.slow
def test_closing_a_stream_cancels_it(llm, service):
    service.script = ["Hello", threading.Event()]
    stream = llm.stream("Hi")
    assert next(stream) == "Hello"
    stream.close()
    eventually(lambda: service.cancelled)


@pytest.mark.slow
def test_a_stream_gives_its_text_and_then_its_error(llm, service):
    service.script = ["Hello", EngineError("a kernel failed")]
    stream = llm.stream("Hi")
    assert next(stream) == "Hello"
    with pytest.raises(EngineError, match="a kernel failed"):
        next(stream)


@pytest.mark.slow
def test_it_works_inside_a_running_event_loop(llm):
    async def metadata_cell():
        return llm.chat(HI).text, "".join(llm.stream("Hi"))

    assert asyncio.run(metadata_cell()) == ("Hello there", "Hello there")


@pytest.mark.slow
def test_close_ends_running_and_later_calls(llm, service):
    service.script = [threading.Event()]
    unstarted = llm.stream("Hi")
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(llm.generate, "Hi"), pool.submit(list, llm.stream("Hi"))]
        eventually(lambda: service.open == 2)
        llm.close()
    assert service.open == 0
    for call in [*(each.result for each in calls), unstarted.__next__, lambda: llm.chat(HI)]:
        with pytest.raises(EngineError, match="closed"):
            call()


@pytest.mark.slow
def test_a_forgotten_llm_leaves_no_thread(tiny_dense):
    before = set(threading.enumerate())
    forgotten = LLM(tiny_dense, memory="16M", threads=1)
    assert set(threading.enumerate()) - before
    del forgotten
    gc.collect()
    assert not set(threading.enumerate()) - before


def test_bad_options(tiny_dense):
    for options in (
        {"memory": "lots"},
        {"weights": "q3"},
        {"disable_rule": "dates"},
        {"chat_template": tiny_dense / "none"},
    ):
        with pytest.raises(StartupError):
            LLM(tiny_dense, **options)


@pytest.mark.slow
def test_more_prompts_than_a_servers_queue_holds(tiny_dense):
    with LLM(tiny_dense, memory="16M") as llm:
        completions = llm.generate([[3 + n % 300] for n in range(1500)], max_tokens=1, seed=0)
    assert [each.token_ids for each in completions[:300]] * 5 == [c.token_ids for c in completions]


@pytest.mark.slow
def test_a_real_model_answers_alike_in_a_batch_in_threads_and_streamed():
    prompts = ["Once upon a time", "def add(a, b):", "The sea"]
    settings = {"seed": 3, "max_tokens": 12}
    with LLM(SMOLLM2_135M, memory="128M") as llm, ThreadPoolExecutor(3) as pool:
        assert "Paris" in llm.chat("The capital of France?", temperature=0, max_tokens=12).text
        batch = [each.text for each in llm.generate(prompts, **settings)]
        assert list(pool.map(lambda each: "".join(llm.stream(each, **settings)), prompts)) == batch
    assert len(set(batch)) == 3


@pytest.mark.slow
def test_tool_calls_whole_and_streamed(llm, service):
    service.script = ['Wait.\n<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}']
    completion = llm.chat(HI, tools=TOOLS)
    [call] = completion.tool_calls
    function = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    assert completion.finish_reason == "tool_calls"
    assert completion.message == {
        "role": "assistant",
        "content": "Wait.",
        "tool_calls": [{"id": call.id, "type": "function", "function": function}],
    }
    assert "".join(llm.stream(HI, tools=TOOLS)) == "Wait."
    kinds = dict.fromkeys(map(type, llm.stream_parts(HI, tools=TOOLS)))
    assert [*kinds] == [Text, CallStart, CallArguments, CallEnd]
    with pytest.raises(RequestError, match="tools needs messages"):
        llm.generate("Hi", tools=TOOLS)


@pytest.mark.slow
def test_each_chat_of_a_list_has_its_own_miss(llm):
    def chat(time):
        question = {"role": "user", "content": " ".join(f"What is {n} squared?" for n in range(9))}
        return [{"role": "system", "content": f"It is {time}."}, question]

    llm.chat(chat("12:01"))
    same, changed = llm.chat([[{"role": "user", "content": "Other"}], chat("12:02")])
    assert (same.miss, changed.miss.cause) == (None, "timestamp")


def test_a_rule_can_be_switched_off(tiny_dense, tmp_path):
    (template := tmp_path / "template").write_text("{{ messages[0].content }}{{ eos_token }}")
    billed = [{"role": "system", "content": "x-anthropic-billing-header: a=1;\nb"}, *HI]
    sizes = []
    for rules in (None, "billing", ["date", "billing"]):
        with LLM(tiny_dense, memory="16M", chat_template=template, disable_rule=rules) as llm:
            sizes.append(llm.chat(billed, max_tokens=1).prompt_tokens)
    assert sizes[0] < sizes[1] == sizes[2]


@pytest.mark.slow
def test_a_real_model_keeps_to_formats():
    schema = {"properties": {"n": {"type": "integer", "maximum": 9, "minimum": 1}}}
    schema |= {"type": "object", "required": ["n"], "additionalProperties": False}
    as_json = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    with LLM(SMOLLM2_135M, memory="128M") as llm:
        assert json.loads(llm.chat(HI, response_format=as_json, seed=1).text)["n"] in range(1, 10)
        raw = llm.generate("Is ice cold?", structured_outputs={"regex": " (Yes|No)"}, seed=1)
        assert raw.text in (" Yes", " No")


@pytest.mark.slow
def test_granite_calls_a_tool_and_uses_the_result_even_after_a_restart(tmp_path):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    settings = {"tools": TOOLS, "temperature": 0, "max_tokens": 40}
    with LLM(GRANITE_MOE, memory="128M", store=tmp_path) as llm:
        first = llm.chat(messages, **settings)
    [call] = first.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    messages += [first.message, {"role": "tool", "content": '{"celsius": 17}'}]
    with LLM(GRANITE_MOE, memory="128M", store=tmp_path) as llm:
        second = llm.chat(messages, **settings)
    assert "17" in second.text
    computed = first.prompt_tokens + len(first.token_ids) - 1
    assert second.cached_tokens >= computed // 32 * 32 > first.prompt_tokens  # Whole pages.


@pytest.mark.slow
@pytest.mark.parametrize(("model", "ranks"), [("tiny_dense", 1), ("tiny_moe", 2)])
def test_a_forked_child_is_told_why_it_cannot_call_and_harms_nothing(request, model, ranks):
    program = f"""if True:
        import os, sys
        from rorqual import LLM, EngineError
        options = dict(memory="64M", store="none", expert_parallel={ranks})
        with LLM(sys.argv[1], **options) as llm:
            ask = lambda llm: llm.generate([3, 4], max_tokens=4, seed=1).token_ids
            expected, stream = ask(llm), llm.stream([3, 4], max_tokens=4)
            if not os.fork():
                for call in (lambda: ask(llm), lambda: next(stream)):
                    try:
                        call()
                    except EngineError as error:
                        print(error)
                with LLM(sys.argv[1], **options) as own:
                    sys.exit(ask(own) != expected)
            print(os.wait()[1], ask(llm) == expected)
    """
    command = [sys.executable, "-c", program, request.getfixturevalue(model)]
    *errors, ending = subprocess.check_output(command, text=True, timeout=120).splitlines()
    assert ["made before a fork" in error for error in errors] == [True, True]
    assert ending == "0 True"
