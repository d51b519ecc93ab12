"""How a checkpoint that embeds or reranks is to be used, as sentence-transformers records it."""

from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, TypeVar
from weakref import WeakKeyDictionary

import msgspec
from msgspec import UNSET, UnsetType

from rorqual.core.errors import StartupError
from rorqual.models.config import Index
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.rope import Count
from rorqual.models.vision import convert_settings
from rorqual.util.files import read_object, read_text

S = TypeVar("S")
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta")
_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TOKENIZER_CONFIG = "tokenizer_config.json"
_QWEN3_ANSWERS = (9693, 2152)  # "yes" and "no".


class Dense(msgspec.Struct, frozen=True):
    """A linear map of the pooled vector, whose weights are in the folder `path`."""

    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: Literal[
        "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"
    ] = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False
    path: str = ""

    def __post_init__(self) -> None:
        if self.use_residual:
            raise ValueError("use_residual = true is not supported")


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """The settings of a pooling model, which gives one vector or score for a whole input."""

    kind: Literal["embed", "rerank"]
    model_type: str = ""
    modes: tuple[Mode, ...] = ("mean",)  # Their vectors are concatenated.
    dense: tuple[Dense, ...] = ()
    width: int = 1  # Of a result.
    dimensions: int | None = None  # That a vector keeps of those, unless a call says otherwise.
    normalised: bool = False
    answers: tuple[int, ...] = ()  # The score is the first token's logit, less any second one's.
    sigmoid: bool = True  # Of the score.
    max_length: int | None = None
    keeps_end: bool = False  # Of a text that is cut.
    lowercase: bool = False
    bert_normalizer: dict[str, bool | None] = field(default_factory=dict)  # Over tokenizer.json's.
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    template_variables: dict[str, Any] = field(default_factory=dict)


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def name(self) -> str:
        return self.type.rpartition(".")[2]


class _Model(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    model_type: str | None = None
    truncate_dim: Count | None = None

    def __post_init__(self) -> None:
        if self.default_prompt_name and self.default_prompt_name not in (self.prompts or ()):
            raise ValueError("default_prompt_name is not among the prompts")


class _Widths(msgspec.Struct):
    hidden_size: Count


class _Transformer(msgspec.Struct):
    max_seq_length: Count | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] | None = None
    processing_kwargs: dict[Literal["chat_template"], dict[str, Any]] | None = None


class _BertTokenizer(msgspec.Struct):
    """Its fields have the names of tokenizer.json's normalizer."""

    lowercase: bool | UnsetType = msgspec.field(default=UNSET, name="do_lower_case")
    strip_accents: bool | UnsetType | None = UNSET
    handle_chinese_chars: bool | UnsetType = msgspec.field(
        default=UNSET, name="tokenize_chinese_chars"
    )


class _Pooling(msgspec.Struct):
    pooling_mode: Mode | Annotated[list[Mode], msgspec.Meta(min_length=1)]
    include_prompt: bool = True


class _LogitScore(msgspec.Struct):
    true_token_id: Index
    false_token_id: Index | None = None


_READ = WeakKeyDictionary[Checkpoint, PoolingConfig | None]()


def read_pooling(checkpoint: Checkpoint) -> PoolingConfig | None:
    """Read the settings once, without any weights. A model that generates text has none."""
    if checkpoint not in _READ:
        _READ[checkpoint] = _read_pooling(checkpoint)
    return _READ[checkpoint]


def _read_pooling(checkpoint: Checkpoint) -> PoolingConfig | None:
    config, modules = checkpoint.config, _read_modules(checkpoint)
    if [each.name for each in modules] == ["LogitScore"]:
        score = _convert(checkpoint, *_module_config(checkpoint, modules[0]), _LogitScore)
        answers = (score.true_token_id, score.false_token_id)
        found = PoolingConfig(kind="rerank", answers=tuple(a for a in answers if a is not None))
    elif modules:
        found = _read_embedder(checkpoint, modules)
    elif "ForSequenceClassification" in str(config.get("architectures")):
        found = PoolingConfig(kind="rerank")
    elif config.get("model_type") in ENCODER_TYPES:
        found = PoolingConfig(kind="embed")
    # Nothing in its first releases' files tells it from a chat model.
    elif config.get("model_type") == "qwen3" and "qwen3-reranker" in checkpoint.name.lower():
        found = PoolingConfig(kind="rerank", answers=_QWEN3_ANSWERS)
    else:
        return None
    model = _read(checkpoint, "config_sentence_transformers.json", _Model)
    transformer = _read(checkpoint, "sentence_bert_config.json", _Transformer)
    prompts = {name: text or "" for name, text in (model.prompts or {}).items()}
    if found.kind == "embed":
        if "message" in (transformer.modality_config or ()):
            raise StartupError(f"{checkpoint.name}: embedding by a chat template is not supported")
        if model.model_type not in (None, "SentenceTransformer"):
            raise StartupError(
                f"{checkpoint.name}: a {model.model_type:.60} with these modules is not supported"
            )
        hidden = _convert(checkpoint, config, "config.json", _Widths).hidden_size
        width = found.dense[-1].out_features if found.dense else hidden * len(found.modes)
        found = replace(found, width=width, dimensions=model.truncate_dim)
    tokenizer = read_object(checkpoint.folder / _TOKENIZER_CONFIG)
    return replace(
        found,
        model_type=str(config.get("model_type")),
        sigmoid=_has_sigmoid(checkpoint, model),
        max_length=transformer.max_seq_length or _tokenizer_length(tokenizer),
        keeps_end=tokenizer.get("truncation_side") == "left",
        lowercase=transformer.do_lower_case,
        bert_normalizer=_bert_normalizer(checkpoint, tokenizer),
        prompts=prompts,
        template_variables=(transformer.processing_kwargs or {}).get("chat_template", {}),
        default_prompt=prompts.get(model.default_prompt_name or "", ""),
    )


