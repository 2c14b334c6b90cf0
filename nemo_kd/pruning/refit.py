"""Refitting a cut model's matrices, in order, so that its hidden states follow its source's.

Each matrix is fitted on the states that the student itself has reached, so it also corrects the errors before it.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_kd.checkpoints import Model
from nemo_kd.pruning.calibration import Documents, with_progress
from nemo_kd.pruning.forward import (
    FINAL_NORM,
    LazyModules,
    ResidualBlock,
    embed,
    likeliest_rows,
    logits,
    require_finite,
    run_layers,
)
from nemo_kd.pruning.plan import PruningPlan, Width, cut_model, kept_indices

Weights = dict[str, Tensor]
_GAIN_TOKENS, _GAIN_VOCABULARY, _GAIN_STEPS = 2048, 8192, 10
_STRENGTHS = (10, 1, 0.3, 0.1, 0.03, 0.01, 1e-3)  # times the mean of the Gram matrix's diagonal
_HELD_OUT = 8  # the last part in this many of each batch


def refit(source: Model, plan: PruningPlan, batches: list[Documents], device: str) -> Iterator[Weights]:
    """The student's weights that change, a layer at a time."""
    fit, layers = _Refitter(source, cut_model(source, plan), plan.width, batches, device), plan.layers
    fit.advance_source(range(layers[0]))
    ends = [*layers[1:], source.architecture.num_layers]
    for index, (layer, end) in enumerate(zip(with_progress(layers, "Refitting", "layer"), ends, strict=True)):
        yield fit.layer(index, layer, dropped=range(layer + 1, end))
    yield fit.output()


