import time


def eventually(condition, seconds=60):
    """Wait for something that another thread or process does, and give what `condition` found."""
    deadline, pause = time.monotonic() + seconds, 0.002
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
        pause = min(1.1 * pause, 0.1)  # To ask often would slow what is slow already.
    return result
