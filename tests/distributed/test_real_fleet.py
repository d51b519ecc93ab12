"""A real model through encode, prefill and decode processes on Ray, with two gateways."""

import itertools
from contextlib import ExitStack

import pytest

from tests.distributed.networks import private_network
from tests.distributed.processes import LOOPBACK_RAY, ray_head, rorqual, valkey
from tests.pictures import SMOLVLM, drawn, image_part, parts
from tests.server.sdks import Chat, Messages, Responses, openai_client, tool, user
from tests.waiting import eventually

pytestmark = pytest.mark.slow

FACTS = "".join(f"Whale number {n} is {n * 7 % 31} metres long. " for n in range(12))
EXACT = {"seed": 5, "logprobs": True, "top_logprobs": 3, "max_tokens": 24}
WEATHER = {"type": "function", "function": tool("weather", city={"enum": ["Oslo", "Bergen"]})}
SCHEMA = {"type": "object", "properties": {"longest": {"type": "integer"}}, "required": ["longest"]}
CASES = {
    "sampled": {"temperature": 1, "top_p": 0.9, "n": 2},
    "penalties": {"frequency_penalty": 1.5, "presence_penalty": 0.5, "ignore_eos": True},
    "tools": {
        "tools": [WEATHER],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 64,
    },
    "grammar": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    },
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """One server, and then the two gateways."""
    folder = tmp_path_factory.mktemp("fleet")
    model = [SMOLVLM, "--threads", 1, "--memory", "128M", "--max-concurrent", 3]
    with ExitStack() as stack:
        # It comes first, and from outside the private network, since it may have to download.
        command = ["serve", *model, "--store", "none", "--draft", "off"]
        servers = [stack.enter_context(rorqual(folder / "single.log", *command))]
        within = (network := stack.enter_context(private_network())).within
        address, _ = stack.enter_context(ray_head(folder, "--num-cpus", 3, within=within))
        fleet = ["fleet", *model, "--store", folder / "store", "--ray-address", address]
        fleet += ["--index", stack.enter_context(valkey(folder, within=within))]
        for n, counts in enumerate((["--encode", 1, "--prefill", 1, "--decode", 1], [])):
            log = folder / f"gateway{n}.log"
            running = rorqual(log, *fleet, *counts, env=LOOPBACK_RAY, network=network)
            servers.append(stack.enter_context(running))
        yield servers


def chat(server, *messages, **fields):
    answer = server.post("/v1/chat/completions", {"messages": messages} | EXACT | fields)
    for choice in answer["choices"]:
        assert choice["logprobs"]["content"] or choice["message"]["tool_calls"]
        for call in choice["message"].get("tool_calls") or ():
            del call["id"]  # Drawn for each call.
    return answer


def bits(answer):
    return answer["choices"], answer["system_fingerprint"]


def handoffs(gateway):
    return gateway.metric("rorqual_moves_total", cause="handoff")


@pytest.mark.parametrize("case", CASES)
def test_replies_equal_one_server_s(servers, case):
    single, gateway, _ = servers
    before, question = handoffs(gateway), user(f"{case}: {FACTS}Which is longest?")
    answer = chat(gateway, question, **CASES[case])
    assert bits(answer) == bits(chat(single, question, **CASES[case]))
    assert handoffs(gateway) > before
    assert (answer["choices"][0]["finish_reason"] == "tool_calls") == (case == "tools")


def test_drafts_change_nothing(servers):
    single, gateway, _ = servers
    body = {"prompt": FACTS * 3, "max_tokens": 60, "temperature": 0, "logprobs": 2}
    before = handoffs(gateway), gateway.metric("rorqual_accepted_tokens_total")
    answer = gateway.post("/v1/completions", body)
    assert bits(answer) == bits(single.post("/v1/completions", body))
    assert handoffs(gateway) > before[0]
    eventually(lambda: gateway.metric("rorqual_accepted_tokens_total") > before[1] + 10)


def test_an_image_goes_through_all_three_pools(servers):
    single, gateway, _ = servers
    question = user(parts(image_part(drawn(), detail="low"), "What is in this picture?"))
    before = handoffs(gateway)
    assert bits(chat(gateway, question)) == bits(chat(single, question))
    assert handoffs(gateway) == before + 1
    encoded = {"encode": 1, "prefill": 0, "decode": 0}
    eventually(lambda: {w["role"]: w["encoded_images"] for w in gateway.workers()} == encoded)


@pytest.mark.parametrize("kind", [Chat, Responses, Messages])
def test_two_gateways_take_turns(servers, kind):
    def converse(*turns):
        history, answers = [], []
        for number, server in zip(range(4), itertools.cycle(turns)):
            history.append(user(f"{kind.path} {number}. {FACTS if number % 3 == 0 else 'More.'}"))
            with kind(server.url, streamed=number % 2) as api:
                answers.append(api.ask(*history, max_tokens=40, extra={"temperature": 0}))
            history.append(answers[-1])
        # A turn hits all of the last but its final token, which is not needed as an input. That is
        # computed only if it was a stop token and the next step had been launched ahead, which
        # depends on drafts and timing.
        for last, answer in itertools.pairwise(answers):
            missed = last.prompt_tokens + last.output_tokens - answer.cached_tokens
            assert missed in ((0, 1) if last.finish == "stop" else (1,))
        return [(each.text, each.prompt_tokens, each.output_tokens) for each in answers]

    assert converse(*servers[1:]) == converse(servers[0])


def test_a_stored_response_is_found_by_the_other_gateway_at_once(servers):
    previous, lengths = None, []
    for server in [*servers[1:]] * 3:
        with openai_client(server.url) as client:
            response = client.responses.create(
                model="any", input="Go on.", max_output_tokens=16, previous_response_id=previous
            )
        previous = response.id
        lengths.append(response.usage.input_tokens)
    assert lengths == sorted(set(lengths))


def test_a_key_s_limit_holds_over_both_gateways(servers):
    _, one, other = servers
    body = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with ExitStack() as streams:
        for server in (one, other, one):
            stream = streams.enter_context(server.http.stream("POST", "/v1/completions", json=body))
            assert stream.status_code == 200
        assert other.http.post("/v1/completions", json=body).status_code == 429
    brief = body | {"max_tokens": 1}
    eventually(lambda: other.http.post("/v1/completions", json=brief).status_code == 200, 120)


def test_only_the_gateway_with_the_counts_wants_workers(servers):
    single, manager, joiner = (each.http.get("/fleet").json() for each in servers)
    assert single == {"workers": [], "wanted": {}}
    assert (manager["wanted"], joiner["wanted"]) == ({"encode": 1, "prefill": 1, "decode": 1}, {})
    assert [w["pid"] for w in manager["workers"]] == [w["pid"] for w in joiner["workers"]]
    assert servers[1].metric("rorqual_wanted_workers", role="decode") == 1
    assert servers[2].metric("rorqual_workers", state="ready") == 3
