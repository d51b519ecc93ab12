"""How often a request is tried, when workers die under it."""

_ISOLATED_AFTER = 2
_FAILS_AFTER = 3  # Losses in a row.
_MOST_LOSSES = 8


class RetryPolicy:
    """A request that kills a worker kills the next at the same token, while its neighbours get on.

    Those that have been unlucky twice are kept apart, so that the guilty one fails alone.
    """

    def __init__(self) -> None:
        self._in_a_row = self._losses = 0

    @property
    def isolates(self) -> bool:
        return self._in_a_row >= _ISOLATED_AFTER

    def progressed(self) -> None:
        self._in_a_row = 0

    def may_retry(self) -> bool:
        """Count a loss."""
        self._in_a_row += 1
        self._losses += 1
        return self._in_a_row < _FAILS_AFTER and self._losses < _MOST_LOSSES
