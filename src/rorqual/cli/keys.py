"""`rorqual keys`"""

import json
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import App, Parameter

from rorqual.access.key import Key, digest, now
from rorqual.cli.options import ConfigFile, Repeatable
from rorqual.errors import StartupError
from rorqual.request import DEFAULT_TENANT

if TYPE_CHECKING:
    from rorqual.access.file import KeyFile

keys = App(name="keys", help="Manage API keys. A running server follows at once.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class KeysOptions:
    keys: Path | None = None
    """The keys file, as given to `rorqual serve`."""
    json: bool = False
    """Print JSON."""
    config: ConfigFile = None

    def file(self) -> "KeyFile":
        from rorqual.access.file import KeyFile

        if self.keys is None:
            raise StartupError("name the keys file with --keys FILE or RORQUAL_KEYS")
        return KeyFile(self.keys)


_DEFAULTS = KeysOptions()


@keys.command(sort_key=1)
def add(
    name: str,
    /,
    *,
    tenant: str | None = None,
    retention: str | None = None,
    options: KeysOptions = _DEFAULTS,
) -> None:
    """Make a key and show it, this once.

    Parameters
    ----------
    name
        What to call the key.
    tenant
        Keys of one tenant share a cache. By default, a new tenant with the key's name.
    retention
        How long this key's unused KV is kept, such as 12h; 0 stores none. By default, the server's.
    """
    key, secret = Key.generate(name, name if tenant is None else tenant, retention)
    with options.file().edit(create=True) as filed:
        if namesake := next((each for each in filed if each.name == name), None):
            raise StartupError(
                f"a {'revoked ' * (namesake.revoked is not None)}key is named {name} already; "
                f"choose another name, with --tenant {namesake.tenant} to share its cache"
            )
        if tenant is None and name in (DEFAULT_TENANT, *(each.tenant for each in filed)):
            raise StartupError(
                f"there is a tenant {name} already; choose another name, "
                f"or give --tenant {name} to share its cache"
            )
        filed.append(key)
    if options.json:
        print(json.dumps(_public(key) | {"key": secret}, indent=1))
    else:
        print(f"Added {name} for tenant {key.tenant}. It is shown only now:", file=sys.stderr)
        print(secret)


@keys.command(name="list", sort_key=2)
def list_(*, api_key: Repeatable = None, options: KeysOptions = _DEFAULTS) -> None:
    """Show the keys' names and tenants.

    Parameters
    ----------
    api_key
        A key as given to `rorqual serve`, to learn its tenant's name.
    """
    found = [Key.from_secret(secret) for secret in api_key or ()]
    if options.keys or not found:
        found += options.file().read()
    if options.json:
        print(json.dumps({"keys": list(map(_public, found))}, indent=1))
        return
    rows = [["NAME", "TENANT", "RETENTION", "CREATED", "REVOKED"]]
    rows += [[value or "-" for value in _public(key).values()] for key in found]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


@keys.command(sort_key=3)
def revoke(name: str, /, *, options: KeysOptions = _DEFAULTS) -> None:
    """End a key for good. Its tenant's cache stays until it expires or is purged.

    Parameters
    ----------
    name
        The key's name, or the key itself.
    """
    file, sha256 = options.file(), digest(name)
    with file.edit() as filed:
        key = next((each for each in filed if each.name == name or each.sha256 == sha256), None)
        if not key:  # What was typed may be a secret, so it is not repeated.
            raise StartupError(f"{file.path} has no such key; `rorqual keys list` shows the names")
        filed[filed.index(key)] = revoked = replace(key, revoked=key.revoked or now())
    if options.json:
        print(json.dumps(_public(revoked), indent=1))
    else:
        print(f"Revoked {key.name} of tenant {key.tenant}.")


def _public(key: Key) -> dict[str, str | None]:
    return {field: value for field, value in asdict(key).items() if field != "sha256"}
