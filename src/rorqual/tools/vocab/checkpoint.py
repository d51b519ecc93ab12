"""Reads a checkpoint with transformers, gives it another vocabulary, and writes it."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from blake3 import blake3
from safetensors import SafetensorError
from transformers import PreTrainedModel

from rorqual.core.errors import StartupError
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.models import load_generator
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.vocab.bpe import Bpe
from rorqual.train.work import CONFIG, WEIGHTS
from rorqual.util.files import read_object

# Files that writing a checkpoint would replace, or that a loader would read along with it.
NAMES = (
    *(CONFIG, "generation_config.json", WEIGHTS, f"{WEIGHTS}.index.json", "adapter_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)

_ID_LISTS = ("suppress_tokens", "begin_suppress_tokens")
# These would undo tokenizer.json.
_STALE = ("added_tokens_decoder", "auto_map", "vocab_size", "vocab_file", "merges_file")


def read_model(checkpoint: Checkpoint) -> PreTrainedModel:
    """Load a model in float32, or refuse one that cannot take another vocabulary."""
    config = checkpoint.config
    if not checkpoint.shards or config.get("quantization_config"):
        raise StartupError(f"{checkpoint.name} is GGUF or quantised; fit needs plain safetensors")
    if config.get("text_config") or config.get("vision_config"):
        raise StartupError(f"{checkpoint.name} is multimodal; fit takes only models of text")
    load_generator(checkpoint)  # It checks the weights, and downloads them.
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder, dtype=torch.float32, trust_remote_code=False
        )
    except (ValueError, OSError) as error:
        raise StartupError(f"transformers cannot load {checkpoint.name}: {error}") from None
    if sum(isinstance(each, torch.nn.Embedding) for each in model.modules()) != 1:
        raise StartupError(f"{checkpoint.name} has several tables of embeddings; fit takes one")
    _embedding(model).padding_idx = None  # It is often the stop token, which must learn.
    return model


def fingerprint(model: PreTrainedModel) -> str:
    digest = blake3(model.config.to_json_string().encode())
    for weight in model.state_dict().values():
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest(16)


@torch.no_grad()
def change_vocabulary(model: PreTrainedModel, vocabulary: Bpe) -> None:
    """Start each token's rows from its old pieces.

    An embedding is their mean. The head's row is the first piece's, which is what the model would
    have predicted there. One row cannot be both, so a tied head becomes a table of its own.
    """
    origins = vocabulary.origins()

    def rows(table: torch.Tensor, most: int | None = None) -> torch.Tensor:
        average = table.mean(0)
        return torch.stack([table[ids[:most]].mean(0) if ids else average for ids in origins])

    embedding = rows(_embedding(model).weight)
    head = {name: rows(each, 1) for name, each in model.get_output_embeddings().named_parameters()}
    for settings in (model.config, model.generation_config):
        for name, value in _renumbered(settings.to_dict(), vocabulary.renumbering()).items():
            setattr(settings, name, value)
    model.resize_token_embeddings(len(origins), mean_resizing=False)
    _embedding(model).weight.copy_(embedding)
    model.config.tie_word_embeddings = False
    for name, table in head.items():
        setattr(model.get_output_embeddings(), name, torch.nn.Parameter(table))


def _embedding(model: PreTrainedModel) -> torch.nn.Embedding:
    return cast(torch.nn.Embedding, model.get_input_embeddings())


def _renumbered(settings: Mapping[str, Any], new_ids: Mapping[int, int]) -> dict[str, Any]:
    return {
        name: [new_ids[id_] for id_ in value if id_ in new_ids]
        if isinstance(value, list)
        else new_ids.get(value)
        for name, value in settings.items()
        if value is not None and (name.endswith("_token_id") or name in _ID_LISTS)
    }


def stored_type(checkpoint: Checkpoint) -> torch.dtype:
    name = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    return {"float32": torch.float32, "float16": torch.float16}.get(str(name), torch.bfloat16)


def tokenizer_files(
    original: Checkpoint, tokenizer: Tokenizer, templates: Mapping[str, str]
) -> dict[str, str]:
    config = read_object(original.folder / "tokenizer_config.json")
    config = {name: value for name, value in config.items() if name not in _STALE}
    named = [{"name": name, "template": source} for name, source in templates.items()]
    config["chat_template"] = templates["default"] if [*templates] == ["default"] else named
    config |= tokenizer.named | {"tokenizer_class": "PreTrainedTokenizerFast"}
    return {
        "tokenizer.json": tokenizer.to_json(),
        "tokenizer_config.json": json.dumps(config, indent=2),
    }


def write_model(model: PreTrainedModel, files: Mapping[str, str], out: Path) -> None:
    """Write a checkpoint that only its owner can read, since it has learnt the corpus.

    The config comes last, and marks it as whole.
    """
    staging = out / "checkpoint.partial"
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(0o700, parents=True)
        model.save_pretrained(staging)
        for name, text in files.items():
            (staging / name).write_text(text, "utf-8")
        for path in sorted(staging.iterdir(), key=lambda path: path.name == CONFIG):
            path.chmod(0o600)
            path.replace(out / path.name)
        staging.rmdir()
    except (OSError, SafetensorError) as error:
        raise StartupError(
            f"cannot write {out}: {error}; the same command carries on from here"
        ) from None
