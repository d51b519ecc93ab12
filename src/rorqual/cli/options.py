"""The options of the commands. Their docstrings are the text of --help."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from rorqual.core.errors import RequestError, StartupError
from rorqual.core.options import (
    BackendName,
    EngineOptions,
    FleetLayout,
    Isa,
    KvFormat,
    LogLevel,
    Replay,
    WeightFormat,
)
from rorqual.core.request import Sampling
from rorqual.util.units import parse_duration, parse_size

_ENGINE = EngineOptions()
MODEL_GROUP = Group("Model", sort_key=2)

ConfigFile = Annotated[Path | None, Parameter(help="A TOML file of options.")]
Repeatable = Annotated[list[str] | None, Parameter(consume_multiple=False)]


@Parameter(name="*", group=MODEL_GROUP)
@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    backend: BackendName = _ENGINE.backend
    """What computes the model: our CPU kernels, or PyTorch and Triton."""
    device: str | None = None
    """For torch: cuda, cuda:1, mps, npu or cpu. By default the machine's accelerator, if any."""
    threads: int | None = None
    """Compute threads of the server, or of each worker of a fleet; its ranks share them. By
    default, the cores that it may use."""
    isa: Isa | None = None
    """The kernels' instruction set. By default, the best that this CPU has."""
    weights: WeightFormat | None = None
    """Quantise the weights to 8 or 4 bits, or keep them as stored. By default q8, but a GGUF file
    stays as stored."""
    lora: str | None = None
    """A PEFT adapter's folder or name on the hub, which is merged into the weights."""
    kv: KvFormat | None = _ENGINE.kv
    """The KV cache's format: 16-bit keys and 8-bit values, 8 bits for both, or 16-bit floats. By
    default k16v8, but f16 with float weights and on the torch back end."""
    memory: str | None = None
    """KV held in memory by the server, or by each worker of a fleet, such as 512M or 20G; its
    ranks share it, and so do a server's several models. By default, a share of what is free."""
    max_context: int | None = None
    """Most tokens in a prompt and its reply. By default the model's, as far as memory allows."""
    draft: str | None = None
    """Where drafts come from: off, lookup, a .json file of mined phrases, or a drafter's folder or
    name on the hub. They change no reply. By default the model's own drafter, or else lookup."""
    replay: Replay | None = None
    """For DeepSeek-V4.1: run the decoder on a prompt's last window only (its default), also rebuild
    windows approximately after a hit, or neither."""
    pipeline_parallel: int = _ENGINE.pipeline_parallel
    """Processes that each hold a run of a model's layers, and share its threads and memory."""
    expert_parallel: int = _ENGINE.expert_parallel
    """Processes that share a model's experts, and its threads and memory."""
    redundant_experts: int = _ENGINE.redundant_experts
    """With several of those, further copies of busy experts in each layer."""
    rebalance_steps: int = _ENGINE.rebalance_steps
    """Steps over which the experts' load is counted before they are placed anew. 0 is never."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the model's chat template."""
    reasoning_budget: int | None = None
    """Most tokens of reasoning in a reply whose request sets no budget. By default, no limit."""
    disable_rule: Repeatable = None
    """Switch off a rule that keeps prefixes stable: billing, tool-order, schema-order,
    system-in-place, replay or date. Repeat it for several."""

    def for_engine(self, max_queue: int) -> EngineOptions:
        """Give the engine every option that it has a field of the same name for."""
        shared = {name: value for name, value in vars(self).items() if hasattr(_ENGINE, name)}
        memory = None if self.memory is None else parse_size("memory", self.memory)
        shared.update(memory=memory, max_queue=max_queue)
        return EngineOptions(**shared)


@Parameter(name="*", group=Group("Store", sort_key=3))
@dataclass(frozen=True, kw_only=True)
class StoreFlags:
    store: Repeatable = None
    """Where KV outlives the process: a folder, s3://BUCKET/PREFIX or none. Repeat it for several,
    nearest first. By default, the user's cache folder."""
    store_size: Repeatable = None
    """Such as 20G: one for all stores, or one for each."""
    retention: str = "3d"
    """How long unused KV is kept, such as 90s, 30m, 12h or 3d."""
    store_writes: str | None = None
    """Most bytes written to each store in a day, such as 200G. By default, no limit."""
    store_key: Path | None = None
    """A file of 32 or more secret bytes, with which records are encrypted."""


