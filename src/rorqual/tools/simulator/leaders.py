"""As in the gateway, a request waits for one that is already computing its prefix."""

from bisect import bisect_left
from collections import defaultdict

from rorqual.distributed.policies.decode import SHORT_SUFFIX
from rorqual.tools.simulator.sequence import SimulatedRequest


class Leaders:
    def __init__(self, block_tokens: int) -> None:
        self._block = block_tokens
        self._coming: dict[int, dict[int, SimulatedRequest]] = defaultdict(
            dict
        )  # By space, and then block.
        self._led: dict[
            SimulatedRequest, tuple[list[int], list[SimulatedRequest]]
        ] = {}  # Its blocks and its followers.

    def holds_back(self, request: SimulatedRequest, found: int) -> bool:
        """If not, the call leads for all that follows the tokens that were found."""
        coming, first = self._coming[request.arrival.space], found // self._block
        missing = request.blocks[first : request.arrival.input_tokens // self._block]
        if missing and (leader := coming.get(missing[0])):
            shared = bisect_left(missing, True, key=lambda block: coming.get(block) is not leader)
            if shared * self._block > SHORT_SUFFIX:
                request.found = (first + shared) * self._block
                self._led[leader][1].append(request)
                return True
        self._led[request] = (
            [each for each in missing if coming.setdefault(each, request) is request],
            [],
        )
        return False

    def released(self, leader: SimulatedRequest, done: int) -> list[SimulatedRequest]:
        """Those that need no more than these tokens of the leader's prompt."""
        blocks, followers = self._led.get(leader, ([], []))
        released = [each for each in followers if each.found <= done]
        followers[:] = [each for each in followers if each.found > done]
        if done >= leader.arrival.input_tokens and leader in self._led:
            del self._led[leader]
            for block in set(blocks):
                del self._coming[leader.arrival.space][block]
        return released
