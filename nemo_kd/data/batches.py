"""The requests and the results of an API's batch, which come in separate files and meet by their ids."""

import contextlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nemo_kd.data.readers import Row, TableRow, read_rows
from nemo_kd.data.rows.nesting import Fields
from nemo_kd.data.sources import Files, Source
from nemo_kd.errors import UserError

_UNANSWERED = {"error": "no result"}


def _identity(values: Any, *beside: str) -> str | None:
    """Of a row that has one of these columns, and no others than a batch's files have."""
    fields = Fields(values) if isinstance(values, dict) else Fields()
    is_whole = fields.name("body", "params", "request") and fields.name("response", "result")
    identity = fields.find("customid", "key")
    return None if identity is None or is_whole or not fields.name(*beside) else str(identity)


def _request_id(values: Any) -> str | None:
    return _identity(values, "body", "params", "request")


def _result_id(values: Any) -> str | None:
    has_prompt = isinstance(values, dict) and Fields(values).name(
        "messages", "prompt", "input", "question", "instruction"
    )
    return None if has_prompt or _request_id(values) else _identity(values, "response", "result", "error")


def _first_row(source: Source) -> Any:
    rows = read_rows(source.paths[0], lambda _: None, lambda *_, **__: False) if isinstance(source, Files) else ()
    with contextlib.suppress(UserError):  # whoever reads it all is told
        return next(iter(rows), (None, None))[1]
    return None


def is_batch(source: Source) -> bool:
    return bool(_request_id(first := _first_row(source)) or _result_id(first))


def _kinds(source: Files) -> set[bool]:
    """For each of its files, whether that holds results."""
    return {bool(_result_id(_first_row(Files("", (path,))))) for path in source.paths}


def with_batches_joined(sources: list[Source]) -> list[Source]:
    """Results that are listed by themselves become one source with the requests in that list."""
    kinds = {
        source: _kinds(source) for source in sources if isinstance(source, Files) and sources[1:] and is_batch(source)
    }
    batches = [source for source, has_results in kinds.items() if len(has_results) == 1]
    if {True} not in kinds.values():
        return sources
    joined = Files(" + ".join(each.name for each in batches), tuple(path for each in batches for path in each.paths))
    return list(dict.fromkeys(joined if source in batches else source for source in sources))


def joined_rows(read: Callable[[bool], Iterable[Row]]) -> Iterator[Row]:
    """Each request with its result. `read` gives all the rows, and is told whether this is the last time."""
    with contextlib.closing(sqlite3.connect("")) as store:  # a file that only this process can open
        store.execute("create table results (id text primary key, place text, row text, request text)")
        for place, values in read(False):
            if identity := _result_id(values):
                _add(store, identity, place, values)
        (has_results,) = store.execute("select exists (select 1 from results)").fetchone()
        for place, values in read(True):
            if has_results and (identity := _request_id(values)):
                both = values | _result_for(store, identity, place)
                yield place, TableRow(both) if isinstance(values, TableRow) else both
            elif not _result_id(values):
                yield place, values
        if left := store.execute("select place, id from results where request is null").fetchone():
            raise UserError(
                f"{left[0]}: this is the result of a batch's request {left[1]}, and no file beside it has that "
                "request. Name both files, as in data.path=[requests.jsonl,results.jsonl], or a folder that holds them."
            )


def _add(store: sqlite3.Connection, identity: str, place: str, values: dict[str, Any]) -> None:
    try:
        store.execute(
            "insert into results values (?, ?, ?, null)", [ascii(identity), place, json.dumps(values, default=str)]
        )
    except sqlite3.IntegrityError:
        (earlier,) = store.execute("select place from results where id = ?", [ascii(identity)]).fetchone()
        raise _twice(identity, earlier, place) from None


def _result_for(store: sqlite3.Connection, identity: str, place: str) -> dict[str, Any]:
    found = store.execute("select row, request from results where id = ?", [ascii(identity)]).fetchone()
    if found and found[1]:
        raise _twice(identity, found[1], place)
    store.execute("update results set request = ? where id = ?", [place, ascii(identity)])
    return dict(json.loads(found[0])) if found else _UNANSWERED


def _twice(identity: str, first: str, second: str) -> UserError:
    return UserError(
        f"{second}: the id {identity!r} is also that of {first}, so requests and results can't be matched. Put each "
        "batch's files in a folder of their own, and list the folders."
    )
