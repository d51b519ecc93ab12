"""Places that hold immutable objects by name. They know nothing of what the objects mean."""

from rorqual.core.errors import StartupError
from rorqual.store.tiers.directory import DirectoryTier
from rorqual.store.tiers.tier import Listed, Tier
from rorqual.util.host import cache_folder

__all__ = ["Listed", "Tier", "default_location", "open_tier"]


def default_location() -> str:
    return str(cache_folder() / "store")


def open_tier(location: str) -> Tier:
    """Open a folder or an s3:// URL. Nothing is contacted or created yet."""
    if location.startswith("s3://"):
        try:
            from rorqual.store.tiers.s3 import S3Tier
        except ModuleNotFoundError:
            raise StartupError("an S3 store needs the extra: install rorqual with [s3]") from None
        return S3Tier(location)
    if not location or "://" in location:
        raise StartupError(f"store must be a folder, s3://BUCKET/PREFIX or none, not {location!r}")
    return DirectoryTier(location)