class _Refitter:
    """Holds both models' hidden states for all the calibration tokens, as they are before the next block."""

    def __init__(self, source: Model, cut: Model, width: Width, batches: list[Documents], device: str) -> None:
        self._source, self._cut, self._width, self._batches, self._device = source, cut, width, batches, device
        self._theirs, self._ours = embed(source, batches, device), embed(cut, batches, device)
        self._changed: Weights = {}

    def advance_source(self, layers: range) -> None:
        run_layers(self._source, layers, self._theirs, self._batches)

    def layer(self, index: int, origin: int, dropped: range) -> Weights:
        """The MLP also takes on the work of the layers that were dropped after this one."""
        student, self._changed = LazyModules(self._cut, self._device), {}
        for attends in (True, False):
            block = ResidualBlock(index, attends)
            self._fit_reader(student, block, ResidualBlock(origin, attends))
            self.advance_source(range(0) if attends else dropped)
            self._fit_writer(student, block)
        return self._changed

    def _fit_reader(self, student: LazyModules, block: ResidualBlock, origin: ResidualBlock) -> None:
        """To what the source's matrix reads from its own state. The source passes through the block meanwhile."""
        source, ridge = LazyModules(self._source, self._device), Ridge()
        for at, batch in enumerate(self._batches):
            theirs, ours = source.norm(origin.norm, self._theirs[at]), student.norm(block.norm, self._ours[at])
            ridge.add(ours, self._difference(theirs, ours))
            mixed = source.mix(origin, source.linear(origin.reader, theirs), batch)
            self._theirs[at] = self._theirs[at] + source.write(origin, mixed)
        rows = self._kept(source.weight(origin.reader).T, "qkv" if block.attends else "gate_and_up", origin.layer)
        self._change(student, block.reader, ridge.solve(through=rows))

    def _fit_writer(self, student: LazyModules, block: ResidualBlock) -> None:
        """To what the student's state lacks of the source's. Tokens count by their relative error, or the few with
        huge states would decide the fit."""
        mixed, lacking, weights, ridge = [], [], [], Ridge()
        for ours, theirs, batch in zip(self._ours, self._theirs, self._batches, strict=True):
            target = self._kept(require_finite(theirs), "channels")
            mixed.append(x := student.mix(block, student.linear(block.reader, student.norm(block.norm, ours)), batch))
            weights.append(weight := (target.square().sum(-1, keepdim=True) + 1e-12).rsqrt())
            error = target - (ours + student.write(block, x))
            if student.arch.post_norms:  # with each token's scale held as it is, the block is linear again
                x = x * student.linear(block.writer, x).square().mean(-1, keepdim=True).add(1e-12).rsqrt()
                lacking.append(target - ours)
            ridge.add(x * weight, error * weight)
        change = ridge.solve()
        if student.arch.post_norms and change is not None:
            self._fit_through_norm(student, block, change, mixed, lacking, weights)
        else:
            self._change(student, block.writer, change)
        self._ours = [ours + student.write(block, x) for ours, x in zip(self._ours, mixed, strict=True)]

    def _fit_through_norm(
        self,
        student: LazyModules,
        block: ResidualBlock,
        change: Tensor,
        mixed: list[Tensor],
        lacking: list[Tensor],
        weights: list[Tensor],
    ) -> None:
        """Gemma normalizes what a block writes. The matrix takes the direction, and the norm's gain the size."""
        norm = f"{block.writer}.post_layernorm"
        gain = student.gain(norm)
        self._change(student, block.writer, change * (gain / (gain.square() + 0.01 * gain.square().mean()))[:, None])
        product = square = torch.zeros_like(gain)
        for x, wanted, weight in zip(mixed, lacking, weights, strict=True):
            direction = student.normalize(student.linear(block.writer, x)) * weight
            product = product + (direction * (wanted - student.write(block, x)) * weight).sum(0)
            square = square + direction.square().sum(0)
        self._change(student, norm, product / (square + 0.01 * square.mean()))

    def output(self) -> Weights:
        source, student, self._changed = (
            LazyModules(self._source, self._device),
            LazyModules(self._cut, self._device),
            {},
        )
        arch = student.arch
        if not arch.share_embeddings_and_output_weights:
            ridge = Ridge()
            for ours, theirs in zip(self._ours, self._theirs, strict=True):
                final = student.final_norm(ours)
                ridge.add(final, self._difference(source.final_norm(theirs), final))
            if (change := ridge.solve()) is not None:
                self._change(student, "output_layer", source.output_weight() @ change)

        step = max(sum(map(len, self._ours)) // _GAIN_TOKENS, 1)
        ours, theirs = (torch.cat([state[::step] for state in states]) for states in (self._ours, self._theirs))
        final = source.final_norm(theirs)
        rows = likeliest_rows(arch, final, source.output_weight(), _GAIN_VOCABULARY)
        target = logits(arch, final, source.output_weight()[rows]).softmax(-1)
        self._change(student, FINAL_NORM, _gain_change(student, ours, student.output_weight()[rows], target))
        return self._changed

    def _difference(self, theirs: Tensor, ours: Tensor) -> Tensor:
        """In the source's channels, where those that were cut count as zero."""
        difference = theirs.clone()
        difference[:, self._width.channels or slice(None)] -= ours
        return difference

    def _kept(self, values: Tensor, axis: str, layer: int = -1) -> Tensor:
        indices = kept_indices(self._source.architecture, self._width, axis, layer)
        return values if indices is None else values[:, indices.to(values.device)]

    def _change(self, student: LazyModules, module: str, change: Tensor | None) -> None:
        """The weight is rounded at once to the type that stores it, so that later fits correct that error too."""
        if change is not None:
            name = f"{module}.weight"
            stored = (student.weight(module) + change).to(self._cut.dtype_of(name))
            student.loaded[name], self._changed[name] = stored.float(), stored.cpu()


def _gain_change(student: LazyModules, states: Tensor, head: Tensor, target: Tensor) -> Tensor:
    """Of the last norm, by the KL itself. It gives a blurred state a sharp one's length, and so its confidence."""
    final, unit = student.final_norm(states), student.normalize(states) * student.gain(FINAL_NORM)
    share = torch.zeros_like(final[0], requires_grad=True)
    optimizer = torch.optim.LBFGS([share], max_iter=_GAIN_STEPS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(logits(student.arch, final + unit * share, head), target)
        value.backward()
        return value

    optimizer.step(loss)
    return share.detach() * student.gain(FINAL_NORM)


class Ridge:
    """Ridge regression from running sums, for the change to a matrix that best removes its errors.

    The ridge pulls towards no change, with a strength that is chosen on held-out tokens.
    """

    def __init__(self) -> None:
        self._gram: list[Tensor] = []  # [inputs, inputs], of the fitted and of the held-out tokens
        self._cross: list[Tensor] = []  # [inputs, outputs]

    def add(self, inputs: Tensor, errors: Tensor) -> None:
        """Both have a row for each token, already multiplied by the root of that token's weight."""
        split = [len(inputs) - len(inputs) // _HELD_OUT]
        for part, (x, y) in enumerate(zip(inputs.tensor_split(split), errors.tensor_split(split), strict=True)):
            gram, cross = x.T @ x, x.T @ y
            if part == len(self._gram):
                self._gram.append(gram)
                self._cross.append(cross)
            else:
                self._gram[part] += gram
                self._cross[part] += cross

    def solve(self, through: Tensor | None = None) -> Tensor | None:
        """[outputs, inputs], or `None` if no change helps the held-out tokens.

        With `through`, the errors are those that were added times this matrix, which saves a product for each token.
        """
        gram, held_gram = self._gram
        cross, held_cross = (sums if through is None else sums @ through for sums in self._cross)
        best, lowest = None, 0.0
        for strength in _STRENGTHS if cross.any() else ():
            if (change := _solved(gram, cross, strength)) is None:
                break
            error = (change * (held_gram @ change - 2 * held_cross)).sum().item()  # less that of no change
            if not error < lowest:
                break
            best, lowest = strength, error
        change = None if best is None else _solved(gram + held_gram, cross + held_cross, best)
        return None if change is None else change.T


def _solved(gram: Tensor, cross: Tensor, strength: float) -> Tensor | None:
    """`None` if rounding leaves the system singular."""
    pulled = gram.clone()
    pulled.diagonal().add_(strength * gram.diagonal().mean())
    factor, failed = torch.linalg.cholesky_ex(pulled)
    return None if failed else torch.cholesky_solve(cross, factor)
