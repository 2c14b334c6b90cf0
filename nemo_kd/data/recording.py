"""A folder of a teacher's predictions for every sample of some data. `docs/recording.md` has the format."""

import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from nemo_kd.config.data import DataConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.data.batching.holdout import Split
from nemo_kd.data.batching.samples import Sample
from nemo_kd.data.prepared import PreparedData
from nemo_kd.errors import Problem, RunError, UserError, invalid
from nemo_kd.files.atomic import write_bytes
from nemo_kd.files.hashing import digest
from nemo_kd.files.owned import RECORDING_MARKER
from nemo_kd.files.paths import user_path

FORMAT = 2
MANIFEST, TOKENIZER = RECORDING_MARKER, "tokenizer"
_SCORES = 3  # the entropy, the label's log-probability and the likeliest id


@dataclass(frozen=True, kw_only=True)
class Recording:
    """Samples are numbered by their training id, with the validation samples after those."""

    folder: Path
    kind: str
    k: int
    temperature: float
    vocab_size: int
    samples: int
    shard_size: int
    seed: int
    data: str  # fingerprints
    teacher: str
    format: int = FORMAT
    seq_length: int | None = None  # from format 2 on, as is the next
    stop_tokens: list[int] | None = None  # the teacher's
    real_quant_cfg: str | None = None
    signature: list[float] | None = None  # of a served teacher

    @classmethod
    def open(cls, folder: Path) -> "Recording":
        folder = user_path(folder).absolute()
        try:
            values = json.loads((folder / MANIFEST).read_bytes())
            if (version := values["format"]) in (1, FORMAT):
                return cls(folder=folder, **values)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise UserError(f"{folder} holds no recording. Make one with `nemo-kd record`.") from error
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{folder / MANIFEST} is damaged. Record again, into another folder.") from error
        raise UserError(f"{folder} has format {version}, and this release reads format {FORMAT}. Upgrade nemo_kd.")

    @property
    def manifest(self) -> dict[str, object]:
        return {key: value for key, value in asdict(self).items() if key != "folder" and value is not None}

    def split(self, config: DataConfig) -> Split:
        return Split(config.held_out_share, by_content=self.format > 1)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.manifest)

    @property
    def tokenizer_dir(self) -> Path | None:
        return self.folder / TOKENIZER if (self.folder / TOKENIZER).is_dir() else None

    def shard(self, index: int) -> Path:
        return self.folder / f"shard_{index:06d}.safetensors"

    def numbers_in(self, shard: int) -> range:
        return range(self.samples)[shard * self.shard_size : (shard + 1) * self.shard_size]

    def missing_shards(self) -> list[int]:
        present = set(self.folder.glob("shard_*"))
        return [index for index in range(-(-self.samples // self.shard_size)) if self.shard(index) not in present]

    def problems(self, config: RunConfig) -> Iterator[Problem]:
        """Why a run with this config can't use it."""
        loss, unfit = config.loss, partial(invalid, "teacher.logits", self.folder)
        if absent := self.missing_shards():
            yield unfit(f"lacks {len(absent)} file(s), from {self.shard(absent[0]).name}. Run `record` again.")
        if loss.temperature != self.temperature:
            yield unfit(f"serves only loss.temperature={self.temperature:g}. Use that, or record again.")
        if self.kind == "sampled" and (loss.name != "forward_kl" or loss.target):
            yield unfit("holds draws, which serve only loss=forward_kl. Record with record.kind=top_k.")
        if loss.top_p or loss.top_k not in (None, self.k if self.kind == "top_k" else None):
            yield unfit("is cut down already, so loss.top_k and loss.top_p don't apply. Remove them.")
        for key, made in {"real_quant_cfg": self.real_quant_cfg, "top_k": self.k}.items():
            if (value := getattr(config.teacher, key)) not in (None, made):
                yield unfit(f"was not made with teacher.{key}={value}. Remove that key.")
        for key, value in config.record.model_dump(exclude_defaults=True).items():
            if getattr(self, key) != (min(value, self.vocab_size) if key == "k" and self.kind == "top_k" else value):
                yield unfit(f"was made with record.{key}={getattr(self, key)}, not {value}. Remove that key.")

    def check_data(self, data: PreparedData) -> None:
        if data.fingerprint != self.data:
            raise UserError(
                f"teacher.logits={self.folder} was recorded from other data. Give the same files, tokenizer, "
                "template, teacher.system_prompt, data.seq_length, data.pack and data.val_* keys as to `record`, or "
                "record again."
            )

    def changes_from(self, other: "Recording") -> list[str]:
        """Apart from the teacher, which an earlier release may have stored in another form."""
        keys = ("kind", "k", "temperature", "vocab_size", "samples", "shard_size", "data", "real_quant_cfg")
        return [key for key in keys if getattr(self, key) != getattr(other, key)]

    def write_shard(self, index: int, predictions: Mapping[int, tuple[np.ndarray, np.ndarray]], mode: int) -> None:
        """By a sample's number, for its loss tokens: rising ids [tokens, k], and values as `attach` gives them."""
        blobs = [_encode(*predictions.get(number) or self._zeros(0)) for number in self.numbers_in(index)]
        checksums = [self._checksum(number, blob) for number, blob in zip(self.numbers_in(index), blobs, strict=True)]
        tensors = {
            "offsets": np.cumsum([0, *map(len, blobs)]),
            "checksums": np.array(checksums, np.uint64),
            "data": np.frombuffer(b"".join(blobs), np.uint8),
        }
        try:
            write_bytes(self.shard(index), save(tensors), mode)
        except OSError as error:
            raise RunError(f"Can't write to {self.folder}: {error.strerror}. Run again to go on.") from error

    def attach(self, sample: Sample, number: int | None) -> Sample:
        """Add `recorded_ids` and `recorded_values`: three scores and, for `top_k`, k + 1 log-probabilities.

        A blank sample has no number.
        """
        counted = sample["loss_mask"] > 0
        ids, values = self._zeros(len(counted))
        if number is not None:
            stored = _decode(self._blob(number), self.k, values.shape[1])
            if counted.any() and not len(stored[0]):
                raise UserError(f"{self.folder} was recorded without sequence {number}. Add it to data.skip_sequences.")
            ids[counted], values[counted] = stored
        return sample | {"recorded_ids": ids, "recorded_values": values}

    def _zeros(self, tokens: int) -> tuple[np.ndarray, np.ndarray]:
        values = np.zeros((tokens, _SCORES + (self.k + 1 if self.kind == "top_k" else 0)), np.float32)
        return np.zeros((tokens, self.k), np.int32), values

    def _blob(self, number: int) -> bytes:
        index, at = divmod(number, self.shard_size)
        try:
            with safe_open(self.shard(index), "numpy") as file:
                start, end = file.get_tensor("offsets")[at : at + 2].tolist()
                blob = file.get_slice("data")[start:end].tobytes()
                if int(file.get_tensor("checksums")[at]) == self._checksum(number, blob):
                    return blob
        except (OSError, SafetensorError, ValueError, IndexError):
            pass
        raise UserError(f"{self.shard(index)} is damaged, or of another recording. Delete it and run `record` again.")

    def _checksum(self, number: int, blob: bytes) -> int:
        return xxhash.xxh64_intdigest(f"{self.fingerprint} {number}".encode() + blob)


def _encode(ids: np.ndarray, values: np.ndarray) -> bytes:
    """Gaps between ids are small, and stored byte by byte, most of their bytes are zeros that compress away."""
    scores = values[:, :_SCORES].astype("<f4").view("<u4")
    log_probs = values[:, _SCORES:].clip(min=-6e4).astype("<f2").view("<u2")
    table = np.concatenate([np.diff(ids, prepend=0), scores, log_probs], axis=1).astype("<u4", order="C")
    return zlib.compress(table.view(np.uint8).reshape(-1, 4).T.tobytes())


def _decode(blob: bytes, k: int, value_columns: int) -> tuple[np.ndarray, np.ndarray]:
    planes = np.frombuffer(zlib.decompress(blob), np.uint8).reshape(4, -1)
    table = planes.T.copy().view("<u4").reshape(-1, k + value_columns)
    gaps, scores, log_probs = np.split(table, [k, k + _SCORES], axis=1)
    return gaps.cumsum(1), np.concatenate([scores.view("<f4"), log_probs.astype("<u2").view("<f2")], axis=1)
