"""What a layer keeps between tokens. Keys and values lie in pages, so that no row pays for another's length."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import embedding_bag

from nemo_kd.backends.sampling import PAGE
from nemo_kd.losses.products import batched_product
from nemo_kd.losses.vocabulary import ABSENT
from nemo_kd.modeling.attention import FOR_ANY_LENGTH, AttentionRule, within_examples


class Pages(NamedTuple):
    """The first pages of the cache, among which are all that hold a token. Each belongs to one row."""

    owners: Tensor  # [pages]
    ages: Tensor  # [pages, PAGE]: how far each place lies behind its row's newest token; negative if it is empty
    by_row: Tensor  # [pages]: those of the first row, then those of the second, and so on
    firsts: Tensor  # [rows]: where each row's begin in `by_row`

    def over_rows(self, values: Tensor, reduction: str) -> Tensor:
        """[pages, ...] to [rows, ...]. A scatter would add in no fixed order on a GPU, and so not repeat its result."""
        reduced = embedding_bag(self.by_row, values.flatten(1), self.firsts, mode=reduction)
        return reduced.unflatten(1, values.shape[1:])


class Pass(NamedTuple):
    """Tokens that go through the model together, end to end: whole prompts, or in a decode step one for each row.

    Padding is written to the last page and the last slot, which are never read for a real row.
    """

    positions: Tensor  # [tokens]
    places: Tensor  # [tokens]: each one's page times `PAGE`, plus its place there
    slots: Tensor  # [rows]: where a recurrence keeps each one's state
    prompts: tuple[int, ...] = ()  # their lengths
    pages: Pages | None = None  # in a decode step


class LayerCache:
    """That of a layer which keeps nothing, such as an MLP."""

    def tensors(self) -> list[Tensor]:
        """Their first dimension is that of the pages, or of the slots."""
        return []

    def move_pages(self, sources: Tensor, targets: Tensor) -> None:
        pass


class KeyValues(LayerCache):
    def __init__(self, pages: int, groups: int, channels: tuple[int, int], dtype: torch.dtype) -> None:
        """`channels` are those of a key and of a value."""
        device = torch.cuda.current_device()
        self.keys, self.values = (
            torch.zeros(pages, groups, PAGE, each, dtype=dtype, device=device) for each in channels
        )

    def tensors(self) -> list[Tensor]:
        return [self.keys, self.values]

    def move_pages(self, sources: Tensor, targets: Tensor) -> None:
        for tensor in self.tensors():
            tensor[targets] = tensor[sources]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, step: Pass, rule: AttentionRule) -> Tensor:
        """Keeps the keys and values. All are [tokens, heads, channels], as the result is."""
        page, place = step.places // PAGE, step.places % PAGE
        self.keys[page, :, place], self.values[page, :, place] = key, value
        if step.pages is not None:
            return self._over_pages(query, step.pages, rule)
        with sdpa_kernel(FOR_ANY_LENGTH):
            tensors = query[:, None], key[:, None], value[:, None]
            return within_examples(rule, *tensors, [*step.prompts], [range(len(query))])[:, 0]

    def _over_pages(self, query: Tensor, pages: Pages, rule: AttentionRule) -> Tensor:
        """Each page meets its owner's query where it lies, and a row's softmax is put together from its pages' sums."""
        keys, values = self.keys[: pages.owners.size(0)], self.values[: pages.owners.size(0)]
        grouped = query.unflatten(1, (keys.size(1), -1))[pages.owners]  # [pages, groups, heads, channels]
        scores = batched_product(grouped, keys.mT) * (rule.scale or query.size(2) ** -0.5)
        if rule.cap:
            scores = (scores / rule.cap).tanh() * rule.cap
        is_hidden = pages.ages < 0 if rule.reach is None else (pages.ages < 0) | (pages.ages > rule.reach)
        scores = scores.masked_fill(is_hidden[:, None, None], ABSENT)
        weights = (scores - pages.over_rows(scores.amax(-1, keepdim=True), "max")[pages.owners]).exp()
        parts = torch.cat([batched_product(weights.to(values.dtype), values), weights.sum(-1, keepdim=True)], -1)
        mixed, total = pages.over_rows(parts, "sum").split([values.size(3), 1], -1)
        return (mixed / total.clamp(min=1)).flatten(1, 2).to(query.dtype)  # a row of padding may have no page
