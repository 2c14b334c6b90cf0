"""The same results as other packages' functions that make the host wait for the device in every layer."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor


@contextmanager
def fewer_waits() -> Iterator[None]:
    from megatron.core.transformer.moe import token_dispatcher
    from modelopt.torch.quantization import nn, tensor_quant

    with (
        mock.patch.object(token_dispatcher, "permute", partial(sort_by_expert, token_dispatcher.permute)),
        mock.patch.object(tensor_quant, "_tensor_quant", round_to_integers),
        # A range that is not finite makes the loss so too, and the run then stops with the cause.
        mock.patch.object(nn.TensorQuantizer, "_validate_amax", lambda *_: None),
    ):
        yield


def without_padding() -> AbstractContextManager[object]:
    """For a call of `transformers` whose mask is all ones. It would wait for the device to find that out."""
    from transformers import masking_utils

    is_causal = masking_utils._ignore_causal_mask_sdpa
    return mock.patch.multiple(
        masking_utils,
        create=True,
        _ignore_causal_mask_sdpa=lambda _, *args, **options: is_causal(None, *args, **options),
        is_tracing=lambda *_: True,  # a recurrence then takes the mask unread
    )


def sort_by_expert(as_megatron: Callable[..., Any], tokens: Tensor, is_picked: Tensor, **options: Any) -> Any:
    """Megatron selects by the mask `is_picked`, and so waits twice for a count that is known beforehand."""
    weights, count = options.get("probs"), options["num_out_tokens"]
    if weights is None or not isinstance(count, int) or options["fused"] or options.get("drop_and_pad"):
        return as_megatron(tokens, is_picked, **options)
    picks = is_picked.T.flatten().to(torch.int8).argsort(descending=True, stable=True)[:count]
    rows = picks % len(tokens)
    return tokens.index_select(0, rows), weights.T.flatten().index_select(0, picks), rows


def round_to_integers(values: Tensor, ranges: Tensor, bits: int, unsigned: bool, is_narrow: bool) -> Tensor:
    """ModelOpt's way where it has no kernel, as for a range for each token. A range of 0 gives zeros."""
    most = 2.0 ** (bits - 1 + unsigned) - 1
    least = 0 if unsigned else -most if is_narrow else -most - 1
    ranges = ranges.float()
    scale, is_empty = ranges.new_full((), most) / ranges, ranges <= 2**-24
    levels = (values.float() * scale.masked_fill(is_empty, 0)).round_().clamp_(least, most)
    return levels.div_(scale.masked_fill(is_empty, 1)).to(values.dtype)
