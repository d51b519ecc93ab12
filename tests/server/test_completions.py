from collections import defaultdict

import pytest

from tests.scripted import END, logprob_of, real_processor

# The SDK warns that Completions is deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]


def encode(text):
    return real_processor().tokenizer.encode(text)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def complete(request, client):
    """Either way: each choice's joined text and log-probabilities, and the usage."""

    def ask(prompt, **fields):
        stream = (
            {"stream": True, "stream_options": {"include_usage": True}} if request.param else {}
        )
        answer = client.completions.create(model="any", prompt=prompt, **stream, **fields)
        parts = list(answer) if request.param else [answer]
        assert {part.object for part in parts} == {"text_completion"}
        choices = defaultdict(lambda: defaultdict(list, text=""))
        for choice in (choice for part in parts for choice in part.choices):
            joined = choices[choice.index]
            joined["text"] += choice.text
            joined["finish"] = choice.finish_reason
            for name, values in choice.logprobs or ():
                joined[name] += values
        return [choices[index] for index in range(len(choices))], parts[-1].usage

    return ask


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a<|im_end|>", [[81, END]]),
        ([81, 82], [[81, 82]]),
        (["a", "b"], [[81], [82]]),
        ([[81], [82, 83]], [[81], [82, 83]]),
    ],
)
def test_the_four_kinds_of_prompt(complete, service, prompt, expected):
    choices, usage = complete(prompt)
    assert [request.prompt for request in service.requests] == expected
    assert choices == [{"text": "Hello there, world!", "finish": "stop"}] * len(expected)
    assert usage.prompt_tokens == sum(map(len, expected))


def test_choices_are_ordered_by_prompt_and_then_by_n(complete, service):
    service.script = lambda request: [str(request.sampling.choice)]
    choices, usage = complete(["a", "b"], n=2, echo=True)
    assert [choice["text"] for choice in choices] == ["a0", "a1", "b0", "b1"]
    assert (usage.prompt_tokens, usage.completion_tokens) == (2, 8)
    assert not any(request.score_prompt for request in service.requests)


def test_sixteen_tokens_by_default(complete, service):
    service.script = [" a" * 30]
    assert complete("a")[0] == [{"text": " a" * 16, "finish": "length"}]


def test_logprobs_cover_every_generated_token(complete, service):
    service.script = [" é😸 ok"]
    [choice], usage = complete("Say", logprobs=2)
    ids = [*encode(" é😸 ok"), END]
    assert choice["token_logprobs"] == [logprob_of(id_) for id_ in ids]
    assert len(choice["tokens"]) == usage.completion_tokens
    assert choice["text"][choice["text_offset"][-2] :] == choice["tokens"][-2] == " ok"
    for token, top in zip(choice["tokens"], choice["top_logprobs"], strict=True):
        assert len(top) == 2
        assert token in top


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize(("limit", "generated"), [(0, []), (1, ["Hello"])])
def test_echo_scores_the_prompt(complete, as_ids, limit, generated):
    ids = encode("<|im_start|>The cat sat")
    prompt = ids if as_ids else "<|im_start|>The cat sat"
    [choice], _ = complete(prompt, echo=True, logprobs=0, max_tokens=limit)
    assert choice["tokens"] == ["<|im_start|>", "The", " cat", " sat", *generated]
    assert choice["text"] == "".join(choice["tokens"])
    assert choice["text_offset"] == [0, 12, 15, 19, 23][: 4 + limit]
    assert choice["token_logprobs"][:4] == [None, *map(logprob_of, ids[1:])]
    assert choice["top_logprobs"][:2] == [None, {"The": logprob_of(ids[1])}]
    assert choice["finish"] == "length"


def test_a_long_prompt_is_scored_whole(complete):
    [choice], _ = complete(" word" * 2000, echo=True, logprobs=1, max_tokens=0)
    assert choice["text_offset"] == list(range(0, 10_000, 5))
