"""Functions as users write them, sound or not."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np


def of_the_ids(completion_ids, number):
    """Differs for nearly any other answer, and leaves out the example 3."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    assert threading.current_thread() is threading.main_thread()
    print("Chatter")
    return [None if at == 3 else sum(ids) % 97 / 97 for ids, at in zip(completion_ids, number, strict=True)]


def recording(**arguments):
    Path("arguments.json").write_text(json.dumps(arguments))
    return np.ones(len(arguments["prompts"]))


def scripted(completions, **_):
    """Each call takes the next entry of a file."""
    script = Path(os.environ["SCRIPT"])
    entry, *rest = json.loads(script.read_text())
    script.write_text(json.dumps(rest))
    if entry == "crash":
        os._exit(1)
    return [1 / 0 if entry == "raise" else entry] * len(completions)


def raises(completions):
    raise KeyError("content")


def too_few(completions):
    return [1.0]


def one_number(completions):
    return 1.0


def texts(completions):
    return ["1"] * len(completions)


def not_finite(completions):
    return [float("nan")] * len(completions)


def needs_more(completions, ground_truth):
    return ground_truth


def hangs(completions):
    time.sleep(100)
