import threading

import pytest

from nemo_kd.errors import UserError
from nemo_kd.files.read_ahead import read_ahead


def test_items_are_read_before_they_are_asked_for_and_come_in_order():
    read = threading.Semaphore(0)
    items = read_ahead((read.release() or number for number in range(10)), 3)
    assert next(items) == 0
    assert all(read.acquire(timeout=60) for _ in range(4)) and not read.acquire(blocking=False)
    assert list(items) == list(range(1, 10))


def test_an_error_waits_for_its_turn():
    def damaged():
        yield from "ab"
        raise UserError("damaged")

    items = read_ahead(damaged(), 5)
    assert [next(items), next(items)] == ["a", "b"]
    with pytest.raises(UserError, match="damaged"):
        next(items)
