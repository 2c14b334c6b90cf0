"""The requests and replies by which vLLM and SGLang give a prompt's log-probabilities, and continue a prompt."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pydantic_core

from nemo_kd.config.keys import LARGEST_SIZE
from nemo_kd.errors import ServerError
from nemo_kd.served.client import Client, Refusal

_EntriesById = dict[Any, dict[str, Any]]  # each with a `logprob` and a `decoded_token`


class Entries(NamedTuple):
    """For each token of some prompts but their first: its own entry and the top ones, in rows that -inf fills up."""

    tokens: np.ndarray
    ids: np.ndarray
    log_probs: np.ndarray
    texts: dict[int, str]  # by id, if they were asked for

    def rows(self, rows: np.ndarray) -> "Entries":
        return self._replace(tokens=self.tokens[rows], ids=self.ids[rows], log_probs=self.log_probs[rows])

    def of(self, tokens: np.ndarray) -> np.ndarray:
        """The log-probability of one token at each position, or -inf where it has no entry."""
        return np.where(self.ids == tokens[:, None], self.log_probs, -np.inf).max(1)


class Continued(NamedTuple):
    tokens: list[int] | None  # with the stop token; None if the server gives only the text
    text: str
    truncated: bool


@dataclass(frozen=True)
class Completions:
    """OpenAI's endpoint, with what vLLM adds to it."""

    client: Client
    card: dict[str, Any]  # the model's entry in `/models`

    @property
    def positions(self) -> int:
        """For a prompt and its answer together."""
        return limit if isinstance(limit := self.card.get("max_model_len"), int) else LARGEST_SIZE

    @property
    def longest_example(self) -> int:
        """A request also holds the last label, and has to ask for one new token."""
        return self.positions - 2

    def read(self, prompts: list[list[int]], k: int, *, with_text: bool = False, is_patient: bool = True) -> Entries:
        """A rank does this beside its step, so no line of Python runs for each entry."""
        request = self._request(prompts, k, with_text)
        reply = self.client.call(*request, is_patient=is_patient, parse=pydantic_core.from_json)
        with self._reading("the log-probabilities of prompts"):
            by_prompt = self._positions(prompts, reply)
            positions = list(chain(*by_prompt))
            counts = np.fromiter(map(len, positions), int)
            is_given = np.arange(counts.max(initial=k)) < counts[:, None]
            ids, log_probs = np.full(is_given.shape, -1), np.full(is_given.shape, -np.inf)
            ids[is_given] = np.fromiter(map(int, chain(*positions)), int)
            log_probs[is_given] = np.fromiter(map(itemgetter("logprob"), chain(*map(dict.values, positions))), float)
        tokens = np.fromiter(chain(*(prompt[1:] for prompt in prompts)), int)
        has_all = [len(each) + 1 for each in by_prompt] == list(map(len, prompts)) and counts.min() >= k
        if not (has_all and (ids == tokens[:, None]).any(1).all()):
            raise ServerError(f"{self.client.url} doesn't give {k} entries for each token that it was sent.")
        named = chain(*map(dict.items, positions)) if with_text else ()
        texts = {int(token): text for token, entry in named if (text := entry.get("decoded_token"))}
        return Entries(tokens, ids, log_probs, texts)

    def _request(self, prompts: list[list[int]], k: int, with_text: bool) -> tuple[str, dict[str, Any]]:
        return "completions", {"model": self.card["id"], "prompt": prompts, "max_tokens": 1, "prompt_logprobs": k}

    def _positions(self, prompts: list[list[int]], reply: Any) -> list[list[_EntriesById]]:
        choices = sorted(reply["choices"], key=lambda choice: choice.get("index", 0))
        return [choice["prompt_logprobs"][1:] for choice in choices]

    def continued(self, prompt: list[int], limit: int, stop_tokens: Collection[int]) -> Continued:
        """Greedily, and without the penalty that a server may take from the model's own settings."""
        body = {"model": self.card["id"], "prompt": prompt, "max_tokens": limit, "return_token_ids": True}
        body |= {"temperature": 0, "repetition_penalty": 1, "stop_token_ids": list(stop_tokens)}
        reply = self.client.call("completions", body | {"skip_special_tokens": False})
        with self._reading("a completion"):
            (choice,) = reply["choices"]
            return Continued(choice.get("token_ids"), choice["text"], choice["finish_reason"] != "stop")

    def decoded(self, ids: list[int]) -> str | None:
        """None if the server has no such endpoint."""
        with contextlib.suppress(Refusal, KeyError, TypeError):
            body = {"model": self.card["id"], "tokens": ids, "skip_special_tokens": False}
            reply = self.client.call("../detokenize", body, is_patient=False)
            return str(reply["prompt" if "prompt" in reply else "text"])
        return None

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, AttributeError):
            raise ServerError(
                f"{self.client.url} answers without {what}, which vLLM and SGLang give. Serve the teacher with one of "
                "those, or have this server write the answers to train on, with `nemo-kd generate`."
            ) from None


class Sglang(Completions):
    """Its `/completions` names tokens only by their text, so this takes its own endpoint."""

    def _request(self, prompts: list[list[int]], k: int, with_text: bool) -> tuple[str, dict[str, Any]]:
        body = {"input_ids": prompts, "sampling_params": {"max_new_tokens": 1, "temperature": 1}, **self._adapter}
        body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": k}
        return "../generate", body | {"return_text_in_logprobs": with_text}

    def _positions(self, prompts: list[list[int]], reply: Any) -> list[list[_EntriesById]]:
        """It reports the vocabulary's last token as id 0 where that stands in a prompt, so those ids are our own."""
        return [
            [
                {
                    token: {"logprob": value, "decoded_token": text}
                    for value, token, text in [(own[0], ours, None), *top]
                }
                for ours, own, top in zip(
                    prompt[1:], found["input_token_logprobs"][1:], found["input_top_logprobs"][1:], strict=True
                )
            ]
            for prompt, found in zip(prompts, map(itemgetter("meta_info"), reply), strict=True)
        ]

    def continued(self, prompt: list[int], limit: int, stop_tokens: Collection[int]) -> Continued:
        settings = {"max_new_tokens": limit, "temperature": 0, "stop_token_ids": list(stop_tokens)}
        reply = self.client.call("../generate", {"input_ids": prompt, "sampling_params": settings, **self._adapter})
        with self._reading("a completion"):
            return Continued(reply["output_ids"], "", reply["meta_info"]["finish_reason"]["type"] != "stop")

    @property
    def positions(self) -> int:
        """It keeps a few of them to itself."""
        return super().positions - 6

    @property
    def _adapter(self) -> dict[str, Any]:
        return {"lora_path": self.card["id"]} if self.card.get("parent") else {}


def protocol_for(client: Client, card: dict[str, Any]) -> Completions:
    return (Sglang if card.get("owned_by") == "sglang" else Completions)(client, card)
