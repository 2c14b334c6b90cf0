"""The requests and the results of an API's batch, which come in separate files and meet by their ids."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from nemo_kd.data.rows.api_logs import holds_a_prompt, places_of_replies
from nemo_kd.data.rows.cells import Cells, parsed
from nemo_kd.data.sources.decoding import ignore_progress
from nemo_kd.data.sources.finding import DataFiles, Source
from nemo_kd.data.sources.readers import PlacedRow, TableRow, read_rows
from nemo_kd.errors import UserError

_Half = Literal["request", "result"]
_COLUMNS: dict[_Half, tuple[str, ...]] = {
    "request": ("body", "params", "request"),
    "result": ("response", "result", "error", "status"),
}
_UNANSWERED = {"error": "no result"}


def _kind_and_id(values: Any) -> tuple[_Half | None, str]:
    """None for any other row, and for one that holds both."""
    fields = Cells(values if isinstance(values, dict) else {})
    if (identity := fields.find("customid", "key")) is None or holds_a_prompt(fields):
        return None, ""
    kinds = [
        kind for kind, names in _COLUMNS.items() if any(isinstance(parsed(fields.find(name)), dict) for name in names)
    ]
    return (kinds[0], ascii(str(identity))) if len(kinds) == 1 else (None, "")


def _kind_of_file(path: Path) -> _Half | None:
    def is_header(cells: list[str], *, of_prompts: bool = False) -> bool:
        return bool(Cells(dict.fromkeys(cells, True)).name("customid", "key"))

    with contextlib.suppress(UserError):  # whoever reads it all is told
        return next((_kind_and_id(values)[0] for _, values in read_rows(path, ignore_progress, is_header)), None)
    return None


def is_batch(source: Source) -> bool:
    return isinstance(source, DataFiles) and bool(_kind_of_file(source.paths[0]))


def with_batches_joined(sources: list[Source]) -> list[Source]:
    """Results that are listed by themselves become one source with the requests in that list."""
    kinds = {source: set(map(_kind_of_file, source.paths)) for source in sources if sources[1:] and is_batch(source)}
    if {"result"} not in kinds.values():
        return sources
    halves = [source for source, found in kinds.items() if len(found) == 1]
    joined = DataFiles(" + ".join(each.name for each in halves), tuple(path for each in halves for path in each.paths))
    return list(dict.fromkeys(joined if source in halves else source for source in sources))


def joined_rows(rows: Iterable[PlacedRow], again: Iterable[PlacedRow]) -> Iterator[PlacedRow]:
    """Each request with its result. That takes two passes over the same rows."""
    with contextlib.closing(sqlite3.connect("")) as store:  # on disk, in a file that no other process can open
        store.execute("create table rows (kind text, id text, place text, row text, primary key (kind, id))")
        counts, twice = dict.fromkeys(_COLUMNS, 0), None
        for place, values in rows:
            kind, identity = _kind_and_id(values)
            if kind:
                counts[kind] += 1
                twice = _add(store, kind, identity, place, values) if twice is None else twice
        if not all(counts.values()):
            yield from again
            return
        if problem := twice or _result_alone(store):
            raise UserError(problem)
        for place, values in again:
            kind, identity = _kind_and_id(values)
            if kind == "request":
                found = store.execute("select row from rows where kind = 'result' and id = ?", [identity]).fetchone()
                both = values | (json.loads(found[0]) if found else _UNANSWERED)
                yield place, TableRow(both) if isinstance(values, TableRow) else both
            elif kind is None:
                yield place, values


def _add(store: sqlite3.Connection, kind: _Half, identity: str, place: str, values: Any) -> str | None:
    """What is wrong, if another row has that id."""
    if kind == "result" and not places_of_replies(Cells(values)):  # it failed, and may have been sent again
        return None
    row = json.dumps(values, default=str) if kind == "result" else None
    if store.execute("insert or ignore into rows values (?, ?, ?, ?)", [kind, identity, ascii(place), row]).rowcount:
        return None
    (earlier,) = store.execute("select place from rows where kind = ? and id = ?", [kind, identity]).fetchone()
    return (
        f"{place}: the id {identity} is also that of {earlier}, so requests and results can't be matched. Put each "
        "batch's files in a folder of their own, and list the folders."
    )


def _result_alone(store: sqlite3.Connection) -> str | None:
    found = store.execute("select place, id from rows group by id having min(kind) = 'result'").fetchone()
    return found and f"{found[0]} holds the result of the request {found[1]}, which is in no file beside it. Add that."
