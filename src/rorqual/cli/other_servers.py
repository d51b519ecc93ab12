"""Reads vLLM's and llama.cpp's flags as ours, or says what to do in their place."""

import re
from collections.abc import Sequence
from typing import TypeVar

from cyclopts import CycloptsError

T = TypeVar("T")


def _by_flag(table: dict[str, T]) -> dict[str, T]:
    return {flag: value for flags, value in table.items() for flag in flags.split()}


_MODEL = "MODEL"
# These take a value, which means the same here.
_RENAMED = _by_flag(
    {
        "-m --model -hf -hfr --hf-repo": _MODEL,
        "-c --ctx-size --max-model-len": "--max-context",
        "-a --alias": "--served-model-name",
        "-t": "--threads",
        "-pp --pipeline-parallel-size": "--pipeline-parallel",
        "--temp": "--temperature",
        "--repeat-penalty": "--repetition-penalty",
        "--chat-template-file": "--chat-template",
        "--ssl-certfile --ssl-cert-file": "--tls-cert",
        "--ssl-keyfile --ssl-key-file": "--tls-key",
        "--uvicorn-log-level": "--log-level",
    }
)
# These take none. Most ask for what is always so.
_SWITCHES = _by_flag(
    {
        "-v --verbose": ["--log-level=debug"],
        "--jinja --metrics -cb --cont-batching --no-context-shift": [],
        "--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice": [],
        "--enable-prompt-tokens-details --cache-prompt --kv-unified --disable-log-stats": [],
        "--embedding --embeddings --rerank --reranking": [],  # The checkpoint says what it does.
    }
)
_ADVICE = _by_flag(
    {
        "-ngl --gpu-layers --n-gpu-layers": "--backend torch runs the whole model on a GPU",
        "-tp --tensor-parallel-size -ts --tensor-split -sm --split-mode -ep "
        "--enable-expert-parallel": "split by layers with --pipeline-parallel N, or by experts "
        "with --expert-parallel N",
        "-dp --data-parallel-size": "run `rorqual fleet MODEL --all N`",
        "--gpu-memory-utilization --kv-cache-memory-bytes -cram --cache-ram": (
            "size the KV cache with --memory, such as 20G"
        ),
        "-ctk -ctv --cache-type-k --cache-type-v --kv-cache-dtype": "give --kv q8, k16v8 or f16",
        "-q --quantization --dtype": "the checkpoint's format is detected; see --weights",
        "-np --parallel --max-num-seqs": (
            "requests are batched as --memory allows; --max-concurrent limits a key"
        ),
        "-b --batch-size -ub --ubatch-size --max-num-batched-tokens -tb --threads-batch -fa "
        "--flash-attn --enforce-eager --block-size --mlock --no-mmap --cache-reuse --numa "
        "--swa-full --no-warmup --load-format --draft-max --draft-min": (
            "leave it out, as the server chooses this itself"
        ),
        "--tool-call-parser --reasoning-parser --reasoning-format": (
            "leave it out, as the model's template shows how it calls tools and reasons"
        ),
        "--pooling --task --runner --convert --pooler-config": (
            "leave it out, as the checkpoint shows whether it embeds or reranks, and how it pools"
        ),
        "--tokenizer --rope-scaling --rope-scale --hf-overrides": (
            "serve a folder whose tokenizer and config.json are as you want them"
        ),
        "-cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor": (
            "a model runs wholly on the CPU, or with --backend torch wholly on a GPU"
        ),
        "--webui --no-webui --slots --no-slots": "the status page is always at /, under your keys",
        "--context-shift": "a prompt that is too long is refused, and never cut",
        "--no-enable-prefix-caching": "hits change no reply; --store none keeps them off the disk",
        "--api-prefix --root-path": "have your proxy remove the prefix",
        "--trust-remote-code": "leave it out, as no checkpoint's code is ever run",
        "--models-max": "--memory-budget limits what is loaded at once",
        "--models-dir --models-preset": "name each model, here or in the --config file",
        "--mmproj": "put the mmproj file beside the model's",
        "-hff --hf-file": "name the model as OWNER/REPO:FILE.gguf",
        "--revision": "name the model as OWNER/REPO@REVISION",
        "-hft --hf-token": "set HF_TOKEN",
        "--download-dir": "set HF_HOME",
        "-md --model-draft --speculative-config": "--draft takes lookup, off or a drafter",
        "--enable-lora --lora-modules": "--lora PATH merges one adapter",
        "--slot-save-path --swap-space": "--store DIR keeps the KV cache on a disk",
        "--api-key-file": "give --keys FILE, which `rorqual keys add` writes",
        "--allowed-origins": "give --allow-origin ORIGIN once for each",
        "--generation-config --override-generation-config": "give --temperature, --top-p and so on",
        "-n --predict --n-predict": "send max_tokens in each request",
        "-s --seed": "send seed in each request",
        "--chat-template-kwargs": "send chat_template_kwargs in each request",
        "--log-disable --disable-log-requests": "give --log-level warning",
    }
)
_AUTOMATIC = ("0", "-1", "auto")  # As a context or a number of threads.
_MULTIPLES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}  # As vLLM reads a context.


def translate(arguments: Sequence[str]) -> list[str]:
    """Give a command line with our own flags. Only those of `serve` and `fleet` change."""
    if not arguments or arguments[0] not in ("serve", "fleet"):
        return list(arguments)
    ours, words, models = [], iter(arguments), []
    for word in words:
        spelled, has_value, value = word.partition("=")
        flag = spelled.replace("_", "-")
        if word == "--":
            ours += [word, *words]
        elif flag in _ADVICE:
            raise CycloptsError(msg=f"there is no {spelled} here: {_ADVICE[flag]}")
        elif flag in _SWITCHES and not has_value:
            ours += _SWITCHES[flag]
        elif flag not in _RENAMED:
            ours.append(word)
        elif not (value := value if has_value else next(words, "")):
            raise CycloptsError(msg=f"{spelled} needs a value")
        elif _RENAMED[flag] == _MODEL:
            models.append(value)
        else:
            ours += _option(_RENAMED[flag], value)
    return [ours[0], *models, *ours[1:]]


def advice_on(key: str) -> str | None:
    """Say what stands here for another server's option, as a configuration file would name it."""
    flag = f"--{key.replace('_', '-')}"
    if flag in _RENAMED:
        return f"here it is {_RENAMED[flag].lstrip('-').lower()}"
    return _ADVICE.get(flag)


def _option(flag: str, value: str) -> list[str]:
    if flag in ("--max-context", "--threads") and value in _AUTOMATIC:
        return []
    if flag == "--max-context" and (short := re.fullmatch(r"([0-9]{1,9})([kKmM])", value)):
        value = str(int(short[1]) * _MULTIPLES[short[2]])
    return [f"{flag}={value}"]
