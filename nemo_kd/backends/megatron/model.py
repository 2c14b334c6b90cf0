"""A frozen model in Megatron's layers, spread over the ranks as the student is, and how any such model generates."""

import collections
import contextlib
import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.models.mamba import MambaModel
from nemo.collections import llm
from torch import nn
from torch.distributed import ReduceOp

from nemo_kd.backends.base import FrozenModel, ModelFiles, RankModel
from nemo_kd.backends.fp8 import hold_in_fp8
from nemo_kd.backends.megatron.decoders import CachingDecoder, Decoder, RecomputingDecoder
from nemo_kd.backends.megatron.fp8 import linear_weights
from nemo_kd.backends.sampling import NOT_FINITE, TOKENS_PER_PASS, Answer, Generator, Request, Sampling
from nemo_kd.config.schema import ParallelConfig
from nemo_kd.config.teachers import Fp8Format
from nemo_kd.errors import LastingError
from nemo_kd.losses import Head
from nemo_kd.losses.vocabulary import Shard
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.building import UNEVEN_SPLITS, build
from nemo_kd.modeling.forward import ActivationHooks, advance, run_output_layer
from nemo_kd.modeling.loading import Checked
from nemo_kd.modeling.payload import TEACHER, Slot, States
from nemo_kd.modeling.spec import ModelChunk, ModelSpec, PathLike, config_in_layout
from nemo_kd.portable.transfers import over_ranks, to_device
from nemo_kd.processes.watchdog import made_progress

# All that it takes from the student. Its architecture is its own.
_SHARED_SETTINGS = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
    *("context_parallel_size", "expert_tensor_parallel_size", "sequence_parallel"),
    *("params_dtype", "pipeline_dtype", "bf16"),
    "attention_backend",  # Megatron keeps it in the environment, which both share
    "vocab_size",  # so that both vocabularies split at the same ids; the rows that this adds or drops are padding
)


class InMegatron(RankModel):
    _slot: Slot
    _chunks: Sequence[ModelChunk]
    _hooks: list[ActivationHooks]

    def advance(self, chunk: int, states: States, batch: Batch) -> States:
        return advance(self._chunks[chunk], self._hooks[chunk], self._slot, states, batch)

    def head(self, states: States, batch: Batch) -> Head:
        return run_output_layer(self._chunks[-1], states[self._slot], batch)

    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator:
        return MegatronGenerator(self._chunks, vocab_size, stop_tokens, batch_size)

    def paired_layers(self, chunk: int) -> list[str]:
        return self._hooks[chunk].names


class MegatronModel(InMegatron, FrozenModel):
    def __init__(
        self, config: llm.GPTConfig, weights: PathLike | None, slot: Slot = TEACHER, fp8: Fp8Format | None = None
    ) -> None:
        self._config, self._weights, self._slot, self._fp8 = config, weights, slot, fp8
        self.width = self.hidden_size = config.hidden_size

    @classmethod
    def of(cls, files: ModelFiles, parallel: ParallelConfig, length: int, slot: Slot) -> "MegatronModel":
        assert files.weights
        return cls(
            config_in_layout(files.architecture, parallel, files.dtype, length), Checked(files.weights), slot, files.fp8
        )

    def load(self, like: ModelSpec, paired: Sequence[str], strategy: Any) -> None:
        role, config = self._slot.model, copy.copy(self._config)
        vars(config).update({name: getattr(like.config, name) for name in _SHARED_SETTINGS})
        vars(config).update({name: getattr(llm.GPTConfig, name) for name in UNEVEN_SPLITS})
        expert_ranks = parallel_state.get_expert_model_parallel_world_size()
        config.expert_model_parallel_size = expert_ranks if config.num_moe_experts else 1
        self.spans_replicas, config.perform_initialization = config.expert_model_parallel_size > 1, False
        config.use_cpu_initialization |= bool(self._fp8)  # so that the device never holds it unrounded
        spec = replace(like, role=role, config=config, weights=self._weights, transforms=(), paired=paired)
        chunks: Any = nn.ModuleList(build(spec, strategy)).requires_grad_(False).eval().to(config.params_dtype)
        if self._fp8:
            for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
                hold_in_fp8(layer, dict(linear_weights(layer)), self._fp8)
        self._chunks = [*chunks.cuda()]
        self._hooks = [ActivationHooks(chunk, paired) for chunk in self._chunks]

    def module(self, chunk: int) -> nn.Module:
        return self._chunks[chunk]


class _Sequence(NamedTuple):
    number: int
    request: Request
    tokens: list[int]  # the prompt, and the answer so far


