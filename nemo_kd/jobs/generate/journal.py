"""The output of `generate`, and the journal beside it from which an interrupted job goes on.

The journal is JSON lines: a header with the version and the settings, a line for each block of answers, and a last
line with the checksum of the output. Once the output has its name, only the first and the last line stay.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nemo_kd.errors import RunError, UserError
from nemo_kd.files.atomic import write_bytes
from nemo_kd.files.hashing import Stretch, checksum, digest
from nemo_kd.files.lease import HeldError, Lease
from nemo_kd.files.privacy import EVERYONE, restrict

VERSION = 1
Saved = tuple[Any, bool]
"""An answer's tokens or what an API has said, and whether it was cut off."""


def _line(values: dict[str, Any]) -> bytes:
    return json.dumps(values | {"check": digest(values)}, separators=(",", ":")).encode() + b"\n"


def _checksum(file: Path) -> str:
    return checksum([Stretch.of(file)])


class AnswerFile:
    def __init__(self, path: Path, lease: Lease, mode: int) -> None:
        """`mode` bounds who may read the answers."""
        self.path, self._lease, self._mode = path, lease, mode
        self._journal, self._staged = (path.with_name(f".{path.name}.{end}") for end in ("journal", "partial"))
        self.count, self.finished = 0, False
        self._header = b""

    @classmethod
    @contextlib.contextmanager
    def locked(cls, path: Path, mode: int = EVERYONE) -> Iterator["AnswerFile"]:
        with contextlib.ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                lease = stack.enter_context(Lease(path.with_name(f".{path.name}.lease"), wait=False))
            except HeldError:
                raise UserError(f"Another job is writing {path}. Wait for it, or choose another --out.") from None
            except OSError as error:
                raise UserError(f"Can't write {path}: {error.strerror}. Choose another --out.") from error
            yield cls(path, lease, mode)

    def earlier_settings(self) -> dict[str, Any]:
        """Empty if no job has begun."""
        return next((values.get("settings", {}) for values, _ in self._lines()), {})

    def begin(self, settings: dict[str, Any]) -> None:
        """Take up the answers of an earlier job with these settings. Their names are as the user knows them."""
        header, last, size = dict[str, Any](), None, 0
        for values, end in self._lines():
            header, last = header or values, values.get("checksum")
            self.count += len(values.get("answers", ()))
            size = size if last else end
        if header.get("version", VERSION) != VERSION:
            raise UserError(f"{self._journal} is from a newer release. Use that release, or choose another --out.")
        earlier = header.get("settings", {})
        changes = ", ".join(
            f"another {name}"
            if name in ("model", "input") or " " in name
            else f"{name}={earlier.get(name)} (now {value})"
            for name, value in settings.items()
            if earlier.get(name) != value
        )
        if self.path.exists():
            is_ours = last and self.path.is_file() and last == _checksum(self.path)
            if changes or not is_ours:
                cause = f"was written with {changes}" if is_ours else "exists already"
                raise UserError(f"{self.path} {cause}. Remove it, or choose another --out.")
            self.finished = True
            return
        if changes and self.count:
            raise UserError(
                f"{self.path} was begun with {changes}. Run that command again to finish it, choose another --out, "
                f"or remove {self._journal} to start over."
            )
        self._header = _line({"version": VERSION, "settings": settings})
        with self._writing():
            if self.count:
                os.truncate(self._journal, size)
                restrict(self._journal, self._mode)
            else:
                write_bytes(self._journal, self._header, self._mode)

    def add(self, answers: list[Saved]) -> None:
        self._append(_line({"answers": answers}))
        self.count += len(answers)

    def answers(self) -> Iterator[Saved]:
        return (answer for values, _ in self._lines() for answer in values.get("answers", ()))

    def finish(self, rows: Iterable[dict[str, Any]]) -> None:
        with self._writing():
            try:
                write_bytes(self._staged, b"", self._mode)
                with self._staged.open("w", encoding="utf-8", errors="backslashreplace") as file:
                    file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
                    file.flush()
                    os.fsync(file.fileno())
                last = _line({"checksum": _checksum(self._staged)})
                self._append(last)  # first, so that a job that is killed after the renaming knows its output
                if self.path.exists():
                    raise UserError(f"{self.path} has appeared meanwhile. Move it away, and run the command again.")
                self._staged.replace(self.path)
            finally:
                if self._lease.is_ours:
                    self._staged.unlink(missing_ok=True)
            write_bytes(self._journal, self._header + last)

    def _lines(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Each line's values and where it ends, up to the first that is torn or damaged."""
        with contextlib.suppress(FileNotFoundError, ValueError), self._journal.open("rb") as file:
            for line in iter(file.readline, b""):
                values = json.loads(line)
                if not (line.endswith(b"\n") and isinstance(values, dict)):
                    return
                if values.pop("check", None) != digest(values) and values.get("version", VERSION) == VERSION:
                    return
                yield values, file.tell()

    def _append(self, line: bytes) -> None:
        with self._writing(), self._journal.open("ab") as file:
            file.write(line)
            file.flush()
            os.fsync(file.fileno())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        if not self._lease.is_ours:
            raise RunError(f"Another job took over writing {self.path} while this one was suspended.")
        try:
            yield
        except OSError as error:
            raise RunError(f"Can't write {self.path}: {error.strerror}. Run again to go on.") from error
