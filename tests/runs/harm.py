"""Harming a run at a random moment, in one of the ways that a cluster does."""

import contextlib
import multiprocessing.forkserver
import random
import shutil
import signal
import time
from pathlib import Path

import psutil

from tests.training_runs import rows, run_train, saved_state, start_train, wait_for

KEYS = {"trainer.max_steps": 8, "checkpoint.every_n_steps": 2}
LAYOUTS = [{}, {"parallel.pp": 2, "checkpoint.async_save": True}, {}, {"trainer.devices": 2}]
HARMS = ["kill", "signal", "flip", "cut", "kill a rank", "flip"]


def processes_of(train):
    """`train`, its ranks with their helpers, and the fork server that they may come from."""
    server = psutil.Process(multiprocessing.forkserver._forkserver._forkserver_pid)
    found = [server, *server.children(recursive=True)]
    with contextlib.suppress(psutil.NoSuchProcess):
        found += [psutil.Process(train.pid), *psutil.Process(train.pid).children(recursive=True)]
    return list(dict.fromkeys(found))


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def ranks_of(train):
    return [process for process in processes_of(train)[1:] if process.pid != train.pid]


def flip_bits(file, chance, count=1):
    content = bytearray(file.read_bytes())
    for _ in range(count):
        content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
    file.write_bytes(content)


def _some_file(folder, chance):
    """Mostly one of the newest checkpoint, where harm matters most; otherwise any of the run's or the cache's."""
    newest = sorted(folder.glob("run/checkpoints/step_*"))[-1:]
    roots = newest if newest and chance.random() < 0.7 else [folder / "run", folder / "cache"]
    files = [file for root in roots for file in sorted(root.rglob("*")) if file.is_file() and file.stat().st_size]
    files = [file for file in files if not file.name.endswith("lease")]  # which would only cost a minute's wait
    return chance.choices(files, [file.stat().st_size ** 0.25 for file in files])[0] if files else None


class Trials:
    def __init__(self, job, folder):
        self.job, self.folder, self.unbroken = job | KEYS, Path(folder), {}

    def _start(self, name, layout):
        (folder := self.folder / name).mkdir()
        keys = self.job | layout | {"cache_dir": folder / "cache"}
        return folder, keys, start_train(folder / "run", keys)

    def _without_harm(self, layout):
        """The final state, and the seconds before the first step and after it."""
        if str(layout) not in self.unbroken:
            folder, _, train = self._start(f"unbroken_{len(self.unbroken)}", layout)
            started = time.monotonic()
            wait_for(lambda: rows(folder / "run"))
            training = time.monotonic()
            train.join()
            assert train.exitcode == 0
            self.unbroken[str(layout)] = saved_state(folder / "run"), training - started, time.monotonic() - training
        return self.unbroken[str(layout)]

    def run(self, seed):
        """What was done, and the state that the same command ends with, beside the unbroken run's."""
        chance, harm = random.Random(seed), HARMS[seed % len(HARMS)]
        layout = chance.choice(LAYOUTS)
        expected, starting, training = self._without_harm(layout)
        folder, keys, train = self._start(str(seed), layout)
        if chance.random() < 0.8:
            wait_for(lambda: rows(folder / "run"))
            time.sleep(chance.uniform(0, training))
        else:
            time.sleep(chance.uniform(0, starting))

        if harm == "signal":
            number = chance.choice([signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
            send(processes_of(train), number)
            harm = number.name
        elif harm == "kill a rank" and (ranks := ranks_of(train)):
            send([min(ranks, key=lambda process: process.pid)], signal.SIGKILL)
        else:
            train.kill()
        train.join()
        wait_for(lambda: not ranks_of(train))
        if harm in ("flip", "cut") and (file := _some_file(folder, chance)):
            if harm == "flip":
                flip_bits(file, chance, chance.choice([1, 3]))
            else:
                file.write_bytes(file.read_bytes()[: chance.randrange(file.stat().st_size)])
            harm += f" {file.relative_to(folder)}"

        done = f"{harm}, after {len(rows(folder / 'run')) if 'metrics' not in harm else 'some'} steps"
        print(f"Trial {seed}: {done}")
        actual = saved_state(run_train(folder / "run", keys))
        left = list(folder.glob("run/**/.*partial"))
        assert (folder / "run/hf/model.safetensors").is_file() and not left, (done, left)
        shutil.rmtree(folder)
        return done, actual, expected
