"""The manual names every option and metric, and its links lead somewhere."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from rorqual.cli import app
from rorqual.core.service import ExpertStats, ServiceStats, WorkerStats
from rorqual.server.metrics import Metrics
from rorqual.server.registry.model import ModelStatus
from rorqual.server.registry.registry import ModelRegistry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def options_of(command):
    if command.default_command:
        arguments = command.assemble_argument_collection()
        yield from (each.name for each in arguments if each.show and each.name.startswith("--"))
    for name in command:
        if not name.startswith("-"):
            yield from options_of(command[name])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_every_command_and_option_is_described():
    reference = (ROOT / "docs" / "options.md").read_text()
    assert [name for name in app if name[0] != "-" and f"| `rorqual {name}" not in reference] == []
    options = set(options_of(app))
    assert len(options) > 80
    assert options - set(re.findall(r"--[a-z-]+", MANUAL)) == set()


def test_every_metric_is_described():
    worker = WorkerStats(name="", role="all", state="ready")
    stats = ServiceStats(workers=(worker,), experts=ExpertStats(ranks=2))
    status = ModelStatus(state="loaded", info=None, stats=stats)
    models = ModelRegistry(
        [SimpleNamespace(name=name, status=lambda: status) for name in "ab"], None
    )
    names = re.findall(r"# TYPE rorqual_(\w+)", Metrics(models).render().decode())
    short = {re.sub("^(store|expert)_", "", name) for name in names if "_created" not in name}
    assert len(short) > 30
    assert short - set(re.findall(r"`(\w+)", MANUAL)) == set()
