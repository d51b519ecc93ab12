"""These options, which several commands share, give a device's speed and cost, and prices."""

from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import Group, Parameter

from rorqual.core.errors import StartupError
from rorqual.server.metering.prices import V41_PRICES, Prices, PriceSheet
from rorqual.util.units import parse_amount, parse_size

if TYPE_CHECKING:
    from rorqual.tools.plan.profile import Profile


@Parameter(name="*", group=Group("Devices and prices", sort_key=2))
@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    bench: Path | None = None
    """What `rorqual bench MODEL --json` printed. By default, DeepSeek-V4.1's published speeds."""
    token_bytes: str | None = None
    """A token's KV, such as 890 or 128K. By default from --bench, or else V4.1's 890."""
    gpu_hour: str = "3"
    """What one device costs for an hour."""
    prices: str | None = None
    """HIT,MISS,OUT for a million tokens, or a price sheet. By default V4.1's: 0.003,0.15,0.60."""

    def profile(self) -> "Profile":
        from rorqual.tools.plan.profile import V41, measured_profile

        profile = measured_profile(self.bench) if self.bench else V41
        if self.token_bytes is None:
            return profile
        if not (size := parse_size("--token-bytes", self.token_bytes)):
            raise StartupError("--token-bytes must be at least 1")
        return profile.overridden("token_bytes", size)

    def read_prices(self) -> Prices:
        """Read --prices. Of a price sheet, only the prices outside its peak count."""
        if self.prices is None:
            return V41_PRICES
        return Prices(*map(float, astuple(read_sheet(self.prices).rates)))


def read_sheet(text: str) -> PriceSheet:
    if len(parts := text.split(",")) == 3:
        return PriceSheet.flat(parse_amount("--prices", part) for part in parts)
    if len(parts) > 1 or not text.strip("0123456789.$ "):
        raise StartupError(
            f"--prices takes HIT,MISS,OUT, such as 0.003,0.15,0.60, not {text!r:.40}"
        )
    return PriceSheet.read(Path(text))
