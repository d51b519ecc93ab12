"""The commands of the image, the KubeRay manifest and the Compose file, run as they are written."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
import yaml

from tests.distributed.containers import ROOT, Container, Image, Pod
from tests.distributed.networks import HUB, need_namespaces, raise_the_hub, run_on_a_hub
from tests.seaweedfs import environment, installed, running_seaweedfs
from tests.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

CLUSTER = next(yaml.safe_load_all((ROOT / "deploy" / "kuberay.yaml").read_text()))["spec"]
HEAD_SERVICE = "rorqual-head-svc.default.svc.cluster.local"
KEY = "test-key"
ASK = {"prompt": [5, 6, 7] * 70, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
# No limit tells a container here how little it may take, and there is no hub to download from.
HERE = {"RORQUAL_MEMORY": "64M", "HF_HUB_OFFLINE": "1", "OPENBLAS_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    need_namespaces(), installed("bubblewrap", "bwrap")
    return Image(tmp_path_factory.mktemp("image")).build()


def test_only_the_image_for_gpus_gets_a_c_compiler(tmp_path):
    def installs(**arguments):
        image = Image(tmp_path / str(len(arguments)))
        for folder in image.mounts.values():
            folder.mkdir(parents=True)
        noted = map(str.split, image.finish(**arguments))
        return {word for words in noted if words[:2] == ["apt-get", "install"] for word in words}

    need_namespaces(), installed("bubblewrap", "bwrap")
    assert installs(EXTRAS="fleet,s3,torch") >= {"gcc", "libc6-dev"}
    assert not installs()


def test_the_manifest_s_pods_serve_and_a_pod_s_hook_retires_its_worker(image, tiny_dense, tmp_path):
    installed("seaweedfs", "weed")
    on_a_hub(kuberay, image, tiny_dense, tmp_path)


def test_the_compose_file_s_server_keeps_its_cache_over_a_restart(image, tiny_dense, tmp_path):
    compose = [installed("compose", "docker-compose"), "--file", ROOT / "deploy" / "compose.yaml"]
    compose += ["--profile", "monitoring", "config", "--format", "json"]  # It needs no engine.
    env = {"HOME": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/none"}
    assert b"RORQUAL_API_KEY" in subprocess.run(compose, env=env, capture_output=True).stderr
    config = json.loads(subprocess.check_output(compose, env=env | {"RORQUAL_API_KEY": KEY}))
    volumes = [each for service in config["services"].values() for each in service["volumes"]]
    assert all(Path(each["source"]).is_file() for each in volumes if each["type"] == "bind")
    (tmp_path / "service.json").write_text(json.dumps(config["services"]["rorqual"]))
    on_a_hub(one_machine, image, tiny_dense, tmp_path)


def on_a_hub(scene, image, model, folder):
    module = "tests.distributed.test_containers"
    run_on_a_hub(module, folder / "log", scene.__name__, image.folder, model, folder)


def client_of(pod, port):
    url, headers = f"http://{pod.address}:{port}", {"Authorization": f"Bearer {KEY}"}
    return httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120)


def complete(client):
    return client.post("/v1/completions", json=ASK).raise_for_status().json()


def one_machine(stack, image, model, folder):
    service = json.loads((folder / "service.json").read_text())
    [volume], [port] = service["volumes"], service["ports"]
    (folder / "home").mkdir()
    volumes = {volume["target"]: folder / "home", f"{image.home}/{service['command'][2]}": model}
    env = HERE | {name: value for name, value in service["environment"].items() if value}
    answers = []
    for number in (1, 2):
        server = Container(pod := Pod(stack, folder, number), "rorqual", image, env, volumes)
        server.start(*service["command"])
        eventually(lambda: server.succeeds(*service["healthcheck"]["test"][1:]), 120)  # noqa: B023
        with client_of(pod, port["target"]) as client:
            answers.append(complete(client))
            assert client.get("/metrics", headers={"Authorization": ""}).status_code == 401
        assert server.stop() == 0
    assert answers[0]["choices"] == answers[1]["choices"]
    assert [each["usage"]["prompt_cache_hit_tokens"] > 190 for each in answers] == [False, True]


def ray_start(group, container):
    """Give the command that the operator writes into a group's first container."""
    limits = container["resources"]["limits"]
    params = {"block": "true", "num-cpus": limits["cpu"], "metrics-export-port": "8080"}
    params["memory"] = int(limits["memory"].removesuffix("Gi")) << 30
    params |= {"address": f"{HEAD_SERVICE}:6379"} if "groupName" in group else {"head": "true"}
    flags = [f"--{name}={value}" for name, value in (params | group["rayStartParams"]).items()]
    return ["/bin/bash", "-lc", "--", " ".join(["ray start", *flags]).replace("=true", "")]


