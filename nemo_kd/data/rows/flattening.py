"""From a row as it was logged to rows with every column at the top, under the name that it is read by."""

from typing import Any

from nemo_kd.config.data import DataConfig, plain_name
from nemo_kd.data.corpus.notices import Notice
from nemo_kd.data.rows.api_replies import own_answer, places_of_replies, without_reply
from nemo_kd.data.rows.api_requests import ANSWERS, TURNS, as_chat, holds_a_prompt, place_of_request
from nemo_kd.data.rows.cells import bare_name, parsed
from nemo_kd.data.rows.columns import Renames, renamed
from nemo_kd.data.rows.content import REPLY, BadRow
from nemo_kd.data.rows.finishing import is_about_the_end
from nemo_kd.data.rows.nesting import Fields, steps_of, taken_out

_OF_AN_API = {"choices", "candidates", "contents", "role", "object", "instructions", "systeminstruction", "tools"}
_MAY_HOLD_PARTS = {"input", "output", "system"}


class Flattener:
    def __init__(self, config: DataConfig, renames: Renames) -> None:
        self._config, self._renames = config, renames
        self._named = config.messages_column or config.prompt_column
        self._paths = [name for name in (config.text_column, config.completion_column, *config.rename) if name]
        nested = [steps for name in (self._named or "", *self._paths) if len(steps := steps_of(name)) > 1]
        self.outermost = {plain_name(steps[0]) for steps in nested}
        """The columns that keys reach into."""

    def rows(self, values: dict[str, Any], notices: set[Notice]) -> list[dict[str, Any]]:
        config = self._config
        if self.outermost and not config.reads_as_0_1:
            values = _lifted(_with_its_end(values, config.completion_column), self._paths)
        values = renamed(values, self._renames, notices)
        if config.reads_as_0_1 or not (self.outermost or _may_hold_a_log(values)):
            return [values]
        row = Fields(values)
        return [row] if row.name(bare_name(config.text_column or "\0")) else self._exchanges(row, notices)

    def _exchanges(self, row: Fields, notices: set[Notice]) -> list[dict[str, Any]]:
        named, answer_column = self._named, self._config.completion_column
        replies = places_of_replies(row)
        if steps := place_of_request(row, named, bool(replies), bool(own_answer(row, replies))):
            request, rest = taken_out(row, steps)
            given = {name: value for name, value in parsed(request).items() if value is not None}
            row = Fields(rest | renamed(given, self._renames, notices))
        elif named:
            row = Fields(_lifted(row, [named]))
        if named and not (steps or row.name(bare_name(named))):
            return [row]
        row, reply, answers = without_reply(row, bool(steps), answer_column)
        answers = answers[:1] if answer_column and row.name(bare_name(answer_column)) else answers
        is_a_text = isinstance(asked := row.find("request"), str) and not asked.lstrip().startswith("{")
        if answers and is_a_text and not (named or holds_a_prompt(row)):
            row["prompt"] = row.take("request")
        if answers and not (steps or named or holds_a_prompt(row) or row.name("inputids")):
            if row.name("text") and not answers[0].is_sent:
                return [row]
            for name in (name for name, cell in row.items() if isinstance(parsed(cell), str) and cell[:1] == "{"):
                raise BadRow(f"{name} begins as a request does, but is not valid JSON. Mend or remove the row.")
            raise BadRow(
                "the row holds an API's reply without its request. If a column has the prompt, name it with "
                "data.prompt_column. For a batch, name both files, as in data.path=[requests.jsonl,results.jsonl]."
            )
        # In Anthropic's and Gemini's batches, a request that ends with the assistant's turn has a prefill.
        if steps[-1:] == ("params",) or (steps and row.name("key") and row.name("contents")):
            row.setdefault("continue_final_message", bool(row.name("customid", "key")) and not answers)
        as_chat(row, reply, bool(steps), notices)
        row = _under(named, row) if named else row
        if answers and not row.name(*TURNS, "inputids"):
            row.take("text")  # a copy of the answer, which would make the row plain text
        if answers and answer_column and not row.name(bare_name(answer_column)):
            row[answer_column] = None
        return [row | {REPLY: answer} for answer in answers] or [row]


def _may_hold_a_log(values: dict[str, Any]) -> bool:
    """Most rows plainly don't, and are spared the search."""
    for name, value in values.items():
        opening = value[:32].lstrip()[:1] if isinstance(value, str) else "[" * isinstance(value, list)
        if isinstance(value, dict) or opening == "{" or (name := bare_name(name)) in _OF_AN_API:
            return True
        if (opening == "[" and name in _MAY_HOLD_PARTS) or (opening and name in ANSWERS and "(" in value[:16]):
            return True
    return False


def _under(named: str, row: Fields) -> Fields:
    """The column that a key names has come out of another, or has become `messages`."""
    own = row.name(bare_name(named), *map(bare_name, steps_of(named)[-1:]), *TURNS)
    return Fields({named if name == own else name: value for name, value in row.items()})


def _with_its_end(values: dict[str, Any], path: str | None) -> dict[str, Any]:
    """With what the objects around a nested answer say of how it ended."""
    steps = steps_of(path or "")
    for around in (parsed(taken_out(values, steps[:depth])[0]) for depth in range(1, len(steps))):
        if isinstance(around, dict):
            values = values | {name: value for name, value in around.items() if is_about_the_end(name, value)}
    return values


def _lifted(values: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """With a column for each of these paths that leads to a value. A column that has dots in its name comes first."""
    for path in paths:
        if len(steps := steps_of(path)) > 1 and plain_name(path) not in map(plain_name, values):
            found, rest = taken_out(values, steps)
            values = values if found is None else rest | {path: found}
    return values
