import asyncio
import gc
from contextlib import closing

from rorqual.util.loop_thread import LoopThread


def test_work_that_only_the_thread_holds_is_not_collected():
    ends = []

    async def wait():
        try:
            await asyncio.Event().wait()
        except BaseException as end:
            ends.append(type(end))
            raise

    with closing(LoopThread()) as thread:
        thread.submit(wait())
        thread.submit(asyncio.sleep(0)).result()
        gc.collect()
    assert ends == [asyncio.CancelledError]
