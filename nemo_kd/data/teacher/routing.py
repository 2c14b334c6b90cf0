"""Which of several teachers teaches each row. A sequence holds the rows of one teacher alone."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from nemo_kd.config.teachers import NamedTeacherConfig, TeacherConfig
from nemo_kd.data.corpus.building import Corpora
from nemo_kd.data.corpus.storage import Corpus, array_hash
from nemo_kd.data.rows import Record
from nemo_kd.data.rows.columns import TEACHER_ID, UNNAMED, teacher_number
from nemo_kd.data.sources.finding import IndexedPair, Source, find_sources
from nemo_kd.errors import UserError, invalid, listed
from nemo_kd.files.hashing import digest


class Routing:
    """A run's only teacher has the name "", and every row."""

    def __init__(self, teachers: Mapping[str, TeacherConfig], corpora: Corpora) -> None:
        self.names, self._corpora = list(filter(None, teachers)), corpora
        self._of_sources = dict(_by_source(teachers, list(corpora)))
        self._of_rows = {source: self._numbers(source) for source in corpora if self.names}

    def _numbers(self, source: Source) -> np.ndarray:
        corpus, default = self._corpora[source], self._of_sources.get(source, UNNAMED)
        named = np.full(corpus.rows, UNNAMED, np.int16) if isinstance(source, IndexedPair) else corpus.teachers.values
        numbers = np.where(named == UNNAMED, default, named).astype(np.int16)
        if len(lacking := np.flatnonzero(numbers == UNNAMED)):
            others = f", nor do {len(lacking) - 1:,} more" * (len(lacking) > 1)
            raise UserError(
                f"{corpus.place(lacking[0])}: the row names no teacher{others}. Give it a {TEACHER_ID} "
                f"({listed(self.names)}), or name the file's teacher with teachers.NAME.data={source.name}."
            )
        return numbers

    def corpora(self, name: str) -> Corpora:
        """Those in which this teacher has rows."""
        has_rows = (each for each in self._corpora if not name or self.names.index(name) in self._of_rows[each])
        return {source: self._corpora[source] for source in has_rows}

    def teacher_of(self, source: Source, record: Record) -> str:
        if not self.names:
            return ""
        number = teacher_number(record, self.names)
        return self.names[self._of_sources[source] if number == UNNAMED else number]

    def divided(self, source: Source, part: np.ndarray) -> Iterator[tuple[str, np.ndarray, float]]:
        """For a part as `UsableRows.part` gives it: each teacher's own part, and its share of the whole."""
        if not self.names:
            yield "", part, 1.0
            return
        corpus, numbers = self._corpora[source], self._of_rows[source]
        if corpus.manifest.has_labels:
            owners, sizes = numbers[part], corpus.lengths()[part]
        else:
            part = _cut_between_teachers(part, corpus, numbers)
            owners, sizes = numbers[np.searchsorted(corpus.offsets.values, part[:, 0], "right") - 1], np.diff(part)
        for number in np.unique(owners):
            yield self.names[number], part[owners == number], sizes[owners == number].sum() / sizes.sum()

    def with_teachers(self, source: Source, fingerprint: str) -> str:
        return digest(fingerprint, self.names, array_hash(self._of_rows[source])) if self.names else fingerprint


def _cut_between_teachers(runs: np.ndarray, corpus: Corpus, numbers: np.ndarray) -> np.ndarray:
    edges = np.union1d(runs, corpus.offsets.values[np.flatnonzero(np.diff(numbers)) + 1])
    pieces = np.stack([edges[:-1], edges[1:]], 1)
    return pieces[np.searchsorted(runs.ravel(), pieces[:, 0], "right") % 2 == 1]


def _by_source(teachers: Mapping[str, TeacherConfig], sources: list[Source]) -> Iterator[tuple[Source, int]]:
    """The teacher's number, for each source that `teachers.NAME.data` names."""
    taken: dict[Source, str] = {}
    for number, (name, keys) in enumerate(teachers.items()):
        key = f"teachers.{name}.data"
        for entry in keys.data or () if isinstance(keys, NamedTeacherConfig) else ():
            files = {file for found in find_sources(key, entry) for file in _files(found)}
            if not (own := [source for source in sources if _files(source) <= files]):
                raise UserError(invalid(key, entry, "is no entry of data.path or data.val_path. List it there too."))
            for source in own:
                if taken.setdefault(source, key) != key:
                    raise UserError(invalid(key, entry, f"is in {taken[source]} too. Give {source.name} one teacher."))
                yield source, number


def _files(source: Source) -> set[Path]:
    return {path.resolve() for path in source.paths}