def _read_modules(checkpoint: Checkpoint) -> list[_Module]:
    """Read the modules that follow the transformer."""
    if not (path := checkpoint.folder / "modules.json").exists():
        return []
    try:
        modules = msgspec.json.decode(read_text(path), type=list[_Module])
    except msgspec.DecodeError as error:
        raise StartupError(f"{path} is damaged: {error}") from None
    for each in modules:
        if (place := PurePosixPath(each.path)).is_absolute() or ".." in place.parts:
            raise StartupError(f"{path}: path {each.path!r:.60} lies outside the checkpoint")
    if not modules or (modules[0].name, modules[0].path) != ("Transformer", ""):
        raise StartupError(f"{path}: the first module must be a Transformer in the same folder")
    return [each for each in modules[1:] if each.name != "Dropout"]


def _read_embedder(checkpoint: Checkpoint, modules: list[_Module]) -> PoolingConfig:
    normalised = modules[-1].name == "Normalize"
    first, *dense = modules[:-1] if normalised and modules[1:] else modules
    if first.name != "Pooling" or any(each.name != "Dense" for each in dense):
        raise StartupError(
            f"{checkpoint.name}: modules.json has {', '.join(m.name for m in modules):.200}; "
            "supported are Pooling, then any Dense and Normalize, or else LogitScore"
        )
    given, file = _module_config(checkpoint, first)
    flagged = [mode for flag, mode in _FLAGS.items() if given.get(flag)] or ["mean"]
    pooling = _convert(checkpoint, {"pooling_mode": flagged} | given, file, _Pooling)
    if not pooling.include_prompt:
        raise StartupError(f"{checkpoint.name}: {file}: include_prompt = false is not supported")
    maps = []
    for module in dense:
        given, file = _module_config(checkpoint, module)
        maps.append(_convert(checkpoint, given | {"path": module.path}, file, Dense))
    mode = pooling.pooling_mode
    modes = (mode,) if isinstance(mode, str) else tuple(mode)
    return PoolingConfig(kind="embed", modes=modes, dense=tuple(maps), normalised=normalised)


def _has_sigmoid(checkpoint: Checkpoint, model: _Model) -> bool:
    """Say whether a score is a probability. Releases have recorded that in three places."""
    nested = checkpoint.config.get("sentence_transformers")
    named = (
        model.activation_fn
        or (isinstance(nested, dict) and nested.get("activation_fn"))
        or checkpoint.config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if (name := str(named).rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise StartupError(f"{checkpoint.name}: activation {named!r:.60} is not supported")
    return name == "Sigmoid"


def _tokenizer_length(tokenizer: dict[str, Any]) -> int | None:
    length = tokenizer.get("model_max_length")
    return length if isinstance(length, int) and length > 0 else None


def _bert_normalizer(checkpoint: Checkpoint, given: dict[str, Any]) -> dict[str, bool | None]:
    """Read the settings that BERT's tokenizer in transformers prefers to its tokenizer.json's."""
    if not str(given.get("tokenizer_class") or "Bert").startswith("Bert"):
        return {}
    settings = msgspec.structs.asdict(
        _convert(checkpoint, given, _TOKENIZER_CONFIG, _BertTokenizer)
    )
    return {name: value for name, value in settings.items() if value is not UNSET}


def _module_config(checkpoint: Checkpoint, module: _Module) -> tuple[dict[str, Any], str]:
    """Fetch and read a module's settings, and name their file."""
    if not (path := checkpoint.beside(file := f"{module.path}/config.json".lstrip("/"))):
        raise StartupError(f"{checkpoint.name} lacks {file}, which modules.json names")
    return read_object(path), file


def _read(checkpoint: Checkpoint, file: str, shape: type[S]) -> S:
    return _convert(checkpoint, read_object(checkpoint.folder / file), file, shape)


def _convert(checkpoint: Checkpoint, given: object, file: str, shape: type[S]) -> S:
    return convert_settings(given, shape, f"{checkpoint.name}: {file}")
