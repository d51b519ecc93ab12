"""An image goes to the encoder with the fewest patches waiting."""

from collections.abc import Collection

import numpy as np

from rorqual.fleet.policies.work import Pool


def choose_encoder(pool: Pool, barred: Collection[str] = ()) -> str | None:
    patches = pool.patches.copy()
    patches[pool.places(barred)] = np.inf
    return pool.least(patches)
