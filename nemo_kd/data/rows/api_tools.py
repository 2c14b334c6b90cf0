"""Each API's definitions of tools, as OpenAI's Chat Completions has them, which is what chat templates expect."""

import re
from collections.abc import Iterator
from typing import Any

from nemo_kd.data.rows.cells import by_bare_name


def chat_tools(tools: list[dict[str, Any]], of_responses: bool) -> Iterator[Any]:
    """A tool that the server runs has no definition that a model could be shown."""
    for tool, fields in zip(tools, map(by_bare_name, tools), strict=True):
        is_flat = of_responses and fields.get("type") in ("function", "custom") and "name" in fields
        if isinstance(declarations := fields.get("functiondeclarations"), list):
            yield from (_definition(by_bare_name(each)) if isinstance(each, dict) else each for each in declarations)
        elif is_flat or "inputschema" in fields:
            yield _definition(fields)
        elif not _is_the_servers(fields, of_responses):
            yield tool


def _is_the_servers(fields: dict[str, Any], of_responses: bool) -> bool:
    is_anthropics = bool(re.search(r"_\d{8}$", str(fields.get("type"))))
    is_geminis = bool(fields.keys() & {"googlesearch", "googlesearchretrieval", "codeexecution", "urlcontext"})
    return is_anthropics or is_geminis or (of_responses and "function" not in fields)


def _definition(fields: dict[str, Any]) -> dict[str, Any]:
    schema = next(filter(None, map(fields.get, ("inputschema", "parametersjsonschema", "parameters"))), None)
    function = {"name": fields.get("name"), "description": fields.get("description"), "parameters": _plain(schema)}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _plain(schema: Any) -> Any:
    """Gemini spells JSON Schema's types in capitals."""
    if not isinstance(schema, dict):
        return list(map(_plain, schema)) if isinstance(schema, list) else schema
    is_geminis = isinstance(kind := schema.get("type"), str) and kind.isupper()
    inner = {key: _plain(value) for key, value in schema.items() if value is not None or not is_geminis}
    return inner | {"type": schema["type"].lower()} if is_geminis else inner
