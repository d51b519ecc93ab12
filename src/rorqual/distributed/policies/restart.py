"""When a worker or a rank is given up, and when it is started again."""

import math
from dataclasses import dataclass
from typing import Literal

from rorqual.distributed.spec import WorkerStatus


@dataclass(frozen=True, slots=True, kw_only=True)
class RestartPolicy:
    """The deadlines, in seconds, by which a fleet restarts workers and a group restarts ranks.

    What has died is started again at once; a group then leaves out the ranks that were at fault.
    What cannot start is tried again, whole, after `retry_seconds`.
    """

    retry_seconds: float = 30
    lost_seconds: float = 15  # For a worker that has fallen silent to answer again.
    mute_seconds: float = 120  # For the launcher to have any word of a worker.
    answer_seconds: float = 5  # For a rank to acknowledge that it must stop.
    flush_seconds: float = 60  # For a process that is stopping to write its store.
    # For a group to restart. Its first start has no deadline, since that may fetch the weights.
    reload_seconds: float = 600

    def remedy(self, status: WorkerStatus, seconds: float) -> Literal["restart", "replace"] | None:
        """Decide about a worker that has had this status, and has not answered, for so long."""
        if status == WorkerStatus():  # It may be frozen, or bound to a node that never comes.
            return "replace" if seconds > self.mute_seconds else None
        loading = math.inf if status.address is None else self.lost_seconds
        return "restart" if seconds > (self.retry_seconds if status.fault else loading) else None
