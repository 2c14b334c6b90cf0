"""Answers by a model behind a chat API, which needs neither ranks nor a tokenizer."""

import collections
import itertools
from collections.abc import Generator, Sequence
from dataclasses import replace
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any

from nemo_kd.config.data import DataConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.data.answered import conversation_row
from nemo_kd.data.notices import plural
from nemo_kd.data.prompts import Question, Questions, one_question, read_questions
from nemo_kd.data.rows.content import Conversation, answer_of
from nemo_kd.data.sources.finding import Source
from nemo_kd.data.teacher.preparing import told
from nemo_kd.errors import ServerError, UserError
from nemo_kd.files.hashing import digest
from nemo_kd.files.privacy import EVERYONE, allowed_mode, is_on_screen
from nemo_kd.jobs.generate.answerer import Answerer, Save, Written
from nemo_kd.jobs.generate.journal import Saved
from nemo_kd.served.chat import Chat, Said
from nemo_kd.served.client import client_for, model_card

_BATCHES_AHEAD = 4  # of the oldest open request, so that one long answer leaves the other connections busy
_REFUSED_IN_A_ROW = 32
_HELLO = Conversation([{"role": "user", "content": "Hello"}])


class ThroughApi(Answerer):
    def __init__(self, config: RunConfig) -> None:
        self.config, self._client = config, client_for(config.teacher)
        self._model = config.teacher.model or str(model_card(self._client, None)["id"])
        self._is_private = config.has_system_prompt

    def questions(self, data: DataConfig, sources: Sequence[Source]) -> Questions:
        self._is_private |= allowed_mode([path for each in sources for path in each.paths], Path("/")) != EVERYONE
        return read_questions(data, sources, None, self.config.cache, as_turns=True)

    def one_question(self, text: str, folder: Path) -> Questions:
        return one_question(self.config.data, text, None, self.config.cache, folder, as_turns=True)

    def settings(self, questions: Questions, earlier: dict[str, Any]) -> dict[str, Any]:
        """The address decides nothing, so a job can go on at another."""
        added = digest(self.config.teacher.system_prompt, self.config.data.chat_template_kwargs, questions.private)
        return {"model": [self._model], "system prompt, context or template variable": added}

    def answer(self, questions: Questions, first: int, save: Save) -> None:
        keys, probe = self.config.on_policy, self._as_sent(Question([], _HELLO, {}))
        chat = Chat(self._client, self._model, keys, probe, self._is_private and not is_on_screen())
        chat.prove(is_patient=first > 0)
        blocks, opening = self._blocks(chat, questions, first), list[Saved]()
        try:
            # If no prompt gets an answer, the mistake is the job's, and nothing should stand in the way of mending it.
            while not first and not any(said.turn for said, _ in opening):
                if len(opening) >= min(_REFUSED_IN_A_ROW, len(questions.prompts)):
                    count, cause = plural(len(opening), "prompt"), opening[0][0].refusal
                    raise UserError(f"{self._client.url} has refused {count}, and answered none: {cause}.")
                opening += next(blocks)
            for answers in filter(None, itertools.chain([opening], blocks)):
                save(answers)
        except ServerError as error:
            raise ServerError(f"{error}\nThe answers so far are saved. Run the same command to go on.") from None
        finally:
            blocks.close()

    def _blocks(self, chat: Chat, questions: Questions, first: int) -> Generator[list[Saved], None, None]:
        """Those that are ready, in order."""
        size = self.config.on_policy.batch_size
        waiting, asked = itertools.islice(enumerate(questions), first, None), collections.deque[AsyncResult]()
        with ThreadPool(min(size, len(questions.prompts) - first)) as threads:
            while True:
                for number, question in itertools.islice(waiting, _BATCHES_AHEAD * size - len(asked)):
                    seed = int(digest(self.config.seed, number)[:7], 16)
                    asked.append(threads.apply_async(chat.answer, (self._as_sent(question), seed)))
                if not asked:
                    return
                answers = [asked.popleft().get()]
                while asked and asked[0].ready() and asked[0].successful():
                    answers.append(asked.popleft().get())
                yield answers

    def _as_sent(self, question: Question) -> Conversation:
        assert question.conversation
        asked = told(question.conversation, question.teacher_only, self.config.teacher.system_prompt)
        return replace(asked, settings=self.config.data.chat_template_kwargs | asked.settings)

    def written(self, questions: Questions, question: Question, saved: Saved) -> Written:
        said, truncated = Said(*saved[0]), saved[1]
        assert question.conversation
        whole = replace(question.conversation, messages=[*question.conversation.messages, *filter(None, [said.turn])])
        own = {**question.teacher_only, "truncated": truncated}
        return Written(conversation_row(whole, own, self.config.data.chat_template_kwargs), said.tokens, said.refusal)

    def text(self, questions: Questions, saved: Saved) -> str:
        turn = Said(*saved[0]).turn
        assert turn
        return (f"<think>{turn['reasoning_content']}</think>\n" if "reasoning_content" in turn else "") + answer_of(
            turn
        )
