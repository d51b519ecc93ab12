"""Two machines, as network namespaces on a hub that has S3 and Valkey and no way out."""

import itertools
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.distributed.networks import HUB, plug_in, raise_the_hub, run_on_a_hub
from tests.distributed.processes import RAY, ray_head, ray_node, rorqual, started, valkey
from tests.seaweedfs import environment, installed, running_seaweedfs
from tests.server.sdks import Chat, user
from tests.waiting import eventually


@pytest.mark.slow
def test_they_serve_one_conversation_in_turn_and_hit_each_other_s_cache(tiny_dense, tmp_path):
    installed("valkey", "valkey-server"), installed("seaweedfs", "weed")
    run_on_a_hub("tests.distributed.test_two_nodes", tmp_path / "log", tiny_dense, tmp_path)


class Node:
    """With a disk of its own."""

    def __init__(self, stack, folder, number, s3):
        self.folder, self.address = folder / f"node{number}", f"10.0.{number}.2"
        self.folder.mkdir()
        self.env = environment(s3) | RAY
        self.env |= {"RORQUAL_CACHE": str(self.folder), "XDG_STATE_HOME": str(self.folder)}
        sleeper = ["unshare", "--net", "sleep", "infinity"]
        holder = stack.enter_context(started(sleeper, self.folder / "log"))
        eventually(lambda: psutil.Process(holder.pid).name() == "sleep")
        self.within = ["nsenter", "--target", str(holder.pid), "--net"]
        plug_in(holder.pid, number)

    def fleet(self, *options):
        listening = ["--host", self.address, "--allow-anonymous"]
        log = self.folder / "log"
        return rorqual(log, "fleet", *options, *listening, env=self.env, within=self.within)


def converse(gateways, salt, settle=lambda gateway: None):
    history, answers = [], []
    for number, gateway in enumerate(gateways * 2):
        history.append(user(f"Turn {number}: " + "krill " * 15))
        with Chat(gateway.url) as chat:
            extra = {"seed": 1, "ignore_eos": True, "cache_salt": salt, "logprobs": True}
            answers.append(chat.ask(*history, max_tokens=40, extra=extra))
        history.append(answers[-1])
        settle(gateway)
    for last, answer in itertools.pairwise(answers):
        assert answer.cached_tokens > last.prompt_tokens + last.output_tokens - 2 * 32
    return [each.raw.choices[0].logprobs for each in answers]


def apart(nodes, options):
    """Each is a local fleet, and no packet passes between them."""

    computed = Counter()

    def settle(gateway):
        """Pages are active until they are written. A report may be from before the turn."""

        def written():
            [now] = gateway.workers()
            is_idle = not (now["running"] or now["kv_bytes_active"])
            return is_idle and now["computed_tokens"] > computed[gateway] and now

        computed[gateway] = eventually(written)["computed_tokens"]

    with nodes[0].fleet(*options, "--all", 1) as one, nodes[1].fleet(*options, "--all", 1) as other:
        replies = converse([one, other], "apart", settle)
        for gateway in (one, other):
            assert gateway.metric("rorqual_store_hit_tokens_total", tier="s3") > 0
        return replies


def together(nodes, options, secret):
    """One cluster, with prefill on one node and decode on the other."""
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    first, second = nodes

    def how(node, role):
        resources = ["--num-cpus", 1, "--resources", f'{{"rorqual-{role}": 1}}']
        return resources, {"env": node.env, "within": node.within}

    with ExitStack() as stack:
        resources, where = how(first, "prefill")
        head, _ = stack.enter_context(
            ray_head(first.folder, *resources, host=first.address, **where)
        )
        resources, where = how(second, "decode")
        joining = ["--address", head, "--node-ip-address", second.address]
        stack.enter_context(ray_node(second.folder, *joining, *resources, **where))
        options = [*options, "--ray-address", head, "--fleet-secret", secret]
        one = stack.enter_context(first.fleet(*options, "--prefill", 1, "--decode", 1))
        other = stack.enter_context(second.fleet(*options))
        replies = converse([one, other], "together")
        hosts = {each["role"]: each["host"] for each in other.workers()}
        assert hosts == {"prefill": first.address, "decode": second.address}
        eventually(lambda: other.workers("decode")[0]["received_tokens"])
        return replies


def on_the_hub(model, folder):
    raise_the_hub()
    (secret := folder / "secret").write_text("a secret for the tests of two nodes")
    with ExitStack() as stack:
        (folder / "s3").mkdir()
        s3 = stack.enter_context(running_seaweedfs(folder / "s3", host=HUB))
        index = stack.enter_context(valkey(folder, host=HUB))
        nodes = [Node(stack, folder, number, s3) for number in (1, 2)]
        options = [model, "--memory", "64M", "--store", "s3://store/kv", "--index", index]
        with rorqual(folder / "one.log", "serve", model, "--store", "none") as single:
            expected = converse([single, single], "alone")
        assert apart(nodes, options) == expected
        assert together(nodes, options, secret) == expected


if __name__ == "__main__":
    on_the_hub(sys.argv[1], Path(sys.argv[2]))
