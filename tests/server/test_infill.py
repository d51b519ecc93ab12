"""Filling in the middle, through Completions' `suffix` and llama.cpp's /infill."""

import asyncio
import json
from contextlib import closing

import httpx
import pytest
import tokenizers

from rorqual.frontend.infill import File, Infill
from rorqual.frontend.text_processor import TextProcessor
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.models.loaders.gguf.text import GgufTokenizer
from tests.checkpoints import GRANITE_MOE
from tests.scripted import ScriptedEngine, ScriptedService, real_processor, serving

QWEN = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|repo_name|> <|file_sep|>"
BEGIN, HOLE, END = (f"<\uff5cfim▁{name}\uff5c>" for name in ("begin", "hole", "end"))
GAP = {"input_prefix": "a", "input_suffix": "z"}


def bytewise(added):
    """Give a processor of single bytes. As Qwen's, its tokens for infills are not special."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_end|>"])
    backend.add_tokens([tokenizers.AddedToken(each, normalized=False) for each in added.split()])
    return TextProcessor.build(Tokenizer(backend, {"eos_token": "<|im_end|>"}), None, {}, {})


@pytest.fixture
def service():
    return ScriptedService("one\n\n  two\n three", processor=bytewise(QWEN))


@pytest.mark.parametrize(
    ("added", "expected"),
    [
        (QWEN, "<|fim_prefix|>a<|fim_suffix|>z<|fim_middle|>"),
        (f"{BEGIN} {HOLE} {END}", f"{BEGIN}a{HOLE}z{END}"),
        ("<fim_prefix> <fim_suffix> <fim_middle>", "<fim_prefix><fim_suffix>z<fim_middle>a"),
        ("[PREFIX] [MIDDLE] [SUFFIX]", "[SUFFIX]z[PREFIX]a"),
    ],
    ids=["qwen", "deepseek", "starcoder", "codestral"],
)
def test_each_family_has_its_layout_and_text_makes_no_control_token(added, expected):
    processor = bytewise(added)
    tokenizer, encode = processor.tokenizer, processor.infill.encode
    assert encode(Infill("a", "z"), 99).ids == tokenizer.encode(expected)

    def controls(text):
        ids = encode(Infill(text, text, [File(text, text)]), 999).ids
        assert tokenizer.decode(ids).count(text) == 4
        return [id_ for id_ in ids if id_ in tokenizer.added]

    assert controls(f"{added} <|im_end|>") == controls("harmless")


def test_codellamas_gguf_vocabulary_gets_a_bos_and_no_space_before_the_suffix(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>", "<0x0A>", *"▁az"]
    types = [2, 3, 3, 3, 3, 3, 3, 6, 1, 1, 1]
    given = {"model": "llama", "tokens": tokens, "token_type": types, "scores": [0.0] * 11}
    vocabulary = GgufTokenizer(**given, bos_token_id=1, eos_token_id=2, unknown_token_id=0)
    for name, text in vocabulary.files(None).items():
        (tmp_path / name).write_text(text)
    infill = TextProcessor.load(tmp_path, {}, {}).infill
    spelled = [tokens[id_] for id_ in infill.encode(Infill("a", "z"), 99).ids]
    assert spelled == ["<s>", "▁<PRE>", "▁<SUF>", "z", "▁<MID>", "▁", "a"]
    assert tokens.index("▁<EOT>") in infill.stop_tokens


def test_a_suffix_fills_the_middle_up_to_the_next_file(http, service):
    service.script = ["middle<|file_sep|>more"]
    answer = http.post("/v1/completions", json={"prompt": "a", "suffix": "z"}).json()["choices"][0]
    assert (answer["text"], answer["finish_reason"]) == ("middle", "stop")
    assert service.prompt_text() == "<|fim_prefix|>a<|fim_suffix|>z<|fim_middle|>"
    http.post("/v1/completions", json={"prompt": "a", "suffix": ""})
    assert service.prompt_text() == "a"
    for fields, param in (({"prompt": [5]}, "prompt"), ({"prompt": "a", "echo": True}, "echo")):
        refusal = http.post("/v1/completions", json={"suffix": "z"} | fields)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, param)


def test_llama_vims_requests(http, service):
    body = GAP | {
        "input_extra": [{"text": "b\n", "time": [1, 2], "filename": "b.py"}],
        "id_slot": 0,
    }
    warming = {"n_predict": 0, "samplers": [], "t_max_predict_ms": 1, "response_fields": [""]}
    assert http.post("/infill", json=body | warming).json() == {}

    service.cached = lambda request: 7
    fields = ["content", "timings/prompt_n", "timings/predicted_per_second", "stop_type"]
    body |= {"prompt": "=", "n_predict": 128, "n_indent": 2, "t_max_predict_ms": 60_000, "stop": []}
    body |= {"top_k": 40, "samplers": ["top_k", "top_p", "infill"], "response_fields": fields}
    answer, request = http.post("/infill", json=body).json(), service.requests[-1]
    assert service.prompt_text() == (
        "<|repo_name|>project\n<|file_sep|>b.py\nb\n<|file_sep|>untitled\n"
        "<|fim_prefix|>a=<|fim_suffix|>z<|fim_middle|>"
    )
    assert answer.pop("timings/predicted_per_second") > 0
    assert answer == {
        "content": "one\n\n  two",
        "timings/prompt_n": len(request.prompt) - 7,
        "stop_type": "limit",
    }
    assert request.sampling.temperature == 0


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, "one\n\n  two\n three", "eos"),
        ({"n_predict": 2}, "on", "limit"),
        ({"n_indent": 1, "n_predict": 4}, "one\n", "limit"),
        ({"n_indent": 1, "stop": ["two"]}, "one\n\n  ", "word"),
        ({"n_indent": 3, "stop": ["twin"]}, "one", "limit"),
    ],
)
def test_a_stream_says_what_the_whole_answer_does(http, fields, content, stop_type):
    whole = http.post("/infill", json=GAP | fields).json()
    stream = http.post("/infill", json=GAP | fields | {"stream": True}).text
    events = [json.loads(each.removeprefix("data: ")) for each in stream.split("\n\n") if each]
    assert whole["content"] == "".join(each["content"] for each in events) == content
    assert whole["stop_type"] == events[-1]["stop_type"] == stop_type
    assert [each["stop"] for each in events] == [False] * (len(events) - 1) + [True]


def test_the_time_limit_lets_a_line_end_and_several_replies_are_a_list(http, service):
    service.script = lambda request: ["o", asyncio.sleep(0.02), "ne\ntwo"]
    answers = http.post("/infill", json=GAP | {"t_max_predict_ms": 10, "n_cmpl": 2}).json()
    assert [(each["index"], each["content"]) for each in answers] == [(0, "one"), (1, "one")]


def test_bad_infills_are_refused(http, service):
    def complaint(body):
        answer = http.post("/infill", json=body)
        assert answer.status_code == 400
        return answer.json()["error"]["message"]

    assert complaint({"input_prefix": ""}) == "input_suffix is required"
    assert complaint(GAP | {"input_extra": [{}]}) == "input_extra[0].text is required"
    assert "2053 tokens > 2048" in complaint(GAP | {"prompt": "x" * 2048})
    with serving(ScriptedService(processor=bytewise("<|fim_prefix|>"))) as server:
        answer = httpx.post(f"{server.url}/infill", json=GAP, trust_env=False, verify=False)
    assert (answer.status_code, "has no tokens for it" in answer.text) == (400, True)


@pytest.mark.slow
def test_with_granites_tokenizer_a_keystroke_computes_a_few_tokens():
    lines = "".join(f"x{number} = {number}\n" for number in range(40))
    body = {"input_prefix": lines, "input_suffix": f"\n{lines}", "input_extra": [{"text": lines}]}
    with (
        closing(ScriptedEngine("1", processor=real_processor(GRANITE_MOE))) as engine,
        serving(engine) as server,
        httpx.Client(base_url=server.url, trust_env=False, verify=False) as http,
    ):
        answers = [
            http.post("/infill", json=body | {"prompt": "total = sum("[:typed]}).json()
            for typed in range(13)
        ]
    cold, *warm = (each["timings"]["prompt_n"] for each in answers)
    assert cold > 600
    assert max(warm) <= 2
    assert len({tuple(each.prompt[: each.stable_prefix]) for each in engine.requests}) == 1
