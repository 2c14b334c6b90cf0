"""Has releases write their archives in `stored/`: `python -m tests.released.write_stored [COMMIT ...]`.

It takes their code from git history, and needs the libraries that they ran on, such as transformers 4.57.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from nemo_kd.verification.inputs import write_rows as write_token_rows
from tests.data.helpers import jsonl, save_tokenizer
from tests.generation.helpers import alone, command_line
from tests.released import releases
from tests.released.conftest import ROOT, interface_of, run_with
from tests.tiny import tiny_hf
from tests.training_runs import OUT_OF_TIME, arguments

WHOLE_SECOND = 1_700_000_000  # an archive keeps no nanoseconds, and 06febca knew a model by its files' times


def write_inputs(folder: Path) -> None:
    tiny_hf(folder / "teacher", seed=1, **releases.TEACHER)
    tiny_hf(folder / "student", seed=2, **releases.STUDENT)
    tiny_hf(folder / "wide", seed=2, **releases.WIDE_STUDENT)
    write_token_rows(folder / "rows.jsonl", [16, 3, 9, 14, 5, 12, 2, 7] * 5, seed=1)
    write_token_rows(folder / "val.jsonl", [9, 12, 5], seed=2)
    for file in folder.rglob("*"):
        os.utime(file, (WHOLE_SECOND, WHOLE_SECOND))


def commands_of_every_release(folder: Path) -> list[tuple[dict[str, str], list[str]]]:
    job, runs = releases.job_in(folder), releases.resumed_runs(folder)
    commands = [({}, ["record", *arguments(job, runs["recorded"])])]
    for name, keys in runs.items():
        train = ["train", *arguments(job, keys)]
        commands.append(({}, [*train, f"out_dir={folder / name}_whole"]))
        commands += [(OUT_OF_TIME, [*train, f"out_dir={folder / name}"])] * 2  # each makes one step
    commands.append(({}, ["train", *arguments(job, releases.apart(folder), {"out_dir": folder / "apart"})]))
    for name, flags in releases.FORMATS.items():
        commands.append(({}, ["convert", str(job["teacher.path"]), str(folder / name), "--to", name, *flags]))
    return commands


def commands_of_d5843d1(folder: Path) -> list[tuple[dict[str, str], list[str]]]:
    """Also writes their inputs."""
    job = releases.job_in(folder)
    (folder / "d").mkdir()
    write_token_rows(folder / "d/val.jsonl", [9] * 4, seed=3)
    jsonl(folder / "d/long.jsonl", [{"input_ids": [5 + row] * 30} for row in range(8)])
    prompts = jsonl(folder / "prompts.jsonl", alone([[5 + row % 7] * (1 + row % 4) for row in range(40)]))

    def answering(name: str) -> list[str]:
        return ["generate", *command_line(job["teacher.path"], prompts, folder / name, *releases.ANSWERING)]

    def training(name: str, keys: dict[str, object]) -> list[str]:
        return ["train", *arguments(job, keys, {"out_dir": folder / name})]

    (folder / ".begun.jsonl.partial").symlink_to("absent/file")  # so that the job ends before its last step
    return [
        ({}, answering("whole.jsonl")),
        ({"STATUS": "1"}, answering("begun.jsonl")),
        *(({}, training(name, keys)) for name, keys in releases.short_runs(folder).items()),
        ({}, training("whole", releases.overlapping(folder))),
        (OUT_OF_TIME, training("begun", releases.overlapping(folder))),
        ({}, ["train", "-m", *arguments(job, {"trainer.max_steps": "2,3", "out_dir": folder / "sweep"})]),
    ]


def write_fingerprints(code: Path, folder: Path) -> None:
    """The tokenizers are stored beside them."""
    rows = [row for row, _ in releases.rows_of(folder.name)]
    files = [str(jsonl(code / f"{number}.jsonl", [row] * 3)) for number, row in enumerate(rows)]
    for name, template in releases.TEMPLATES.items():
        tokenizer = save_tokenizer(folder / name, chat_template=template)
        printed = run_with(code, "print_fingerprints.py", str(tokenizer), str(code / "cache"), *files).split()
        (folder / f"{name}.json").write_text(json.dumps(dict(zip(map(json.dumps, rows), printed, strict=True))))


def make_portable(folder: Path) -> None:
    """Logs are emptied, as they describe the machine. No other file may do so."""
    private = [str(ROOT), sys.prefix, f"{sys.base_prefix}/lib", str(Path.home()), json.dumps(socket.gethostname())]
    for file in list(folder.rglob("*")):
        if file.is_symlink() and (target := file.readlink()).is_absolute():
            file.unlink()
            file.symlink_to(os.path.relpath(target, file.parent))
        elif file.is_file():
            if file.suffix == ".log":
                file.write_bytes(b"")
            assert not (found := [text for text in private if text.encode() in file.read_bytes()]), (file, found)


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=WHOLE_SECOND, deep=False)


def pack(folder: Path) -> None:
    make_portable(folder)
    releases.STORED.mkdir(exist_ok=True)
    with tarfile.open(releases.STORED / f"{folder.name}.tar.xz", "w:xz", preset=8) as archive:
        archive.add(folder, folder.name, filter=without_owner)


def write(release: str, code: Path) -> None:
    package = subprocess.run(["git", "archive", release, "nemo_kd"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", code], input=package.stdout, check=True)
    (folder := releases.WRITTEN_IN / release).mkdir(parents=True)
    write_inputs(folder)
    commands = commands_of_every_release(folder) + (commands_of_d5843d1(folder) if release == "d5843d1" else [])
    run_with(code, "run_commands.py", json.dumps(commands))
    write_fingerprints(code, folder)
    (folder / "interface.json").write_text(json.dumps(sorted(interface_of(code)), indent=0))
    pack(folder)
    shutil.rmtree(folder)


if __name__ == "__main__":
    os.umask(0o022)
    for commit in sys.argv[1:] or releases.RELEASES:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ |= {"NEMO_KD_CACHE": f"{scratch}/cache", "OMP_NUM_THREADS": "1"}
            write(commit, Path(scratch))
