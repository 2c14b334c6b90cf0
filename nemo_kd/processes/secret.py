"""A job's secret. What its processes send each other through torch is encrypted with it, and is refused if forged.

Anyone who reaches torch's store can read and write there, so the secret itself goes through the file system.
"""

import contextlib
import hashlib
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nemo_kd.errors import RunError

VARIABLE = "NEMO_KD_SECRET"
"""For nodes that share no folder."""

_HEADER, _NONCE_BYTES = b"nemo_kd secret 1\n", 12


@dataclass(frozen=True)
class Secret:
    key: bytes = field(default_factory=secrets.token_bytes, repr=False)

    @classmethod
    def from_variable(cls, salt: str) -> "Secret | None":
        given = os.environ.get(VARIABLE)
        return cls(hashlib.scrypt(given.encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=32)) if given else None

    @classmethod
    def from_files(cls, files: Iterable[Path]) -> "Secret | None":
        """A stranger may have named the files, so only one that this user wrote for the purpose counts."""
        for file in files:
            with contextlib.suppress(OSError, ValueError):
                if _is_ours_alone(file) and (content := _start_of(file)).startswith(_HEADER):
                    return cls(content.removeprefix(_HEADER))
        return None

    @contextlib.contextmanager
    def left_in(self, folders: Iterable[Path]) -> Iterator[list[Path]]:
        """A file in each folder that takes one and keeps it private."""
        files, name = [], f".job_{secrets.token_hex(16)}"
        with contextlib.ExitStack() as stack:
            for file in dict.fromkeys(folder.absolute() / name for folder in folders):
                with contextlib.suppress(OSError):
                    file.touch(0o600, exist_ok=False)
                    stack.callback(file.unlink, missing_ok=True)
                    file.write_bytes(_HEADER + self.key if _is_ours_alone(file) else b"")
                    files.append(file)
            yield files

    def seal(self, content: bytes, label: str = "") -> bytes:
        """It opens only under the same `label`."""
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + AESGCM(self.key).encrypt(nonce, content, label.encode())

    def open(self, sealed: bytes, label: str = "") -> bytes:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        try:
            return AESGCM(self.key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], label.encode())
        except (InvalidTag, ValueError):
            raise RunError(
                f"A message didn't come from this job, and was not read. If {VARIABLE} is set, give all tasks the same."
            ) from None


def _is_ours_alone(file: Path) -> bool:
    status = file.lstat()
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _start_of(file: Path) -> bytes:
    with os.fdopen(os.open(file, os.O_RDONLY | os.O_NOFOLLOW), "rb") as stream:
        return stream.read(len(_HEADER) + 32)