class KubePod(Pod):
    """A group's pod, as the operator and the kubelet would start it."""

    def __init__(self, stack, folder, number, group, image, secrets, model):
        spec = group["template"]["spec"]
        hosts, shares = {HEAD_SERVICE: "10.0.1.2"}, spec.get("shareProcessNamespace", False)
        super().__init__(stack, folder, number, hosts, shares)
        for volume in spec["volumes"]:
            (place := self.folder / "volumes" / volume["name"]).mkdir(parents=True)
            for name, text in secrets.get(volume.get("secret", {}).get("secretName"), {}).items():
                (place / name).write_text(text)
        self.containers = []
        for each in spec["containers"]:
            env = HERE.copy()
            for source in each.get("envFrom", []):
                env |= secrets[source["secretRef"]["name"]]
            for variable in each.get("env", []):
                key = variable.get("valueFrom", {}).get("secretKeyRef")
                env[variable["name"]] = (
                    secrets[key["name"]][key["key"]] if key else variable["value"]
                )
            volumes = {
                mount["mountPath"]: self.folder / "volumes" / mount["name"]
                for mount in each["volumeMounts"]
            }
            container = Container(self, each["name"], image, env, volumes | model)
            container.start(*each.get("command", ray_start(group, each)), *each.get("args", []))
            self.containers.append((container, each))

    def passes(self, probe):
        return all(
            self._passes(c, spec[probe], spec) for c, spec in self.containers if probe in spec
        )

    def _passes(self, container, probe, spec):
        if not container.succeeds(*probe.get("exec", {}).get("command", ["true"])):
            return False
        with suppress(OSError, httpx.HTTPError):
            if tcp := probe.get("tcpSocket"):
                socket.create_connection((self.address, tcp["port"])).close()
            if get := probe.get("httpGet"):
                [port] = [each for each in spec["ports"] if each["name"] == get["port"]]
                url = f"http://{self.address}:{port['containerPort']}{get['path']}"
                httpx.get(url, trust_env=False).raise_for_status()
            return True
        return False


def kuberay(stack, image, model, folder):
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    (folder / "s3").mkdir()
    s3 = stack.enter_context(running_seaweedfs(folder / "s3", host=HUB, bucket="rorqual"))
    secrets = {
        "rorqual": environment(s3) | {"RAY_AUTH_TOKEN": "test-token", "RORQUAL_API_KEY": KEY},
        "rorqual-fleet": {"secret": os.urandom(32).hex()},
    }
    head_group = CLUSTER["headGroupSpec"]
    name = head_group["template"]["spec"]["containers"][1]["command"][2]
    common = image, secrets, {f"{image.home}/{name}": model}
    head = KubePod(stack, folder, 1, head_group, *common)
    # Workers wait for the head's service, which the gateway's readiness must not hold back.
    eventually(lambda: head.passes("livenessProbe"), 120)
    assert head_group["headService"]["spec"]["publishNotReadyAddresses"]
    assert not head.passes("readinessProbe")
    groups = [group for group in CLUSTER["workerGroupSpecs"] for _ in range(group["replicas"])]
    pods = [KubePod(stack, folder, n, group, *common) for n, group in enumerate(groups, 2)]
    for pod in (*pods, head):
        eventually(lambda: pod.passes("readinessProbe"), 180)  # noqa: B023

    def workers():
        return [each for each in client.get("/fleet").json()["workers"] if each["state"] == "ready"]

    client = stack.enter_context(client_of(head, 8000))
    roles = {pod.address: group["groupName"] for pod, group in zip(pods, groups, strict=True)}
    eventually(lambda: {each["host"]: each["role"] for each in workers()} == roles, 120)
    expected = complete(client)["choices"]

    before = {(each["host"], each["pid"]) for each in workers()}
    container, spec = pods[-1].containers[0]
    assert container.succeeds(*spec["lifecycle"]["preStop"]["exec"]["command"])
    gone = before - {(each["host"], each["pid"]) for each in workers()}
    assert [host for host, _ in gone] == [pods[-1].address]
    assert complete(client)["choices"] == expected
    assert head.containers[1][0].stop() == 0


if __name__ == "__main__":
    raise_the_hub()
    scene, image_folder, model_folder, scratch = sys.argv[1:]
    with ExitStack() as running:
        globals()[scene](running, Image(image_folder), Path(model_folder), Path(scratch))
