"""One worker's speed and room: the built-in figures for DeepSeek-V4.1, or a machine's own."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from rorqual.core.errors import StartupError
from rorqual.engine.cost import CostModel
from rorqual.engine.loop import STEP_SECONDS
from rorqual.util.files import read_text


class Losses(NamedTuple):
    """How much slower a fleet is than `rorqual bench`, which times one engine alone."""

    prompts: float = 1  # Arithmetic takes so many times as long,
    streams: float = 1  # and so does reading memory, which workers and the front end share.
    overhead: float = 0  # Seconds.


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    name: str
    prefill_rate: float  # Tokens a second, for plans. Simulations use the times that follow.
    decode_rate: float
    # Seconds.
    step: float  # Any step takes this.
    row: float  # A further token in a large step,
    early_row: float  # and in a small one, where reading the weights may hide it.
    pair: float  # A token attends to another.
    key: float  # A chunk fetches an earlier token's KV.
    read: float  # A token is sampled.
    overhead: float = 0  # A request spends this outside the engines, before its first token.

    token_bytes: float
    memory: int  # Bytes of KV.
    link: float  # Bytes a second from the store, or from another worker.
    page_tokens: int
    step_tokens: int
    streams: int

    def overridden(self, field: str, value: Any) -> "Profile":
        """Take one figure from an option, and say so in the name that reports show."""
        name = f"{self.name}, --{field.replace('_', '-')} as given"
        return replace(self, name=name, **{field: value})

    def slowed(self, losses: Losses) -> "Profile":
        prompts = {name: getattr(self, name) * losses.prompts for name in ("row", "pair")}
        streams = {
            n: getattr(self, n) * losses.streams for n in ("step", "early_row", "key", "read")
        }
        return replace(self, overhead=losses.overhead, **prompts, **streams)

    def cost(self) -> CostModel:
        rows = self.early_row, self.row
        return CostModel.known(self.step, *rows, self.pair, self.key, self.read)


def _v41() -> Profile:
    """Give a profile with DeepSeek's rates and mean context, and an assumed division of time."""
    prefill_rate, decode_rate, stream_rate, context = 60_000, 14_000, 230, 77_000
    step, attention_share = 0.002, 0.2
    token = working_share(step) / prefill_rate
    stream = (1 / stream_rate - step) / (decode_rate / stream_rate)
    row = token * (1 - attention_share)
    return Profile(
        name="DeepSeek-V4.1 (built in: its publisher's speeds, not measured here)",
        prefill_rate=prefill_rate,
        decode_rate=decode_rate,
        step=step + row,
        row=row,
        early_row=row,
        pair=token * attention_share / context,
        key=(stream - token) * attention_share / context,
        read=(stream - token) * (1 - attention_share),
        token_bytes=890,
        memory=128 << 30,
        link=40e9,
        page_tokens=128,
        step_tokens=32_768,
        streams=64,
    )


def working_share(step: float) -> float:
    """Give the share of a full step's time that the scheduler gives to tokens."""
    return max(1 - step / STEP_SECONDS, 2 / 3)


V41 = _v41()

_LOCAL_LINK = 1e9  # Assumed, since `rorqual bench` times no transfer.
_Size = Annotated[int, msgspec.Meta(gt=0, le=2**60)]


class _Result(msgspec.Struct):
    tokens_per_second: Annotated[float, msgspec.Meta(ge=1e-6, le=1e12)]


@dataclass(frozen=True)
class Capacity:
    """What an engine held and took on at once, as `rorqual bench` reports it."""

    kv_bytes: _Size
    kv_tokens: _Size
    page_tokens: _Size
    step_tokens: _Size
    streams: _Size


class _BenchReport(msgspec.Struct):
    model: str
    workloads: dict[str, _Result]
    room: Capacity


def measured_profile(path: Path) -> Profile:
    """Read `rorqual bench MODEL --json`. Without its 4k workloads, context costs nothing."""
    try:
        report = msgspec.json.decode(read_text(path), type=_BenchReport)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise StartupError(f"{path} is no result of `rorqual bench --json`: {error}") from None
    speeds = {name: each.tokens_per_second for name, each in report.workloads.items()}
    if missing := [name for name in ("prefill", "decode") if name not in speeds]:
        raise StartupError(f"{path} lacks the workload {missing[0]}")

    # The numbers are each workload's mean context.
    alone = 1 / speeds["decode"]
    context = max(1 / speeds.get("decode-4k", speeds["decode"]) - alone, 0) / (4128 - 72)
    together = 8 / speeds.get("8-streams", speeds["decode"]) - 8 * 48 * context
    alone = max(alone - 72 * context, alone / 2)
    stream = min(max(together - alone, 0) / 7, alone)
    share = working_share(alone)
    short, long = share / speeds["prefill"], share / speeds.get("prefill-4k", speeds["prefill"])
    pair = min(max(long - short, 0) / (2048 - 256), short / 512)
    row = short - 256 * pair
    read = max(stream - row, 0)
    return Profile(
        name=f"{report.model} (measured)",
        prefill_rate=speeds["prefill"],
        decode_rate=max(speeds["decode"], speeds.get("8-streams", 0)),
        step=alone - read,
        row=row,
        early_row=stream - read,
        pair=pair,
        key=max(context - pair, 0),
        read=read,
        token_bytes=report.room.kv_bytes / report.room.kv_tokens,
        memory=report.room.kv_bytes,
        link=_LOCAL_LINK,
        page_tokens=report.room.page_tokens,
        step_tokens=report.room.step_tokens,
        streams=report.room.streams,
    )
