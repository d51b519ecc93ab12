import json

import pytest

from rorqual.frontend.tokenizer import Tokenizer
from rorqual.models.loaders.gguf.text import GgufTokenizer


@pytest.fixture(scope="session", params=["prepend", "metaspace"])
def sentencepiece(request, tmp_path_factory):
    """The two ways in which Llama 2 and Mistral tokenizers are written: with BOS, ▁ and bytes."""
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b"), ("a", "b"), ("▁", "▁"), ("s", ">")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abs<>/é", *map("".join, merges)]
    types = [3] * len(special) + [1] * len(pieces)
    stored = GgufTokenizer(model="llama", tokens=special + pieces, token_type=types, bos_token_id=1)
    # As JSON, since the library's classes differ from release to release.
    whole = json.loads(stored.files(None)["tokenizer.json"])
    whole["model"]["merges"] = merges
    if request.param == "metaspace":
        spacing = {"replacement": "▁", "prepend_scheme": "first", "split": False}
        whole |= {"normalizer": None, "pre_tokenizer": {"type": "Metaspace", **spacing}}
    right = {"direction": "Right"}
    whole["truncation"] = right | {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    pad = {"pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
    whole["padding"] = right | pad | {"strategy": {"Fixed": 64}}
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    (folder / "special_tokens_map.json").write_text(
        '{"bos_token": {"content": "<s>"}, "eos_token": "</s>"}'
    )
    return Tokenizer.load(folder)