@Parameter(name="*", group=Group("Server", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = 8000
    """The port to listen on; 0 takes a free one."""
    served_model_name: str | None = None
    """The only model's name in answers and in /v1/models. By default, MODEL."""
    default_model: str | None = None
    """Of several models, the one that serves requests which name none of them. By default, those
    are refused."""
    log_level: LogLevel = "info"
    """The least level that is logged. Above info, only requests that meet a fault get a line."""
    max_queue: int = _ENGINE.max_queue
    """Requests that may wait for their first token."""
    image_host: Repeatable = None
    """A host from which image URLs may be fetched, such as example.com, *.example.com or
    10.0.0.5:8080. Repeat it for several. By default, none."""
    tls_cert: Path | None = None
    """A PEM certificate chain, to serve HTTPS."""
    tls_key: Path | None = None
    """Its private key, unless the certificate's file holds that too."""
    prices: str | None = None
    """HIT,MISS,OUT for a million tokens, or a price sheet, for what the status page says that hits
    have saved. By default, DeepSeek-V4.1's."""
    trace_log: Path | None = None
    """A file to which each request's time, lengths and keyed block ids are added, for
    `rorqual plan` and `rorqual simulate`. It holds no text."""


@Parameter(name="*", group=Group("Sampling, where a request does not set it", sort_key=5))
@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    temperature: float | None = None
    """0 takes the likeliest token. By default the model's, else 1."""
    top_k: int | None = None
    """0 keeps all tokens. By default the model's, else 0."""
    top_p: float | None = None
    """By default the model's, else 1."""
    min_p: float | None = None
    """By default the model's, else 0."""
    repetition_penalty: float | None = None
    """Over prompt and reply. By default the model's, else 1."""
    presence_penalty: float | None = None
    """-2 to 2, over the reply. By default 0."""
    frequency_penalty: float | None = None
    """The same, for each time that a token has come."""

    def checked(self) -> dict[str, float]:
        """Give those that are set, by name."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        if self.top_k == -1:  # As in a request.
            given["top_k"] = 0
        try:
            Sampling(**given)
        except RequestError as error:
            raise StartupError(str(error).replace("_", "-")) from None
        return given


@Parameter(name="*", group=Group("Fleet", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class FleetOptions:
    prefill: int = 0
    """Workers that compute prompts."""
    decode: int = 0
    """Workers that write replies."""
    encode: int = 0
    """Workers that encode images."""
    all: int = 0
    """Workers that do all of it. With no workers of any role, this gateway joins another's."""
    max_prefill: int | None = None
    """Add prefill workers under load, up to this many."""
    max_decode: int | None = None
    """The same for decode workers."""
    max_encode: int | None = None
    """The same for encode workers."""
    max_all: int | None = None
    """The same for workers that do all of it."""
    prefill_expert_parallel: int | None = None
    """Ranks that share the experts in each prefill worker. By default, as --expert-parallel."""
    decode_expert_parallel: int | None = None
    """The same for decode workers."""
    ray_address: str | None = None
    """The HOST:PORT of a Ray cluster's head, or auto. By default, workers run on this machine."""
    fleet_name: str = "rorqual"
    """Tells fleets apart that share a cluster or an index."""
    fleet_secret: Path | None = None
    """A file of 32 or more secret bytes, at the same path on every node. By default, one is made in
    the user's state folder."""
    index: str | None = None
    """A Valkey that gateways share, such as valkey://HOST:6379. One gateway needs none."""
    max_wait: str = "2m"
    """Refuse a prompt that would wait longer than this to be begun."""
    drain: str = "1m"
    """How long a retiring worker goes on with its requests, before it hands them over."""
    keep_workers: bool = False
    """Leave the workers running on the cluster when this gateway stops."""

    def layout(self) -> FleetLayout:
        workers = {}
        for role in ("encode", "prefill", "decode", "all"):
            least, most = getattr(self, role), getattr(self, f"max_{role}")
            if least < 0:
                raise StartupError(f"{role} must be 0 or more, not {least}")
            if most is not None and not 1 <= least <= most:
                raise StartupError(f"max-{role} is {most}, so {role} must be from 1 to that")
            if least:
                workers[role] = (least, most or least)
        sizes = {"prefill": self.prefill_expert_parallel, "decode": self.decode_expert_parallel}
        return FleetLayout(
            world_sizes={role: size for role, size in sizes.items() if size is not None},
            workers=workers,
            name=self.fleet_name,
            ray_address=self.ray_address,
            index=self.index,
            secret_file=self.fleet_secret,
            max_wait=parse_duration("max-wait", self.max_wait),
            drain_seconds=parse_duration("drain", self.drain),
            keep_workers=self.keep_workers,
        )


@Parameter(name="*", group=Group("Access", sort_key=4))
@dataclass(frozen=True, kw_only=True)
class AccessOptions:
    api_key: Repeatable = None
    """A key that clients must send. Repeat it for several; each is a tenant with its own cache."""
    keys: Path | None = None
    """A file of keys, which `rorqual keys` writes."""
    allow_anonymous: bool = False
    """Without keys, listen beyond loopback all the same: whoever can reach the port may use it."""
    allow_host: Repeatable = None
    """Without keys, a further name to accept in Host and Origin headers, such as a proxy's."""
    allow_origin: Repeatable = None
    """An origin whose pages may call from a browser, such as https://app.example.com, or with keys
    `*` for any. Repeat it for several. Pages on loopback always may."""
    max_concurrent: int | None = None
    """Requests that a key may run at once, unless it has a limit of its own. By default, any."""
    usage: Path | None = None
    """The file that counts each key's tokens, or none. With keys, by default in the user's state
    folder."""

    @property
    def has_keys(self) -> bool:
        return bool(self.api_key or self.keys)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class UsageOptions:
    usage: Path | None = None
    """The usage file, as given to `rorqual serve`. By default, in the user's state folder."""
    prices: Path | None = None
    """A price sheet, to show what the tokens cost."""


@Parameter(name="*", group=Group("Chat", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    url: str | None = None
    """A running server to talk to, in place of MODEL."""
    served_model: str | None = None
    """Which of that server's models to talk to, if it has several."""
    api_key: Repeatable = None
    """The key to send to that server. Of several, the first."""
    system: str | None = None
    """A system message."""
    temperature: float | None = None
    """0 takes the likeliest token. By default, the model's."""
    max_tokens: int | None = None
    """Most tokens in a reply."""
    seed: int | None = None
    """Makes the replies repeatable."""
