"""The helper process through which Megatron's checkpoint writers report."""

import multiprocessing
import os
import threading
import time
from multiprocessing.managers import SyncManager


def start_writer_queue() -> None:
    """Start it now, by forking, before the rank has threads or a CUDA context.

    Left to Megatron, it starts at the first save, imports torch anew, and outlives a killed rank.
    """
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    manager = SyncManager(ctx=multiprocessing.get_context("fork"))
    manager.start(_live_as_long_as, (os.getpid(),))
    filesystem_async._results_queue = manager.Queue()


def _live_as_long_as(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
