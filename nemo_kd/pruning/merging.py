"""One MLP from the best neurons of several layers': of one that is kept, and of those that were dropped after it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_kd.backends import anatomy
from nemo_kd.pruning.ridge import Ridge, difference
from nemo_kd.pruning.stack import Flow, Stack
from nemo_kd.pruning.tracing import Part


class Neurons(NamedTuple):
    """Each tensor has a row for each of them."""

    scores: Tensor
    layers: Tensor  # the source's, from which they come
    activations: Tensor  # on the student's states, for the tokens that scored them
    weights: list[Tensor]  # in the order of `by_neuron`

    def best_with(self, others: "Neurons | None", count: int) -> "Neurons":
        tensors = [*self[:3], *self.weights]
        if others:
            tensors = list(map(torch.cat, zip([*others[:3], *others.weights], tensors, strict=True)))
        kept = tensors[0].argsort(descending=True, stable=True)[:count].sort().values
        scores, layers, activations, *weights = (each[kept] for each in tensors)
        return Neurons(scores, layers, activations, weights)


def by_neuron(layer: Any, part: Part) -> Iterator[tuple[Tensor, Tensor]]:
    """Each of an MLP's parameters that has entries for each neuron, with a view whose first axis lists the neurons.

    The writer comes first. A reader's rows may be those of the gates, followed by those that they gate.
    """
    writer = layer.get_submodule(part.writer)
    yield writer.weight, (columns := anatomy.matrix(writer).T)
    for reader in map(layer.get_submodule, part.readers):
        yield reader.weight, anatomy.matrix(reader).unflatten(0, (-1, len(columns))).transpose(0, 1)
        if reader.bias is not None:
            yield reader.bias, reader.bias.view(-1, len(columns)).T


def has_such_an_mlp(layer: Any, part: Part, width: int) -> bool:
    """Whether it has this part as a plain MLP, and as its only one."""
    blocks = [block for block in anatomy.blocks(layer, width) if block.is_mlp]
    if anatomy.experts_name(layer) or [(each.writer, {*each.readers}) for each in blocks] != [
        (part.writer, {*part.readers})
    ]:
        return False
    neurons = anatomy.matrix(layer.get_submodule(part.writer)).size(1)
    return bool(part.readers) and not any(
        len(anatomy.matrix(layer.get_submodule(each))) % neurons for each in part.readers
    )


def scored(batches: Sequence[Any]) -> list[Any]:
    """The first is of the corpus, and the last of the source's own text."""
    return [*batches[:1], *batches[1:][-1:]]


def best_neurons(
    source: Stack,
    part: Part,
    flows: Mapping[int, list[Flow]],
    ours: list[Tensor],
    token_weights: Tensor,
    channels: list[int] | slice,
    count: int,
) -> Neurons:
    """`flows` has some batches as they reach each of the layers, and `ours` what the student's MLP reads in those.

    A neuron reads the student's state through the linear map that best turns it into the state that it is used to. Its
    score is the energy that it adds to the source's state, as far as it then still fires as it did.
    """
    assert part.writer
    reader, writer = part.readers[0], part.writer

    def of(index: int, batches: list[Flow]) -> Neurons:
        ridge, fired = Ridge(), []
        for at, (flow, state) in enumerate(zip(batches, ours, strict=True)):
            is_scored = at in scored(range(len(batches)))
            seen = source.watch(index, flow, [reader], until=writer if is_scored else reader)
            ridge.add(state, difference(seen[reader], state, channels))
            fired += [seen[writer]] if is_scored else []
        into = torch.eye(source.hollow.width, device=state.device)[:, channels]
        into = into if (change := ridge.solve()) is None else into + change
        pairs, before = zip(scored(batches), scored(ours), strict=True), torch.cat(fired)
        after = torch.cat([_activations(source, index, part, flow, state @ into.T) for flow, state in pairs])
        written, *read = (view for _, view in by_neuron(source.layers[index], part))
        weights = [written[:, channels], *(each @ into if each.ndim == 3 else each for each in read)]
        shared, own = ((after * each * token_weights.square()).sum(0) for each in (before, after))
        scores = shared.square() / own.clamp(min=1e-30) * weights[0].square().sum(1)
        return Neurons(scores, torch.full_like(scores, index), after.T, weights)

    best = None
    for index, batches in flows.items():
        with source.loaded(index):
            best = of(index, batches).best_with(best, count)
    assert best
    return best


def _activations(source: Stack, index: int, part: Part, flow: Flow, rows: Tensor) -> Tensor:
    """Those of the layer's MLP, if its readers got these `rows`."""
    assert part.writer

    def with_rows(_: object, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return given[0].flatten(0, -2).index_copy(0, flow.real, rows).view(given[0].shape), *given[1:]

    with contextlib.ExitStack() as stack:
        for reader in map(source.layers[index].get_submodule, part.readers):
            stack.enter_context(reader.register_forward_pre_hook(with_rows))
        return source.watch(index, flow, (), until=part.writer)[part.writer]
