"""From a row as it was logged to rows with every column at the top, under the name that it is read by."""

from typing import Any

from nemo_kd.config.data import DataConfig, plain_name
from nemo_kd.data.notices import Notice
from nemo_kd.data.rows.api_replies import answered, without_reply
from nemo_kd.data.rows.api_requests import TURNS, as_chat, holds_a_prompt, place_of_request
from nemo_kd.data.rows.cells import bare_name, parsed
from nemo_kd.data.rows.columns import Renames, renamed
from nemo_kd.data.rows.content import BadRow
from nemo_kd.data.rows.nesting import Fields, steps_of, taken_out


class Flattener:
    def __init__(self, config: DataConfig, renames: Renames) -> None:
        self._config, self._renames = config, renames
        self._named = config.messages_column or config.prompt_column
        self._paths = [name for name in (config.text_column, config.completion_column, *config.rename) if name]
        nested = [steps for name in (self._named or "", *self._paths) if len(steps := steps_of(name)) > 1]
        self.outermost = {plain_name(steps[0]) for steps in nested}
        """The columns that keys reach into."""

    def rows(self, values: dict[str, Any], notices: set[Notice]) -> list[dict[str, Any]]:
        config, row = self._config, Fields(renamed(_lifted(values, self._paths), self._renames, notices))
        if config.reads_as_0_1 or (config.text_column and row.name(bare_name(config.text_column))):
            return [row]
        if steps := place_of_request(row, self._named):
            request, rest = taken_out(row, steps)
            given = {name: value for name, value in parsed(request).items() if value is not None}
            row = Fields(rest | renamed(given, self._renames, notices))
        elif self._named:
            row = Fields(_lifted(row, [self._named]))
        row, reply = without_reply(row)
        has_named = self._named and (steps or row.name(bare_name(self._named)))
        if reply and not (steps or has_named or holds_a_prompt(row)):
            raise BadRow(
                "the row holds an API's reply without its request. If a column has the prompt, name it with "
                "data.prompt_column. For a batch, name both files, as in data.path=[requests.jsonl,results.jsonl]."
            )
        as_chat(row, reply, notices)
        has_answer = bool(config.completion_column and row.name(bare_name(config.completion_column)))
        rows = answered(row, reply, bool(steps or row.name("model", "maxtokens")), has_answer)
        return [_under(self._named or "", each) if has_named else each for each in rows]


def _under(named: str, row: Fields) -> Fields:
    """The column that a key names has come out of another, or has become `messages`."""
    own = row.name(bare_name(named), *map(bare_name, steps_of(named)[-1:]), *TURNS)
    return Fields({named if name == own else name: value for name, value in row.items()})


def _lifted(values: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """With a column for each of these paths that leads to a value. A column that has dots in its name comes first."""
    for path in paths:
        if len(steps := steps_of(path)) > 1 and plain_name(path) not in map(plain_name, values):
            found, rest = taken_out(values, steps)
            values = values if found is None else rest | {path: found}
    return values
