import json

import pytest

from rorqual.core.errors import StartupError
from rorqual.frontend.text_processor import TextProcessor
from rorqual.loading import open_processor
from rorqual.train.prompts import PromptFile

PLAIN = "Café?\n{x} or [y]\n"
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
ASKED = [{"role": "user", "content": "Café?"}, {"role": "assistant", "content": "No."}]


@pytest.fixture(scope="module")
def processor(tiny_dense):
    return open_processor(str(tiny_dense))


@pytest.fixture
def read(tmp_path, processor):
    def read(content, name="prompts.txt", processor=processor):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            processor.tokenizer.decode(ids) for ids in PromptFile.read(path).tokenize(processor, 64)
        ]

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN * 2,
        "\n \n" + PLAIN.replace("\n", " \r\n\r\n"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        '{"question": "Café?", "answer": 4}\n\n{"prompt": "{x} or [y]"}',
        json.dumps({"messages": ASKED}) + '\n{"question": null, "text": "{x} or [y]"}\n',
    ],
)
def test_each_form_gives_the_same_prompts(read, content):
    assert read(content) == [
        f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        for text in PLAIN.splitlines()
    ]


def test_a_model_without_a_template_continues_the_text(read, processor):
    assert (
        read(PLAIN, processor=TextProcessor(processor.tokenizer, None, processor.defaults))
        == PLAIN.splitlines()
    )


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('["a"]', "each line must hold one JSON object"),
        ('{"input": "a"}', r"it needs one of messages, .* but has \['input'\]"),
        ('{"text": 7}', "text must be some text, not 7"),
        ('{"prompt": " "}', "prompt must be some text"),
        ('{"messages": "a"}', "messages must be a list"),
        ('{"messages": [{"role": "pilot", "content": "a"}]}', ".*role"),
        (
            json.dumps({"messages": [{"role": "user", "content": [IMAGE]}]}),
            r"messages\[0\].content\[0\] is an image",
        ),
        (json.dumps({"messages": ASKED[1:]}), "it has no message to answer"),
        (json.dumps({"text": "a" * 64}), r"its \d+ tokens leave no room in a context of 64"),
    ],
)
def test_a_bad_line_is_named(read, line, complaint):
    with pytest.raises(StartupError, match=f"prompts.txt: line 3: {complaint}"):
        read(f'{{"text": "a"}}\n\n{line}\n')


@pytest.mark.parametrize(
    ("content", "name", "complaint"),
    [
        ("\n", "a.txt", "holds no prompts"),
        ("a\nCafé".encode("latin-1"), "a.txt", "line 2 is not UTF-8"),
        ("question\na", "a.csv", "is a table"),
        ("plain", "a.jsonl", "line 1: not valid JSON"),
        ('[\n {\n  "text": "a"\n }\n]', "a.txt", "line 1: .* each line must hold one object"),
    ],
)
def test_a_bad_file_is_refused(read, content, name, complaint):
    with pytest.raises(StartupError, match=complaint):
        read(content, name)
