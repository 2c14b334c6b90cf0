"""Refitting a cut model's matrices, in order, so that its hidden states follow its source's.

Each matrix is fitted on the states that the student itself has reached, so it also corrects the errors before it.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_kd.architecture.tensors import vocabulary_tensors
from nemo_kd.backends import anatomy
from nemo_kd.backends.hollow import Experts
from nemo_kd.checkpoints import Model
from nemo_kd.errors import UserError
from nemo_kd.pruning.calibration import Documents
from nemo_kd.pruning.cutting import cut_model
from nemo_kd.pruning.merging import best_neurons, by_neuron, has_such_an_mlp, scored
from nemo_kd.pruning.plan import Width
from nemo_kd.pruning.progress import with_progress
from nemo_kd.pruning.ridge import Ridge, difference
from nemo_kd.pruning.stack import Flow, Stack, require_finite
from nemo_kd.pruning.tracing import Part, calls_in, has_a_gain, parts_of

Weights = dict[str, Tensor]
_GAIN_TOKENS, _GAIN_VOCABULARY, _GAIN_STEPS = 2048, 8192, 10
_MERGING_BATCHES = 6  # of which the source's states are held for each of a run of dropped layers
_TOKENS_AT_ONCE = 256  # of an expert's, so that the ridge holds some of each text out


class Change(NamedTuple):
    parameter: Tensor
    view: Tensor  # of that, with the shape of `by`
    by: Tensor


def refit(
    source: Stack, cut: Model, layers: Sequence[int], width: Width, batches: list[Documents]
) -> Iterator[Weights]:
    """The student's weights that change, a layer at a time."""
    # Its readers have the student's rows and all of the source's channels.
    wide = cut_model(source.model, cut.architecture, layers, width.model_copy(update={"channels": None}))
    fit, ends = _Refitter(source, Stack(cut), wide, width, batches), [*layers[1:], source.arch.num_layers]
    source.run_all(range(layers[0]), fit.theirs)
    for index, (layer, end) in enumerate(zip(with_progress(layers, "Refitting", "layer"), ends, strict=True)):
        yield fit.layer(index, layer, dropped=range(layer + 1, end))
    yield fit.output()


