"""A loop of empty steps beside suspended tasks: one step for each hundred calls asked for.

Its arguments are the number of tasks, and anything more for an idle second thread.
"""

import asyncio
import gc
import sys
import threading

from turn_taker import requests


async def worker(end: asyncio.Event) -> None:
    await end.wait()


async def main(count: int) -> None:
    end = asyncio.Event()
    tasks = [asyncio.create_task(worker(end)) for _ in range(count)]
    gc.freeze()
    for calls in requests():
        for _ in range(calls // 100):
            await asyncio.sleep(0)
    end.set()
    await asyncio.gather(*tasks)


if __name__ == "__main__":
    if sys.argv[2:]:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    asyncio.run(main(int(sys.argv[1])))
