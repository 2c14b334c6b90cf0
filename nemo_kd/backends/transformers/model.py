"""A frozen model in the classes of `transformers`, taken apart before its output layer."""

import collections
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from megatron.core import parallel_state
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from nemo_kd.backends.base import FrozenModel
from nemo_kd.backends.sampling import Generator
from nemo_kd.backends.transformers.generator import TransformersGenerator
from nemo_kd.backends.transformers.opening import blaming, load_config
from nemo_kd.errors import UserError, listed
from nemo_kd.losses.targets import CappedHead, Head
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import States
from nemo_kd.modeling.spec import ModelSpec
from nemo_kd.portable.transfers import to_device
from nemo_kd.portable.waits import without_padding

_SMALL, _HUGE = 2.0**-10, 2.0**30
_PROBE_TOKENS = 8
_ORIGINAL = "original_max_position_embeddings"
_BIAS_COLUMNS = 8  # the bias, and zeros that keep the products aligned


class TransformersModel:
    """Its logits are `cap * tanh(scale * products / cap)`, where the products are those of its output layer."""

    @torch.no_grad()
    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self.folder, self.rounding = folder, max(8 * torch.finfo(dtype).eps, 2e-3)  # TF32 rounds by 1e-3
        with blaming(folder):
            self.module = _load(folder, dtype)
            config = self.module.config.get_text_config()
            self.steady_length = _steady_length(config)
            self.window = _shortest(config, "sliding_window", "attention_chunk_size")
            self._output_layer = self.module.get_output_embeddings()
            self.weight = _with_bias(self._output_layer, dtype)
            self._scale, self._cap = self._measure_transform()
            # After a first pass, in which some classes change their weights for good and note that they have.
            parts = (part for layer in self.module.modules() for part in (vars(layer), layer._buffers))
            self._first_state = [(part, dict(part)) for part in parts]
            self._check(folder)

    def head(self, hidden: Tensor, weight: Tensor) -> Head:
        """`weight` is this rank's share of `self.weight`."""
        return CappedHead(hidden, weight, self._cap) if self._cap else Head(hidden, weight)

    def final_states(self, examples: Sequence[Tensor]) -> list[Tensor]:
        """For each example's tokens, what `weight` multiplies. Each example has a row of its own, so none meet."""
        alike, states = collections.defaultdict(list), dict[int, Tensor]()
        for index, tokens in enumerate(examples):
            alike[(len(tokens) - 1).bit_length(), max(len(tokens), self.steady_length)].append(index)
        for together in alike.values():
            self.forget()
            hidden = self._final_states(pad_sequence([examples[index] for index in together], batch_first=True))
            states |= {index: row[: len(examples[index])] for index, row in zip(together, hidden, strict=True)}
        return [states[index] for index in range(len(examples))]

    def forget(self) -> None:
        """Drop what layers have kept of earlier batches, such as dynamic RoPE's rates or a recurrent state."""
        for attributes, first in self._first_state:
            attributes.clear()
            attributes.update(first)

    def _final_states(self, tokens: Tensor) -> Tensor:
        kept: list[Tensor] = []

        def keep(_: object, inputs: tuple[Tensor]) -> tuple[Tensor]:
            kept.append(inputs[0])
            return (inputs[0][:, :1],)  # the model goes on to make the logits of these alone

        with self._output_layer.register_forward_pre_hook(keep):
            self._logits(tokens)
        hidden = kept[0].to(self.weight.dtype) * self._scale
        return hidden if self._output_layer.bias is None else pad(hidden, (0, _BIAS_COLUMNS), value=self._scale)

    def _logits(self, tokens: Tensor) -> Tensor:
        """With a mask, since some classes would otherwise hide each token that has the padding's id."""
        tokens = to_device(tokens, self.weight.device)
        with without_padding():
            return self.module(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits

    def _measure_transform(self) -> tuple[float, float | None]:
        """What the model makes of a small and of a huge product shows its scale and its cap, whatever their names."""

        def replace(_: object, __: object, products: Tensor) -> Tensor:
            return products.new_tensor([_SMALL, _HUGE], dtype=torch.float32)[None, :, None].expand_as(products).clone()

        with self._output_layer.register_forward_hook(replace):
            small, huge = self._logits(torch.ones(1, 2, dtype=torch.long))[0].amax(-1).tolist()
        return small / _SMALL, huge if huge < small / _SMALL * _HUGE / 2 else None

    def _check(self, folder: Path) -> None:
        """On two rows that differ only in their last tokens."""
        tokens = torch.arange(1, _PROBE_TOKENS + 1).repeat(2, 1)
        tokens[1, _PROBE_TOKENS // 2 :] += _PROBE_TOKENS
        own = self._logits(tokens).float()
        ours = self.head(self._final_states(tokens).flatten(0, 1), self.weight).logits()
        allowed = self.rounding * own.abs().max()
        name = f"{type(self.module).__name__} of {folder}"
        if not own.isfinite().all():
            raise UserError(f"The {name} gives logits that are not finite. Check its weights.")
        if ours.shape != own.flatten(0, 1).shape or (ours - own.flatten(0, 1)).abs().max() > allowed:
            raise UserError(
                f"The {name} does more to its output layer's products than to scale and cap them, so its logits can't "
                "be made from its final states. Choose another model."
            )
        if own[:, : _PROBE_TOKENS // 2].diff(dim=0).abs().max() > allowed:
            raise UserError(f"The {name} isn't causal: its predictions depend on later tokens. Choose another model.")


def _load(folder: Path, dtype: torch.dtype) -> Any:
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=(config := load_config(folder)),
        attn_implementation=config._attn_implementation,
        dtype=dtype,
        device_map=torch.device(torch.cuda.current_device()),
        trust_remote_code=False,
        # The model's own may have penalties, or ban tokens. And where transformers 4.57 reads that, it also imports
        # the folder's custom_generate/generate.py, whatever `trust_remote_code` says.
        generation_config=transformers.GenerationConfig(),
        output_loading_info=True,
    )
    if lacking := sorted(found["missing_keys"]):  # transformers has given them random values
        raise UserError(f"{folder} lacks {listed(lacking)}. Check that it is whole, and that config.json describes it.")
    # A whole part of another name, such as a vision tower, has no effect on the text's logits.
    if extra := sorted(key for key in found["unexpected_keys"] if hasattr(model, key.partition(".")[0])):
        raise UserError(f"{folder} holds {listed(extra)}, which config.json has no place for. Check that file.")
    return model.requires_grad_(False).eval()


def _steady_length(config: Any) -> int:
    """Beyond this, what a row gets may depend on the length of its batch, which no short trial shows."""
    # Dynamic RoPE stretches from the first on, and Llama 4 sharpens its attention from the second.
    length = _shortest(config, "max_position_embeddings", "floor_scale")
    if "long_factor" in (rope := getattr(config, "rope_scaling", None) or {}):  # LongRoPE changes its factors
        return min(length, _shortest(config, _ORIGINAL), rope.get(_ORIGINAL) or length)
    return length


def _shortest(config: Any, *keys: str) -> int:
    lengths = (getattr(config, key, None) for key in keys)
    return min((length for length in lengths if isinstance(length, int) and length > 0), default=sys.maxsize)


def _with_bias(layer: Any, dtype: torch.dtype) -> Tensor:
    """A bias becomes a further column, which meets a constant among the states."""
    weight = layer.weight.detach().to(dtype)
    return weight if layer.bias is None else torch.cat([weight, pad(layer.bias[:, None], (0, _BIAS_COLUMNS - 1))], 1)


class LastStageModel(FrozenModel):
    """Each rank of the last pipeline stage holds it whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._model: TransformersModel | None = None

    def load(self, like: ModelSpec, paired: Sequence[str], strategy: Any) -> None:
        if parallel_state.is_pipeline_last_stage(ignore_virtual=True):
            self._model = TransformersModel(self._folder, like.config.params_dtype)
            self._weight = _share(self._model.weight, like.config.vocab_size)

    def head(self, states: States, batch: Batch) -> Head:
        """The ranks that hold parts of the same sequences share out the examples."""
        assert self._model
        group, tokens = parallel_state.get_tensor_and_context_parallel_group(), batch.columns["tokens"].cpu()
        mine = list(_examples(batch))[group.rank() :: group.size()]
        length = len(batch.loss_mask) * parallel_state.get_context_parallel_world_size()
        hidden = self._weight.new_zeros(len(tokens), length, self._weight.size(1))
        for place, final in zip(mine, self._model.final_states([tokens[place] for place in mine]), strict=True):
            hidden[place] = final
        if group.size() > 1:
            torch.distributed.all_reduce(hidden, group=group)
        return self._model.head(batch.counted_of(hidden), self._weight)

    def generator(self, vocab_size: int, stop_tokens: Collection[int], batch_size: int) -> Generator:
        return TransformersGenerator(self._model, vocab_size, stop_tokens, batch_size)


def _share(weight: Tensor, rows: int) -> Tensor:
    """The output layer's rows for the ids that this rank has of the student's `rows`."""
    group = parallel_state.get_tensor_model_parallel_group()
    if group.size() == 1:
        return weight
    each = rows // group.size()
    mine = weight[group.rank() * each :][:each]
    return mine if len(mine) == each else pad(mine, (0, 0, 0, each - len(mine)))


def _examples(batch: Batch) -> Iterator[tuple[int, slice]]:
    """Each one's sequence, and its places up to its last counted token."""
    columns = (batch.columns[name].cpu() for name in ("position_ids", "loss_mask"))
    for sequence, (positions, mask) in enumerate(zip(*columns, strict=True)):
        counted = mask.nonzero()[:, 0]
        starts = counted - positions[counted]
        for start, last in dict(zip(starts.tolist(), counted.tolist(), strict=True)).items():
            yield sequence, slice(start, last + 1)
