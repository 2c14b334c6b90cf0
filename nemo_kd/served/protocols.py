"""The requests and replies by which vLLM and SGLang give a prompt's log-probabilities, and continue a prompt."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from nemo_kd.config.keys import LARGEST_SIZE
from nemo_kd.errors import ServerError
from nemo_kd.served.client import Client, Refusal

Entries = dict[int, tuple[float, str | None]]
"""By id, the log-probability and the text of a position's top entries, and of the token that stands there."""


class PromptEntries(NamedTuple):
    prompts: list[list[Entries]]  # for each token of a prompt but the first
    was_retried: bool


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

    def read(
        self, prompts: list[list[int]], k: int, *, with_text: bool = False, is_patient: bool = True
    ) -> PromptEntries:
        body = {"model": self.card["id"], "prompt": prompts, "max_tokens": 1, "temperature": 1, "prompt_logprobs": k}
        reply, was_retried = self.client.call("completions", body, is_patient=is_patient)
        with self._reading("the log-probabilities of prompts (prompt_logprobs)"):
            choices = sorted(reply["choices"], key=lambda each: each.get("index", 0))
            found = [
                [
                    {int(token): (entry["logprob"], entry.get("decoded_token")) for token, entry in position.items()}
                    for position in choice["prompt_logprobs"][1:]
                ]
                for choice in choices
            ]
        return PromptEntries(found, was_retried)

    def continued(self, prompt: list[int], limit: int, stop_tokens: Collection[int]) -> Continued:
        """Greedily, and without the penalty that a server may take from the model's own settings."""
        body = {"model": self.card["id"], "prompt": prompt, "max_tokens": limit, "return_token_ids": True}
        body |= {"temperature": 0, "repetition_penalty": 1, "stop_token_ids": list(stop_tokens)}
        reply = self.client.call("completions", body | {"skip_special_tokens": False}).value
        with self._reading("a completion"):
            (choice,) = reply["choices"]
            return Continued(choice.get("token_ids"), choice["text"], choice["finish_reason"] != "stop")

    def decoded(self, ids: list[int]) -> str | None:
        """None if the server has no such endpoint."""
        with contextlib.suppress(Refusal, KeyError, TypeError):
            body = {"model": self.card["id"], "tokens": ids}
            return str(self.client.call("../detokenize", body, is_patient=False).value["prompt"])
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

    def read(
        self, prompts: list[list[int]], k: int, *, with_text: bool = False, is_patient: bool = True
    ) -> PromptEntries:
        body = {"input_ids": prompts, "sampling_params": {"max_new_tokens": 1, "temperature": 1}, **self._adapter}
        body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": k}
        body["return_text_in_logprobs"] = with_text
        reply, was_retried = self.client.call("../generate", body, is_patient=is_patient)
        with self._reading("the log-probabilities of prompts (input_top_logprobs)"):
            found = [self._entries(prompt, each["meta_info"]) for prompt, each in zip(prompts, reply, strict=True)]
        return PromptEntries(found, was_retried)

    def continued(self, prompt: list[int], limit: int, stop_tokens: Collection[int]) -> Continued:
        settings = {"max_new_tokens": limit, "temperature": 0, "stop_token_ids": list(stop_tokens)}
        reply = self.client.call(
            "../generate", {"input_ids": prompt, "sampling_params": settings, **self._adapter}
        ).value
        with self._reading("a completion"):
            return Continued(reply["output_ids"], "", reply["meta_info"]["finish_reason"]["type"] != "stop")

    def decoded(self, ids: list[int]) -> str | None:
        with contextlib.suppress(Refusal, KeyError, TypeError):
            body = {"model": self.card["id"], "tokens": ids, "skip_special_tokens": False}
            return str(self.client.call("../detokenize", body, is_patient=False).value["text"])
        return None

    @property
    def positions(self) -> int:
        """It keeps a few of them to itself."""
        return super().positions - 6

    @property
    def _adapter(self) -> dict[str, Any]:
        return {"lora_path": self.card["id"]} if self.card.get("parent") else {}

    def _entries(self, prompt: list[int], found: dict[str, Any]) -> list[Entries]:
        """It reports the vocabulary's last token as id 0 where that stands in a prompt, so the ids are our own."""
        positions = zip(prompt[1:], found["input_token_logprobs"][1:], found["input_top_logprobs"][1:], strict=True)
        return [
            {own: (log_prob, text if told == own else None)} | {token: (value, name) for value, token, name in top}
            for own, (log_prob, told, text), top in positions
        ]


def protocol_for(client: Client, card: dict[str, Any]) -> Completions:
    return (Sglang if card.get("owned_by") == "sglang" else Completions)(client, card)
