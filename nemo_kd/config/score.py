"""The `score.*` keys."""

import re
from collections.abc import Iterator

from nemo_kd.config.keys import Section, Size
from nemo_kd.errors import Problem, did_you_mean, unused

BUILT_IN = ("exact", "contains", "json", "number")
"""A new function of `scoring/built_in.py` is registered here."""
REFERENCE = "reference"
"""The column in which `generate` keeps an answer that it replaces."""


class ScoreConfig(Section):
    function: str | None = None
    """Score greedy answers to held-out prompts, by `exact`, `contains`, `json`, `number` or `module:function`."""
    reference_column: str | None = None
    """The column that an answer is compared with. Default: the row's own answer, or else its `reference`."""
    max_examples: Size = 256
    """The most prompts that are scored."""
    max_new_tokens: Size | None = None
    """The longest answer. Default: `on_policy.max_new_tokens`."""

    @property
    def users_function(self) -> str | None:
        return None if self.function in BUILT_IN else self.function

    def problems(self) -> Iterator[Problem]:
        if self.function is None and self != ScoreConfig():
            yield unused("score.*", "without score.function. Name one, or remove those keys.")
        name = self.users_function
        if name is not None and not re.fullmatch(r"(?!.*\.py:)\w+(\.\w+)*:\w+(\.\w+)*", name):
            hint = did_you_mean(name.lower(), BUILT_IN) or " For `check` in your mine.py, write mine:check."
            yield self.invalid("score.function", f"is none of {', '.join(BUILT_IN)}, nor a module:function.{hint}")
