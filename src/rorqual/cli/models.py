"""`rorqual models`"""

import json as json_module
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from cyclopts import App

from rorqual.cli.options import ConfigFile
from rorqual.core.errors import RorqualError, StartupError
from rorqual.util import logs
from rorqual.util.units import format_size

if TYPE_CHECKING:
    from rorqual.models.inventory import LocalModel

models = App(name="models", help="Show, download and remove models and their packed weights.")


@models.command(name="list", sort_key=1)
def list_(*, json: bool = False, config: ConfigFile = None) -> None:
    """Show what is downloaded and packed, by model.

    Parameters
    ----------
    json
        Print JSON.
    """
    from rorqual.models.inventory import list_models

    found = list_models()
    rows, total = [{"name": each.name, **_usage(each)} for each in found], _usage(*found)
    if json:
        print(json_module.dumps({"models": rows, **total}, indent=2))
    elif not rows:
        print("No model is downloaded or packed.")
    else:
        width = max(len(each["name"]) for each in [*rows, {"name": "Model"}])
        line = f"{{:<{width}}}  {{:>10}}  {{:>10}}  {{}}".format
        print(line("Model", "Downloaded", "Packed", "Last used"))
        for row in rows:
            when = "in use" if row["in_use"] else (row["last_used"] or "-")[:10]
            print(line(row["name"], *_sizes(row), when))
        print(line("Total", *_sizes(total), "").rstrip())


@models.command(sort_key=2)
def pull(
    model: str,
    /,
    *,
    lora: str | None = None,
    draft: str | None = None,
    json: bool = False,
    config: ConfigFile = None,
) -> None:
    """Download a model, so that it then starts without a network.

    Parameters
    ----------
    model
        A name on the Hugging Face hub, such as OWNER/REPO or OWNER/REPO:Q4_K_M, or a URL there.
    lora
        An adapter to download too.
    draft
        A drafter to download too.
    json
        Print JSON.
    """
    from rorqual.loading import ModelFrontend
    from rorqual.models import load_model
    from rorqual.models.dspark import load_drafter

    logs.start()
    checkpoint = ModelFrontend.open(model).checkpoint
    load_drafter(draft)
    load_model(checkpoint, lora)
    assert checkpoint.source
    name, path = checkpoint.exact_name, checkpoint.source.folder / (checkpoint.source.gguf or "")
    print(json_module.dumps({"name": name, "path": str(path)}) if json else f"{name} is at {path}")


@models.command(sort_key=3)
def rm(*names: str, packed: bool = False, json: bool = False, config: ConfigFile = None) -> None:
    """Delete models' downloads and packed weights. Your own files are never deleted.

    Parameters
    ----------
    names
        As `rorqual models list` shows them, or as they were served.
    packed
        Delete only the packed weights, and keep the downloads, which other programs may use.
    json
        Print JSON.
    """
    from rorqual.models import inventory

    if not names:
        raise StartupError("name the models to remove; `rorqual models list` shows them")
    listed, rows = inventory.list_models(), []
    for model in [inventory.find_model(name, listed) for name in names]:
        try:
            freed = inventory.remove_packed(model)
            downloaded = 0 if packed else inventory.remove_downloads(model)
        except OSError as error:
            raise RorqualError(f"cannot remove {error.filename}: {error.strerror}") from None
        rows.append({"name": model.name, "downloaded_bytes": downloaded, "packed_bytes": freed})
        if not json:
            sizes = f"{format_size(downloaded)} downloaded and {format_size(freed)} packed"
            print(f"{model.name}: freed {sizes}")
    if json:
        print(json_module.dumps({"removed": rows}, indent=2))


def _usage(*found: "LocalModel") -> dict[str, Any]:
    """Add up some models' files. One that several share counts once."""
    blobs = {path: size for model in found for path, size in model.blobs.items()}
    packed = {file.path: file for model in found for file in model.packed}.values()
    last = max((file.last_used for file in packed), default=None)
    return {
        "downloaded_bytes": sum(blobs.values()),
        "packed_bytes": sum(file.size for file in packed),
        "last_used": last and datetime.fromtimestamp(last, UTC).isoformat(timespec="seconds"),
        "in_use": any(file.in_use for file in packed),
    }


def _sizes(row: dict[str, Any]) -> list[str]:
    sizes = (row["downloaded_bytes"], row["packed_bytes"])
    return [format_size(size) if size else "-" for size in sizes]
