"""What a tier holds and for how long. docs/retention.md describes the rules and the formats."""

from rorqual.store.catalog.catalog import Catalog, Entry

__all__ = ["Catalog", "Entry"]
