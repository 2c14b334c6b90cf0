"""What writes the answers of `generate`: a model on this job's ranks, or an API."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nemo_kd.config.data import DataConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.data.prompts import Question, Questions
from nemo_kd.data.sources.finding import Source
from nemo_kd.jobs.generate.journal import Saved

Save = Callable[[list[Saved]], object]


class Written(NamedTuple):
    row: dict[str, Any]
    tokens: int  # of the answer
    refusal: str = ""  # why the row has none


class Answerer(ABC):
    config: RunConfig

    @abstractmethod
    def questions(self, data: DataConfig, sources: Sequence[Source]) -> Questions: ...

    @abstractmethod
    def one_question(self, text: str, folder: Path) -> Questions:
        """`folder` is empty."""

    @abstractmethod
    def settings(self, questions: Questions, earlier: dict[str, Any]) -> dict[str, Any]:
        """What decides the answers beside the prompts and the sampling. `earlier` are those of a job that has begun."""

    @abstractmethod
    def answer(self, questions: Questions, first: int, save: Save) -> None:
        """From the `first` question on, in order."""

    @abstractmethod
    def written(self, questions: Questions, question: Question, saved: Saved) -> Written: ...

    @abstractmethod
    def text(self, questions: Questions, saved: Saved) -> str: ...
