"""Reading ahead of a training step, or of a checkpoint's writer."""

import collections
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
_END: Any = object()


def read_ahead(items: Iterator[Item], count: int) -> Generator[Item, None, None]:
    """The same items, of which a thread keeps `count` ready. An error is raised in its item's turn.

    Reading files and inflating them release the GIL. A worker process would have to be forked from a rank.
    """
    thread = ThreadPoolExecutor(1, "read_ahead")
    try:
        ready = collections.deque(thread.submit(next, items, _END) for _ in range(count))
        while (item := ready.popleft().result()) is not _END:
            ready.append(thread.submit(next, items, _END))
            yield item
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
