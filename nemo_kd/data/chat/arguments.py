"""A call's arguments from a model's text, in the notation that its template writes a sample of them in."""

import ast
import contextlib
import json
import re
from collections.abc import Collection
from typing import Any

from nemo_kd.data.chat.template import loosely

SAMPLE = {"probe_key": "probe_value", "probe_other": "probe_last"}
_JSON = r'\{\s*"probe_key":.*?"probe_last"\s*\}'
_PYTHON = r"probe_key=(?:'probe_value'|\"probe_value\"), ?probe_other=.probe_last."
_BARE_KEYS = r"\{probe_key:<[^<>]+>probe_value.*?probe_last<[^<>]+>\}"  # as Gemma writes, with a token for a quote
_MOST_WORDS = 6  # of a call's header, such as `assistant commentary to=functions.find json`
WRITTEN = f"{_JSON}|{_PYTHON}|{_BARE_KEYS}|probe_key.*?probe_last"
"""Finds the sample in a rendering. The last way is that of keys and values between tags."""


def read_arguments(sample: str, text: str, texts: Collection[str]) -> dict[str, Any] | None:
    """None if they are malformed. `texts` are the keys whose values are text, as tags don't show that."""
    try:
        if re.fullmatch(_PYTHON, sample):
            found = _from_python(text)
        elif re.fullmatch(_BARE_KEYS, sample):
            found = _from_bare_keys(text, quote=sample.partition(":")[2].partition("probe_value")[0])
        else:
            found = json.loads(text) if sample.startswith("{") else _from_tags(sample, text, texts)
        return found if isinstance(found, dict) and json.dumps(found) else None
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def calls_in(text: str, marks: re.Pattern[str], names: Collection[str]) -> list[dict[str, Any]]:
    """For calls that a model writes otherwise than its template does. Empty unless the text holds nothing else.

    Each is a JSON object with a name and arguments, or the arguments after the name of one of the tools.
    """
    calls, at, decode = [], 0, json.JSONDecoder().raw_decode
    while (start := text.find("{", at)) >= 0:
        before = marks.sub(" ", text[at:start])
        try:
            found, at = decode(text, start)
        except (ValueError, RecursionError):
            return []
        name = next((word for word in reversed(re.findall(r"[\w-]+", before)) if word in names), None)
        key = next((key for key in ("arguments", "parameters", "args") if key in found), None)
        own = found.get("name") or found.get("tool_name")
        is_whole = key and own and name in (None, own)
        call = {"name": own, "arguments": found[key]} if is_whole else {"name": name, "arguments": found}
        if len(before.split()) > _MOST_WORDS or not (
            isinstance(call["name"], str) and isinstance(call["arguments"], dict)
        ):
            return []
        calls.append(call)
    return [] if re.search(r"\w", marks.sub("", text[at:])) else calls


def _from_python(text: str) -> dict[str, Any]:
    class WithJsonWords(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(json.loads(node.id))

    call = ast.parse(f"f({text})", mode="eval").body
    if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
        raise ValueError(text)
    return {str(each.arg): ast.literal_eval(WithJsonWords().visit(each.value)) for each in call.keywords}


def _from_bare_keys(text: str, quote: str) -> Any:
    parts = enumerate(text.split(quote))
    return json.loads(
        "".join(json.dumps(part) if at % 2 else re.sub(r"([\w-]+):", r'"\1":', part) for at, part in parts)
    )


def _from_tags(sample: str, text: str, texts: Collection[str]) -> dict[str, Any]:
    _, within, between, *_ = re.split("|".join([*SAMPLE, *SAMPLE.values()]), sample)
    arguments = {}
    for key, value in (loosely(within, pair).split(pair, 1) for pair in loosely(between, text).split(text)):
        if not re.fullmatch(r"[\w.-]+", key) or any(tag in value for tag in re.findall("<[^<>]+>", within + between)):
            raise ValueError(key)
        arguments[key] = inner[1] if (inner := re.fullmatch(r"<!\[CDATA\[(.*)]]>", value, re.DOTALL)) else value
        for read in () if key in texts else (ast.literal_eval, json.loads):  # Jinja prints a value as Python does
            with contextlib.suppress(ValueError, SyntaxError):
                arguments[key] = read(value)
    return arguments
