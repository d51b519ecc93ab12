"""Starting or joining Ray, so that it contacts nothing but its own nodes."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator

from rorqual.core.errors import StartupError
from rorqual.distributed.launch.orders import Connect
from rorqual.util.host import short_temporary_folder

_OBJECT_STORE_BYTES = 80 << 20  # The least that Ray accepts. No token or page goes through it.

# A local Ray shares its cores with the workers, and has no other node to keep up with.
_UNHURRIED = {
    "worker_niceness": 0,
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "memory_monitor_refresh_ms": 0,  # It would kill a worker for filling its KV cache.
    "task_events_report_interval_ms": 0,
    "raylet_report_resources_period_milliseconds": 1000,
}


@contextlib.contextmanager
def joined(connect: Connect) -> Iterator[None]:
    """Ray reads its settings as it is imported, so nothing may have imported it before."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_DEDUP_LOGS="0", RAY_COLOR_PREFIX="0")
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    if connect.address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On every system: loopback only.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=connect.token)
    import ray

    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        shared = {"namespace": connect.namespace, "logging_level": logging.ERROR}
        if connect.address is None:
            leave_out_services()
            folder = tempfile.mkdtemp(prefix="rorqual-", dir=short_temporary_folder())
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.callback(ray.shutdown)  # While its folder is still there.
            ray.init(
                "local",
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                _temp_dir=folder,
                _system_config=_UNHURRIED,
                **shared,
            )
        else:
            try:
                ray.init(connect.address, **shared)
            except Exception as error:  # It raises many kinds.
                reason = str(error).strip().partition("\n")[0]
                raise StartupError(f"cannot join Ray at {connect.address}: {reason}") from None
        yield


def leave_out_services() -> None:
    """Even with statistics and dashboard off, Ray's API server asks cloud metadata where it runs.

    Its monitor adds and removes nodes, and listens on a fixed port. `ray.init` always starts both.
    """
    from ray._private.node import Node

    for start in ("start_api_server", "start_monitor"):
        if not hasattr(Node, start):
            raise StartupError("this version of Ray is unknown: run `make install`")
        setattr(Node, start, lambda *_, **__: None)
