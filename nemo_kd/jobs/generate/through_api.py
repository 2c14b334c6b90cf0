"""Answers by a model behind a chat API, which needs neither ranks nor a tokenizer."""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any

from nemo_kd.config.data import DataConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.data.answered import conversation_row
from nemo_kd.data.prompts import Question, Questions, one_question, read_questions
from nemo_kd.data.rows.content import answer_of
from nemo_kd.data.sources.finding import Source
from nemo_kd.data.teacher.preparing import told
from nemo_kd.errors import ServerError, UserError
from nemo_kd.files.hashing import digest
from nemo_kd.jobs.generate.answerer import Answerer, Save, Written
from nemo_kd.jobs.generate.journal import Saved
from nemo_kd.served.chat import Chat, Said
from nemo_kd.served.client import client_for, model_card

_BATCHES_AHEAD = 4  # of the oldest open request, so that one long answer leaves the other connections busy


class ThroughApi(Answerer):
    def __init__(self, config: RunConfig) -> None:
        self.config, self._client = config, client_for(config.teacher)
        self._model = config.teacher.model or str(model_card(self._client, None)["id"])

    def questions(self, data: DataConfig, sources: Sequence[Source]) -> Questions:
        return read_questions(data, sources, None, self.config.cache, as_turns=True)

    def one_question(self, text: str, folder: Path) -> Questions:
        return one_question(self.config.data, text, None, self.config.cache, folder, as_turns=True)

    def settings(self, questions: Questions, earlier: dict[str, Any]) -> dict[str, Any]:
        """The address decides nothing, so a job can go on at another."""
        told = digest(self.config.teacher.system_prompt, self.config.data.chat_template_kwargs, questions.private)
        return {"model": [self._model], "system prompt, context or template variable": told}

    def answer(self, questions: Questions, first: int, save: Save) -> None:
        keys = self.config.on_policy
        chat = Chat(self._client, self._model, keys.max_new_tokens, keys.temperature, keys.top_p)
        chat.prove(is_patient=first > 0)
        waiting, asked = itertools.islice(enumerate(questions), first, None), collections.deque[AsyncResult]()
        with ThreadPool(min(keys.batch_size, len(questions.prompts) - first)) as threads:
            while True:
                for number, question in itertools.islice(waiting, _BATCHES_AHEAD * keys.batch_size - len(asked)):
                    asked.append(threads.apply_async(self._ask, (chat, number, question)))
                if not asked:
                    return
                try:
                    answers = [asked.popleft().get()]
                except ServerError as error:
                    raise ServerError(
                        f"{error}\nThe answers so far are saved. Run the same command to go on."
                    ) from None
                while asked and asked[0].ready() and asked[0].successful():
                    answers.append(asked.popleft().get())
                save(answers)

    def _ask(self, chat: Chat, number: int, question: Question) -> Saved:
        assert question.conversation
        asked = told(question.conversation, question.teacher_only, self.config.teacher.system_prompt)
        settings = self.config.data.chat_template_kwargs | asked.settings
        return chat.answer(replace(asked, settings=settings), int(digest(self.config.seed, number)[:7], 16))

    def written(self, questions: Questions, question: Question, saved: Saved) -> Written:
        said, truncated = Said(*saved[0]), saved[1]
        assert question.conversation
        whole = replace(question.conversation, messages=[*question.conversation.messages, *filter(None, [said.turn])])
        own = {**question.teacher_only, "truncated": truncated}
        return Written(conversation_row(whole, own, self.config.data.chat_template_kwargs), said.tokens, said.refusal)

    def text(self, questions: Questions, saved: Saved) -> str:
        if not (turn := (said := Said(*saved[0])).turn):
            raise UserError(f"{self._client.url} gave no answer: {said.refusal}.")
        return (f"<think>{turn['reasoning_content']}</think>\n" if "reasoning_content" in turn else "") + answer_of(
            turn
        )
