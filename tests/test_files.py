"""Leases, staged folders and the cache, with writers that are killed or on another machine."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_kd import convert
from nemo_kd.errors import UserError
from nemo_kd.files import lease
from nemo_kd.files.atomic import clear_leftovers
from nemo_kd.files.cache import cached_folder
from nemo_kd.files.owned import files_in, incoming
from nemo_kd.files.text import read_yaml
from nemo_kd.runs.folder import RunFolder


@pytest.fixture
def other_machines(monkeypatch):
    """Each thread is a machine of its own, and all share only the files."""
    monkeypatch.setattr(lease, "_machine", lambda: threading.current_thread().name)
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "SILENT_SECONDS", 1.5)


@contextlib.contextmanager
def writer_of(destination):
    script = "import sys, pathlib\nfrom nemo_kd.files.owned import incoming\n"
    script += "with incoming(pathlib.Path(sys.argv[1])) as new:\n"
    script += "    (new.folder / 'half').touch(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script, destination], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_one_machine_builds_and_the_others_wait_however_long_it_takes(tmp_path, other_machines):
    builds = []

    def build(folder):
        builds.append(folder)
        (folder / "first").write_text("1")
        time.sleep(2 * lease.SILENT_SECONDS)
        (folder / "second").write_text("2")

    with ThreadPoolExecutor(6) as pool:
        folders = list(pool.map(lambda _: cached_folder(tmp_path / "entry", build), range(6)))
    assert len(builds) == 1 and {file.name for file in folders[0].glob("[!.]*")} == {"first", "second"}
    assert os.listdir(tmp_path) == ["entry"]  # noqa: PTH208


def test_a_dead_machines_lease_passes_to_one_other_at_a_time(tmp_path, other_machines):
    (tmp_path / "lease").write_text("gone 1 name\n7")
    holders, most = [], []

    def hold(number):
        with lease.Lease(tmp_path / "lease"):
            holders.append(number)
            time.sleep(0.05)
            most.append(len(holders))
            holders.remove(number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(hold, range(8)))
    assert most == [1] * 8


def test_a_job_on_another_machine_is_refused_the_runs_folder(tmp_path, other_machines):
    def second_job():
        with RunFolder(tmp_path).locked():
            pass

    with RunFolder(tmp_path).locked(), ThreadPoolExecutor() as pool, pytest.raises(UserError, match="Another job"):
        pool.submit(second_job).result()


def test_a_suspended_writer_keeps_its_folder(tmp_path):
    with writer_of(tmp_path / "model.20251101") as process:
        process.send_signal(signal.SIGSTOP)
        clear_leftovers(tmp_path)
        with incoming(tmp_path / "other"):
            pass
        assert len(list(tmp_path.glob(".*/half"))) == 1


@pytest.mark.parametrize("destination", ["model", "other"])
def test_the_next_command_removes_what_a_killed_one_left(job, tmp_path, destination):
    with writer_of(tmp_path / "model"):
        pass
    (tmp_path / ".the_users.partial").mkdir()
    assert convert.main([str(job["teacher.path"]), str(tmp_path / destination)]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {destination, ".the_users.partial"}


@pytest.mark.parametrize("renames", range(6))
def test_a_kill_while_files_are_exchanged_leaves_the_old_ones_or_the_new(tmp_path, renames):
    script = f"""if True:
        import itertools, os, pathlib, sys
        from nemo_kd.files.owned import incoming
        with incoming(pathlib.Path(sys.argv[1])) as new:
            new.replaces = ["config.json", "weights"]
            for name in new.replaces:
                (new.folder / name).write_text("new")
            count = itertools.count()
            sys.addaudithook(lambda event, _: event == "os.rename" and next(count) == {renames} and os._exit(0))
    """
    for name in ("config.json", "weights", "notes"):
        (tmp_path / name).write_text("old")
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)

    def contents():
        return {file.name: file.read_text() for file in tmp_path.glob("[!.]*")}

    assert "config.json" not in contents() or contents()["config.json"] == contents()["weights"]
    with incoming(tmp_path):
        pass
    expected = "old" if renames < 3 else "new"
    assert contents() == {"config.json": expected, "weights": expected, "notes": "old"}
    assert files_in(tmp_path) == sorted(contents())


@pytest.mark.parametrize("content", [None, b"abc", b"abcdeg"], ids=["lost", "cut off", "flipped"])
def test_a_damaged_cache_entry_is_built_again(tmp_path, content):
    def entry():
        return cached_folder(tmp_path / "entry", lambda folder: (folder / "file").write_bytes(b"abcdef")) / "file"

    entry().unlink() if content is None else entry().write_bytes(content)
    assert entry().read_bytes() == b"abcdef"


def test_a_models_yaml_may_hold_what_a_users_may_not(tmp_path):
    (file := tmp_path / "a.yaml").write_bytes(
        b"# caf\xe9\na: 1\na: 2\nb: !!python/object/apply:pathlib.WindowsPath [c]"
    )
    assert read_yaml(file, of_a_model=True) == {"a": 2, "b": ["c"]}
    with pytest.raises(UserError, match="not UTF-8"):
        read_yaml(file)
