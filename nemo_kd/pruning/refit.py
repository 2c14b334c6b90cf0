"""Refitting a cut model's matrices, in order, so that its hidden states follow its source's.

Each matrix is fitted on the states that the student itself has reached, so it also corrects the errors before it.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_kd.checkpoints import Model
from nemo_kd.pruning.calibration import Documents
from nemo_kd.pruning.cut import cut_model, kept_indices
from nemo_kd.pruning.forward import FINAL_NORM, Block, Piece, capped, likeliest_rows, require_finite
from nemo_kd.pruning.plan import Plan, Width
from nemo_kd.pruning.progress import counted
from nemo_kd.pruning.ridge import Ridge

Weights = dict[str, Tensor]
_GAIN_TOKENS, _GAIN_VOCABULARY, _GAIN_STEPS = 2048, 8192, 10


def refit(source: Model, plan: Plan, batches: list[Documents], device: str) -> Iterator[Weights]:
    """The student's weights that change, a layer at a time."""
    fit, layers = _Refit(source, cut_model(source, plan), plan.width, batches, device), plan.layers
    fit.advance_source(range(layers[0]))
    ends = [*layers[1:], source.architecture.num_layers]
    for index, (layer, end) in enumerate(zip(counted(layers, "Refitting", "layer"), ends, strict=True)):
        yield fit.layer(index, layer, dropped=range(layer + 1, end))
    yield fit.output()


class _Refit:
    """Holds both models' hidden states for all the calibration tokens, as they are before the next block."""

    def __init__(self, source: Model, cut: Model, width: Width, batches: list[Documents], device: str) -> None:
        self._source, self._cut, self._width, self._batches, self._device = source, cut, width, batches, device
        self._theirs, self._ours = (list(map(Piece(model, device).embed, batches)) for model in (source, cut))
        self._changed: Weights = {}

    def advance_source(self, layers: range) -> None:
        for layer in layers:
            piece = Piece(self._source, self._device)
            for at, batch in enumerate(self._batches):
                self._theirs[at] = piece.layer(layer, self._theirs[at], batch)

    def layer(self, index: int, origin: int, dropped: range) -> Weights:
        """The MLP also takes on the work of the layers that were dropped after this one."""
        student, self._changed = Piece(self._cut, self._device), {}
        for attends in (True, False):
            block = Block(index, attends)
            self._fit_reader(student, block, Block(origin, attends))
            self.advance_source(range(0) if attends else dropped)
            self._fit_writer(student, block)
        return self._changed

    def _fit_reader(self, student: Piece, block: Block, origin: Block) -> None:
        """To what the source's matrix reads from its own state. The source passes through the block meanwhile."""
        source, ridge = Piece(self._source, self._device), Ridge()
        for at, batch in enumerate(self._batches):
            theirs, ours = source.norm(origin.norm, self._theirs[at]), student.norm(block.norm, self._ours[at])
            ridge.add(ours, self._difference(theirs, ours))
            mixed = source.mix(origin, source.linear(origin.reader, theirs), batch)
            self._theirs[at] = self._theirs[at] + source.write(origin, mixed)
        rows = self._kept(source.weight(origin.reader).T, "qkv" if block.attends else "gate_and_up", origin.layer)
        self._change(student, block.reader, ridge.solve(through=rows))

    def _fit_writer(self, student: Piece, block: Block) -> None:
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
        student: Piece,
        block: Block,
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
        source, student, self._changed = Piece(self._source, self._device), Piece(self._cut, self._device), {}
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
        final, cap = source.final_norm(theirs), arch.final_logit_softcapping
        rows = likeliest_rows(final, source.output_weight(), cap, _GAIN_VOCABULARY)
        target = capped(F.linear(final, source.output_weight()[rows]), cap).softmax(-1)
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

    def _change(self, student: Piece, module: str, change: Tensor | None) -> None:
        """The weight is rounded at once to the type that stores it, so that later fits correct that error too."""
        if change is not None:
            name = f"{module}.weight"
            stored = (student.weight(module) + change).to(self._cut.dtype_of(name))
            student.loaded[name], self._changed[name] = stored.float(), stored.cpu()


def _gain_change(student: Piece, states: Tensor, head: Tensor, target: Tensor) -> Tensor:
    """Of the last norm, by the KL itself. It gives a blurred state a sharp one's length, and so its confidence."""
    final, unit = student.final_norm(states), student.normalize(states) * student.gain(FINAL_NORM)
    share = torch.zeros_like(final[0], requires_grad=True)
    optimizer = torch.optim.LBFGS([share], max_iter=_GAIN_STEPS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = capped(F.linear(final + unit * share, head), student.arch.final_logit_softcapping)
        value = F.cross_entropy(logits, target)
        value.backward()
        return value

    optimizer.step(loss)
    return share.detach() * student.gain(FINAL_NORM)