class _Refitter:
    """Holds both models' hidden states for all the calibration tokens, as they are before the next layer."""

    def __init__(self, source: Stack, student: Stack, wide: Model, width: Width, batches: list[Documents]) -> None:
        self._source, self._student, self._wide, self._channels = source, student, wide, width.channels or slice(None)
        self.theirs, self._ours = list(map(source.start, batches)), list(map(student.start, batches))
        if self._ours[0].state.numel() != batches[0].tokens.numel() * student.hollow.width:
            raise UserError(
                f"The layers of a {type(source.module).__name__} pass on several states for each token, which the "
                "refit can't follow. Prune without it."
            )
        self._sampled = slice(None, None, math.ceil(len(batches) / _MERGING_BATCHES))
        self._is_exact = True  # before the first part that was cut, there is nothing to correct
        self._changed: Weights = {}
        self._layer: Any = None

    def layer(self, index: int, origin: int, dropped: range) -> Weights:
        """Its last blocks also take on the work, and the best neurons, of the layers that were dropped after it."""
        self._index, self._changed = index, {}
        with self._student.loaded(index) as self._layer:
            parts = parts_of(self._student, index, self._ours[0])
            seen, samples = self._advance_source(origin, dropped, parts)
            for part in parts:
                self._targets = [each[part.next_reader or ""][:, self._channels] for each in seen]
                self._is_exact = self._is_exact and not next(self._errors(part, []))[1].any()
                if self._is_exact:
                    continue
                if not self._merge_neurons(part, samples):
                    self._fit_readers(part, seen)
                if part.experts:
                    self._fit_experts(part, part.experts)
                else:
                    self._fit_writer(part)
            self._student.run_all([index], self._ours)
        return self._changed

    def _advance_source(
        self, origin: int, dropped: range, parts: list[Part]
    ) -> tuple[list[dict[str, Tensor]], dict[int, list[Flow]]]:
        """What each batch shows in the layer that is kept, and a sample of the batches as they reach each layer."""
        names = [name for part in parts for name in (*part.readers[:1], part.next_reader) if name]
        samples = {origin: self.theirs[self._sampled]}
        with self._source.loaded(origin):
            seen = [self._source.watch(origin, flow, names) for flow in self.theirs]
        self.theirs[:] = (flow.at(each.pop("")) for flow, each in zip(self.theirs, seen, strict=True))
        for layer in dropped:
            samples[layer] = self.theirs[self._sampled]
            self._source.run_all([layer], self.theirs)
        for each, flow in zip(seen, self.theirs, strict=True):
            each[""] = require_finite(flow.rows(flow.state))
        return seen, samples

    def _merge_neurons(self, part: Part, samples: dict[int, list[Flow]]) -> bool:
        """Whether the MLP has taken neurons of dropped layers. Its readers are then fitted already."""
        source, origin, flows = self._source, min(samples), self._ours[self._sampled]
        if not part.writer or part.post_norm or part.next_reader:
            return False
        samples = {
            layer: own
            for layer, own in samples.items()
            if layer in own[0].calls and has_such_an_mlp(source.layers[layer], part, source.hollow.width)
        }
        if origin not in samples or len(samples) == 1:
            return False

        def inputs(name: str, flows: list[Flow]) -> list[Tensor]:
            return [self._student.watch(self._index, flow, (), until=name)[name] for flow in flows]

        views, weights = (
            list(by_neuron(self._layer, part)),
            _token_weights(torch.cat(scored(self._targets[self._sampled]))),
        )
        ours = inputs(part.readers[0], flows)
        neurons = best_neurons(source, part, samples, ours, weights, self._channels, len(views[0][1]))
        if (neurons.layers == origin).all():
            return False
        changes = [Change(*own, new - own[1]) for own, new in zip(views, neurons.weights, strict=True)]
        with _changed(changes, 1.0):  # a family may do more between its matrices, and differently in each layer
            error = torch.cat(inputs(part.writer, scored(flows))) - neurons.activations.T
        if fire_alike := bool(error.norm() <= 1e-2 * neurons.activations.norm()):
            self._commit(changes)
        return fire_alike

    def _fit_readers(self, part: Part, seen: list[dict[str, Tensor]]) -> None:
        """To what the source's matrices read from its own state."""
        if not part.readers:
            return
        ridge, name = Ridge(), part.readers[0]
        for flow, theirs in zip(self._ours, seen, strict=True):
            ours = self._student.watch(self._index, flow, (), until=name)[name]
            ridge.add(ours, difference(theirs[name], ours, self._channels))
        readers = list(map(self._layer.get_submodule, part.readers))
        wide = [self._wide.tensors[self._student.names[each.weight]].to(ours) for each in readers]
        rows = [weight.T if anatomy.is_transposed(each) else weight for each, weight in zip(readers, wide, strict=True)]
        if (change := ridge.solve(through=torch.cat(rows).T)) is not None:
            shares = zip(readers, change.split(list(map(len, rows))), strict=True)
            self._commit([Change(each.weight, anatomy.matrix(each), by) for each, by in shares])

    def _fit_writer(self, part: Part) -> None:
        """To what the student's state lacks of the source's."""
        assert part.writer
        writer, ridge, first = self._layer.get_submodule(part.writer), Ridge(), list[Tensor]()
        for seen, error, weight in self._errors(part, [part.writer, part.post_norm]):
            x = seen[part.writer]
            if part.post_norm:  # with each token's scale held as it is, the block is linear again
                x = x * _inverse_size(seen[part.post_norm])
            ridge.add(x * weight, error * weight)
            first = first or [x, error]
        if (change := ridge.solve()) is None:
            return
        written = first[0] @ change.T
        if part.post_norm:  # the matrix takes the direction, and then the norm's gain the size
            gain = _gain(self._layer.get_submodule(part.post_norm))
            change = change * (gain / (gain.square() + 0.01 * gain.square().mean()))[:, None]
        self._try(part, [Change(writer.weight, anatomy.matrix(writer), change)], written, first[1])
        if part.post_norm:
            self._fit_gain(part, part.post_norm)

    def _fit_gain(self, part: Part, name: str) -> None:
        norm, first = self._layer.get_submodule(name), list[Tensor]()
        product = square = torch.zeros_like(norm.weight)
        for seen, error, weight in self._errors(part, [name]):
            direction = seen[name] * _inverse_size(seen[name])
            product = product + (direction * error * weight.square()).sum(0)
            square = square + (direction * weight).square().sum(0)
            first = first or [direction, error]
        change = product / (square + 0.01 * square.mean())
        self._try(part, [Change(norm.weight, norm.weight, change)], first[0] * change, first[1])

    def _fit_experts(self, part: Part, experts: Experts) -> None:
        """Each in turn, on its own tokens, to the error that those before it have left."""
        routed: dict[str, Tensor] = {}
        with experts.watching(routed):
            passes = zip(self._errors(part, []), self._ours, strict=True)
            columns = [(*map(flow.rows, (routed["inputs"], routed["gates"])), *rest) for (_, *rest), flow in passes]
        inputs, gates, errors, weights = map(torch.cat, zip(*columns, strict=True))
        first_errors, changes = columns[0][2], []
        del columns
        for expert in range(experts.count):
            rows, ridge = gates[:, expert].nonzero()[:, 0], Ridge()
            x = experts.activations(expert, inputs[rows]) * gates[rows, expert, None]
            for some, mine in zip(rows.split(_TOKENS_AT_ONCE), x.split(_TOKENS_AT_ONCE), strict=True):
                ridge.add(mine * weights[some], errors[some] * weights[some])
            if (change := ridge.solve()) is not None:
                errors[rows] -= x @ change.T
                changes.append(Change(*experts.writer(expert)[:2], change))
        if changes:
            self._try(part, changes, first_errors - errors[: len(first_errors)], first_errors)

    def _errors(self, part: Part, names: list[str | None]) -> Iterator[tuple[dict[str, Tensor], Tensor, Tensor]]:
        """For each batch: these modules' inputs, the error after the part, and each token's weight."""
        for flow, target in zip(self._ours, self._targets, strict=True):
            seen = self._student.watch(self._index, flow, filter(None, names), until=part.next_reader)
            state = seen[part.next_reader] if part.next_reader else flow.rows(seen[""])
            yield seen, target - state, _token_weights(target)

    def _try(self, part: Part, changes: list[Change], written: Tensor, before: Tensor) -> None:
        """On the first batch, which has the error `before`, and where the changes should add `written` to the state.

        A family may scale what a block writes, or do more to it. So the changes are also tried at the scale that
        undoes what is seen of that, and they are dropped if neither scale lowers the error.
        """

        def error_at(scale: float) -> Tensor:
            with _changed(changes, scale):
                _, error, weight = next(self._errors(part, []))
            return error * weight

        weight = _token_weights(self._targets[0])
        errors, written = {0.0: before * weight, 1.0: error_at(1.0)}, written * weight
        gain = float(((errors[0.0] - errors[1.0]) * written).sum() / written.square().sum())
        if gain > 0.01 and abs(gain - 1) > 0.01:
            errors[1 / gain] = error_at(1 / gain)
        if scale := min(errors, key=lambda scale: float(errors[scale].square().sum().nan_to_num(torch.inf))):
            self._commit([change._replace(by=scale * change.by) for change in changes])

    def output(self) -> Weights:
        source, student, self._changed = self._source, self._student, {}
        with calls_in(student.module) as calls:
            final = student.final(self._ours[0])
        last = next((call for call in reversed(calls) if has_a_gain(call.module)), None)
        norm = last.module if last and self._ours[0].rows(last.returned[0]).equal(final) else None
        ours, theirs = list(map(student.final, self._ours)), list(map(source.final, self.theirs))
        embedding, output = vocabulary_tensors(student.arch)
        if output != embedding:
            ridge = Ridge()
            for final, wanted in zip(ours, theirs, strict=True):
                ridge.add(final, difference(wanted, final, self._channels))
            if (change := ridge.solve()) is not None:
                weight = student.module.get_parameter(output)
                self._commit([Change(weight, weight, source.module.get_parameter(output) @ change)])
        if norm:
            step = max(sum(map(len, ours)) // _GAIN_TOKENS, 1)
            self._fit_last_gain(norm, *(torch.cat([final[::step] for final in finals]) for finals in (ours, theirs)))
        return self._changed

    def _fit_last_gain(self, norm: Any, ours: Tensor, theirs: Tensor) -> None:
        """By the KL itself. The norm gives a blurred state a sharp one's length, and so its confidence."""
        entries = self._source.likeliest(theirs, _GAIN_VOCABULARY)
        target, bias = self._source.logits(theirs, entries).softmax(-1), getattr(norm, "bias", None)
        unit, share = ours if bias is None else ours - bias, torch.zeros_like(ours[0], requires_grad=True)
        optimizer = torch.optim.LBFGS([share], max_iter=_GAIN_STEPS, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            logits = self._student.logits(ours + unit * share, entries)
            value = F.cross_entropy(logits, target, reduction="none").double().mean()  # or rounding steers the search
            value.backward()
            return value

        optimizer.step(loss)
        self._commit([Change(norm.weight, norm.weight, share.detach() * _gain(norm))])

    def _commit(self, changes: list[Change]) -> None:
        """A weight is rounded at once to the type that stores it, so that later fits correct that error too."""
        for change in changes:
            change.view.add_(change.by)
        for parameter in dict.fromkeys(change.parameter for change in changes):
            name = self._student.names[parameter]
            stored = parameter.to(self._student.model.dtype_of(name), copy=True)
            parameter.copy_(stored)
            self._changed[name] = stored.cpu()


@contextlib.contextmanager
def _changed(changes: list[Change], scale: float) -> Iterator[None]:
    before = [change.view.clone() for change in changes]
    for change in changes:
        change.view.add_(change.by, alpha=scale)
    try:
        yield
    finally:
        for change, values in zip(changes, before, strict=True):
            change.view.copy_(values)


def _token_weights(target: Tensor) -> Tensor:
    """Tokens count by their relative error, or the few with huge states would decide the fit."""
    return (target.square().sum(-1, keepdim=True) + 1e-12).rsqrt()


def _inverse_size(states: Tensor) -> Tensor:
    return states.square().mean(-1, keepdim=True).add(1e-12).rsqrt()


def _gain(norm: Any) -> Tensor:
    """What it multiplies each channel by, whether it stores that or 1 less."""
    signs = torch.ones_like(norm.weight)
    signs[::2] = -1
    signs = 100 * (signs - signs.mean())  # far above its epsilon
    return (norm(signs[None]) - norm(-signs[None]))[0] / (2 * signs * _inverse_size(signs))
