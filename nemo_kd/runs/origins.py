"""What a student was made from, in words that may be published: no path, and no licence that its owner didn't state."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from nemo_kd.config.data import weighted_paths
from nemo_kd.config.keys import public_values
from nemo_kd.config.schema import RunConfig
from nemo_kd.data.sources import demo_text
from nemo_kd.errors import UserError
from nemo_kd.files import hub
from nemo_kd.files.text import read_text

Origin = dict[str, Any]  # `name`, `on_hub`, and for a model `licence`
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_LONGEST_FRONT_MATTER = 2**16


def origins_of(
    config: RunConfig, earlier: dict[str, list[Origin]], served: Sequence[str] = ()
) -> dict[str, list[Origin]]:
    """A resumed run keeps its base model, and adds any new teacher or data to the `earlier` ones.

    `served` has the names that servers give their models, which may be paths on another machine.
    """
    config = config.with_absolute_paths()  # now only a name on the Hub looks like one
    teacher, student = config.teacher.path, config.student
    base = None if student.from_scratch else student.path or teacher
    new = {
        "teachers": [_model(own.teacher.path) for own in config.by_teacher.values() if own.teacher.path]
        + [{"name": Path(name).name, "on_hub": False, "licence": None} for name in served],
        "base": [_model(base)] if base and not earlier else [],
        "data": [_data(name) for _, name in weighted_paths("data.path", config.data.path or "")],
    }
    return {role: _first_of_each_name([*earlier.get(role, []), *found]) for role, found in new.items()}


def public_settings(config: RunConfig, origins: dict[str, list[Origin]]) -> dict[str, Any]:
    """The config without any free text, and with the models and the data as the card names them."""
    values = public_values(config)
    for key, role in {"teacher.path": "teachers", "student.path": "base", "data.path": "data"}.items():
        values[key] = ", ".join(origin["name"] for origin in origins[role]) or None
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        functools.reduce(lambda inner, section: inner.setdefault(section, {}), sections, nested)[name] = value
    return nested


def _first_of_each_name(origins: list[Origin]) -> list[Origin]:
    first: dict[str, Origin] = {}
    for origin in origins:
        first.setdefault(origin["name"], origin)
    return list(first.values())


def _model(name: str) -> Origin:
    folder = hub.downloaded(name) or Path(name.removeprefix("hf://"))
    snapshot = hub.source_of(folder)
    public = snapshot[0] if snapshot else folder.name
    return {"name": public, "on_hub": bool(snapshot), "licence": _licence(folder / hub.CARD)}


def _data(name: str) -> Origin:
    if name == demo_text.NAME:
        return {"name": name, "on_hub": False}
    named = hub.hub_id(name)
    return {"name": named.repository if named else Path(name).name, "on_hub": bool(named)}


def _licence(card: Path) -> str | None:
    """The YAML is parsed, and nothing is built from it."""
    try:
        match = _FRONT_MATTER.match(read_text(card, "replace", _LONGEST_FRONT_MATTER))
        root = yaml.compose(match[1], yaml.SafeLoader) if match else None
    except (UserError, yaml.YAMLError, RecursionError):
        return None
    entries = root.value if isinstance(root, yaml.MappingNode) else []
    stated = {_text(key): _text(value) for key, value in entries}
    licence = stated.get("license")
    return (stated.get("license_name") if licence == "other" else None) or licence or None


def _text(node: yaml.Node) -> str:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return ", ".join(item.value for item in items[:8] if isinstance(item, yaml.ScalarNode) and "null" not in item.tag)
