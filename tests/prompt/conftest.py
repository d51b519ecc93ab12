import pytest
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from rorqual.prompt.tokenizer import Tokenizer


@pytest.fixture(scope="session", params=["prepend", "metaspace"])
def sentencepiece(request, tmp_path_factory):
    """The two ways in which Llama 2 and Mistral tokenizers are written: with BOS, ▁ and bytes."""
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b"), ("a", "b"), ("▁", "▁"), ("s", ">")]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abs<>/é"]
    vocab = {piece: id_ for id_, piece in enumerate(pieces + ["".join(pair) for pair in merges])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True))
    if request.param == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(special)
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    folder = tmp_path_factory.mktemp(request.param)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "special_tokens_map.json").write_text(
        '{"bos_token": {"content": "<s>"}, "eos_token": "</s>"}'
    )
    return Tokenizer.load(folder)
