"""Real processes with faults that a test can set off.

The back end of a process is lost once `lose` is called. The prompt "stuck" is never tokenised.
"""

import os
from pathlib import Path


class Faults:
    def __init__(self, folder):
        self._folder = folder
        path = [str(Path(__file__).parent / "faults"), os.environ.get("PYTHONPATH")]
        self.env = {"TEST_FAULTS": str(folder), "PYTHONPATH": os.pathsep.join(filter(None, path))}

    def lose(self, pid):
        (self._folder / f"lost-{pid}").touch()

    def is_stuck(self):
        return (self._folder / "stuck").exists()
