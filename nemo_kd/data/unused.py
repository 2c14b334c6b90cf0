"""The `data.*` keys that would have no effect on the data at hand, which are refused."""

import re
from collections.abc import Iterable, Iterator

from nemo_kd.config.data import DataConfig
from nemo_kd.data.corpus.notices import names_of
from nemo_kd.data.corpus.storage import Corpus
from nemo_kd.data.rows import Record, RowShapes
from nemo_kd.errors import Problem, unused


def unused_columns(shapes: RowShapes, firsts: list[Record]) -> Iterator[Problem]:
    for key, shape in shapes.named.items():
        if (name := "/".join(shape.columns)) not in {record.shape for record in firsts}:
            found = f": {firsts[0].place} reads as {firsts[0].shape}" if firsts else ""
            yield Problem(
                key, "unused", f"{key}={name} applies to none of the data{found}. Correct the key or remove it."
            )


def unused_chat_keys(config: DataConfig, template: object, chat: bool) -> Iterator[Problem]:
    for key in ("chat_template_kwargs", "reasoning", "split_turns"):
        if not chat and getattr(config, key) != getattr(DataConfig(), key):
            yield unused(f"data.{key}", "on data with no conversations. Remove it.")
    for name in config.chat_template_kwargs if chat else ():
        if not re.search(rf"\b{re.escape(name)}\b", str(template or "").replace("\\n", " ")):
            yield unused(f"data.chat_template_kwargs.{name}", "as the chat template doesn't read it. Remove it.")


def unused_renames(shapes: RowShapes, corpora: Iterable[Corpus]) -> Iterator[Problem]:
    used = {name for corpus in corpora for name in names_of("renamed", corpus.manifest.notices)}
    for name in sorted(shapes.renames.keys() - used):
        yield unused(f"data.rename.{name}", "as no row has a column or a field of that name. Correct it or remove it.")
