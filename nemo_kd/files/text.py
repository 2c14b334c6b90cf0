"""From bytes to text, and from text to the values of a JSON or YAML file."""

import io
import json
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

import yaml
from omegaconf._utils import get_yaml_loader  # private; no public function gives Hydra's way of reading YAML

from nemo_kd.errors import UserError
from nemo_kd.files.paths import user_path

_LARGEST_YAML = 2**20
MOST_LEVELS, MOST_YAML_VALUES = 64, 100_000
# Control characters, line separators, the marks that reorder text, and surrogates, which can't be encoded.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def as_text(stream: io.BufferedReader, errors: str = "strict") -> TextIO:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors)


def read_text(path: str | os.PathLike[str], errors: str = "strict", most: int = -1) -> str:
    try:
        with user_path(path).open("rb") as stream:
            return as_text(stream, errors).read(most)
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def visible(text: str) -> str:
    """Spell out control characters, so that data can't act on a terminal. Newlines and tabs stay."""
    return _UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], text)


def read_object(file: Path) -> dict | None:
    """A JSON object, or `None` if the file is missing or holds none."""
    try:
        values = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    except RecursionError:
        raise too_deep(file) from None
    check_depth(values, file)
    return values if isinstance(values, dict) else None


def read_yaml(path: str | os.PathLike[str], *, of_a_model: bool = False) -> dict[str, Any]:
    """As Hydra would read it: `1e-5` is a number, and a repeated key is an error.

    The file `of_a_model` holds much that is of no concern here. There, a value with a Python tag is read as the plain
    value that it is written as, and neither a stray byte nor a repeated key does harm.
    """
    text = read_text(path, "replace" if of_a_model else "strict", _LARGEST_YAML + 1)
    if len(text) > _LARGEST_YAML:
        raise UserError(f"{path} is over 1 MB, too large for a config. Check the path.")
    loader: Any = type("Loader", (yaml.SafeLoader,), {}) if of_a_model else get_yaml_loader()
    if of_a_model:
        loader.add_multi_constructor("tag:yaml.org,2002:python/", _without_tag)
    try:
        _check_size(path, yaml.parse(text, loader))
        values = loader(text).get_single_data()
    except UserError:
        raise
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())[:400]}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no keys. It should have lines like `key: value`.")
    return values


def too_deep(file: object) -> UserError:
    return UserError(f"{file} is nested too deeply, over the limit of {MOST_LEVELS} levels. Check the file.")


def check_depth(values: Any, file: object) -> None:
    """Before anything that recurses sees them."""
    level = [values]
    for _ in range(MOST_LEVELS):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in inner for item in items]
    if level:
        raise too_deep(file)


def _check_size(path: str | os.PathLike[str], events: Iterable[yaml.Event]) -> None:
    """Measure the file as it would be with its aliases written out, before anything writes them out."""
    anchors: dict[str | None, tuple[float, float]] = {}  # how many values, and how many levels
    unclosed: list[list[Any]] = [[None, 0, 0]]  # the anchor, the count of values before it, and the levels inside
    values = 0.0
    for event in events:
        levels = 0.0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (1, math.inf)  # for an alias inside what it names
            unclosed.append([event.anchor, values, 0])
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, inside = unclosed.pop()
            anchors[anchor] = (values - before, levels := inside + 1)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (size := 1 + len(event.value) // 1000, 0)
            values += size
        elif isinstance(event, yaml.AliasEvent):
            count, levels = anchors.get(event.anchor, (1, 0))
            values += count
        unclosed[-1][2] = max(unclosed[-1][2], levels)
        if len(unclosed) - 1 + levels > MOST_LEVELS:
            raise too_deep(path)
        if values > MOST_YAML_VALUES:
            raise UserError(
                f"{path} has over {MOST_YAML_VALUES:,} values, with its aliases written out. Check the file."
            )


def _without_tag(loader: yaml.SafeLoader, _: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return loader.construct_mapping(node, deep=True) if isinstance(node, yaml.MappingNode) else node.value
