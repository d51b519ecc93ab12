"""The dashboard's queries, put to a real Prometheus that scrapes real servers."""

import json
import re
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml

from tests.distributed.processes import rorqual, started
from tests.seaweedfs import free_ports, installed
from tests.waiting import eventually

pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"
DASHBOARD = json.loads((DEPLOY / "dashboard.json").read_text())
KEY = "test-key"


def start_prometheus(stack, folder, servers):
    """Run it with the shipped configuration, but for the addresses and the interval."""
    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    [job] = config["scrape_configs"]
    del job["dns_sd_configs"]
    targets = [each.url.removeprefix("http://") for each in servers]
    job |= {"static_configs": [{"targets": targets}], "scrape_interval": "500ms"}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / "api-key").write_text(KEY)
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [installed("prometheus", "prometheus"), f"--web.listen-address={address}"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    stack.enter_context(started(command, log := folder / "prometheus.log", cwd=folder))
    eventually(lambda: "ready to receive web requests" in log.read_text())
    return stack.enter_context(httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False))


def converse(server, model, number):
    """Send turns that hit the cache, lose tokens by an edit, and have drafts."""
    server.http.headers["Authorization"] = f"Bearer {KEY}"
    settings = {"model": model, "max_tokens": 40, "temperature": 0, "logit_bias": {"97": 99}}
    for said in ("krill", "krill", "squid"):
        texts = [f"Talk {number}. " + "whale " * 30, "Yes.", f"{said} " * 30, "No.", "Why?"]
        turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
        server.post("/v1/chat/completions", {"messages": turns, **settings})


def test_every_query_has_an_answer_with_the_labels_of_its_legend(tiny_dense, tmp_path):
    def series(query, model):
        query = query.replace("$__rate_interval", "1m").replace("$model", model)
        answer = prometheus.get("/query", params={"query": query}).json()
        assert answer["status"] == "success", answer
        return [each["metric"] for each in answer["data"]["result"] if each["value"][1] != "NaN"]

    def unanswered(model, panels):
        """`model` is a pattern. A server of one model has no such label, which "" matches."""

        def is_answered(target):
            labels = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
            return any(labels <= each.keys() for each in series(target["expr"], model))

        return [t["expr"] for panel in panels for t in panel["targets"] if not is_answered(t)]

    tables = (f'[models.{name}]\nmodel = "{tiny_dense}"\nall = 1\n' for name in "ab")
    (config := tmp_path / "models.toml").write_text("".join(tables))
    options = ["--memory", "16M", "--threads", 1, "--api-key", KEY]
    _, variable = DASHBOARD["templating"]["list"]
    panels = DASHBOARD["panels"]
    of_one_server = [each for each in panels if "fleet" not in each["title"]]
    with ExitStack() as stack:
        one = stack.enter_context(rorqual(tmp_path / "log", "serve", tiny_dense, *options))
        fleet = stack.enter_context(
            rorqual(tmp_path / "log", "fleet", "--config", config, *options)
        )
        prometheus = start_prometheus(stack, tmp_path, [one, fleet])
        eventually(lambda: len(series("up == 1", "")) == 2)
        for number in range(20):  # A rate needs two scrapes, with requests between them.
            converse(one, "any", number), converse(fleet, "a", number)
            scrapes = f"count_over_time(up[1h]) > {2 * number + 2}"
            eventually(lambda: len(series(scrapes, "")) == 2)  # noqa: B023
            if not (missing := unanswered("", of_one_server) + unanswered("a", panels)):
                break
        assert not missing
        assert not unanswered(variable["allValue"], panels)
        # The choice of a model narrows every panel that does not say otherwise.
        narrowed = [each for each in panels if "of all models" not in each["title"]]
        assert len(unanswered("none", narrowed)) == sum(len(each["targets"]) for each in narrowed)
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert {each.get(label) for each in series(metric, "")} == {None, "a", "b"}