class MegatronGenerator:
    """Answers prompts a token at a time. A row that ends gives its place to a prompt that waits."""

    def __init__(
        self, chunks: Sequence[ModelChunk], vocab_size: int, stop_tokens: Collection[int], batch_size: int
    ) -> None:
        """`chunks` are this rank's part of the model. It generates at most `batch_size` answers at once."""
        self.chunks, self.vocab_size = chunks, vocab_size
        self.stop_tokens, self.batch_size = frozenset(stop_tokens), batch_size
        self._has_cache = not isinstance(chunks[0], MambaModel)

    def answer(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        context = parallel_state.get_context_parallel_group()
        if context.size() == 1 or not self._has_cache:
            return self._answer(requests, sampling)
        # One token can't be split along the sequence. These ranks hold the same weights, so they share out the rows.
        shares: list[Any] = [None] * context.size()
        mine = self._answer(requests[context.rank() :: context.size()], sampling)
        torch.distributed.all_gather_object(shares, mine, context)
        return [shares[number % len(shares)][number // len(shares)] for number in range(len(requests))]

    def _answer(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        capacity = max((len(request.prompt) + request.limit - 1 for request in requests), default=1)
        slots = min(len(requests), self.batch_size)
        if not self._has_cache:  # each pass then reads the whole rows
            slots = min(slots, max(TOKENS_PER_PASS // capacity, 1))
        waiting = collections.deque(_Sequence(number, each, list(each.prompt)) for number, each in enumerate(requests))
        rows: list[_Sequence] = []
        answers: dict[int, Answer] = {}
        with self._decoder(slots, capacity) as decoder:
            while self._any_rank_works(bool(rows or waiting)):
                known = tokens = len(rows)
                while waiting and len(rows) < slots and (tokens < TOKENS_PER_PASS or len(rows) == known):
                    rows.append(waiting.popleft())
                    tokens += len(rows[-1].tokens)
                for row, token in zip(rows, self._next_tokens(decoder, rows, known, sampling), strict=True):
                    row.tokens.append(token)
                for slot, row in reversed(list(enumerate(rows))):
                    if answer := self._ended(row):
                        answers[row.number], last = answer, rows.pop()
                        if last is not row:
                            rows[slot] = last
                            decoder.move(len(rows), slot, len(last.tokens))
                made_progress()
        return [answers[number] for number in range(len(requests))]

    @contextlib.contextmanager
    def _decoder(self, slots: int, capacity: int) -> Iterator[Decoder]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for chunk in self.chunks:
                stack.callback(chunk.train, chunk.training)
                chunk.eval()
            if self._has_cache:
                yield stack.enter_context(CachingDecoder(self.chunks, slots, capacity).installed())
            else:
                yield RecomputingDecoder(self.chunks)

    def _any_rank_works(self, works: bool) -> bool:
        """A rank that holds experts goes on for as long as another one has tokens to send to them."""
        if self.chunks[0].config.expert_model_parallel_size == 1:
            return works
        return any(over_ranks([works], group=parallel_state.get_expert_model_parallel_group()))

    def _next_tokens(self, decoder: Decoder, rows: list[_Sequence], known: int, sampling: Sampling) -> list[int]:
        states = decoder.states([row.tokens for row in rows], known)
        if not rows:
            return []
        tokens = torch.zeros(len(rows), dtype=torch.long, device=torch.cuda.current_device())
        if states is not None and len(states[0]):
            here, head = states
            shard = Shard(len(head.weight), self.vocab_size, parallel_state.get_tensor_model_parallel_group())
            keys = [(*rows[index].request.key, len(rows[index].tokens)) for index in here.tolist()]
            tokens[to_device(here)] = sampling.choose(head.logits(), keys, shard)
        # Each token is known to the last stage alone, and without a cache to one of its context-parallel ranks.
        groups = [parallel_state.get_pipeline_model_parallel_group()]
        groups += [] if self._has_cache else [parallel_state.get_context_parallel_group()]
        for group in (group for group in groups if group.size() > 1):
            torch.distributed.all_reduce(tokens, ReduceOp.MAX, group)
        if max(chosen := tokens.tolist()) >= self.vocab_size:  # no logit was the largest
            raise LastingError(NOT_FINITE)
        return chosen

    def _ended(self, row: _Sequence) -> Answer | None:
        start, stopped = len(row.request.prompt), row.tokens[-1] in self.stop_tokens
        if stopped or len(row.tokens) - start == row.request.limit:
            return Answer(row.tokens[start:], truncated=not stopped)
        return None
