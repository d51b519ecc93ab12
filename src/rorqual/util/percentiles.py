"""The percentiles in which latencies, such as TTFT and TPOT, are reported."""

from collections.abc import Sequence

import numpy as np

PERCENTILES = (50, 90, 99)


def percentiles(values: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in PERCENTILES if values}
