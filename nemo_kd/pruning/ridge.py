"""Ridge regression from running sums."""

import torch
from torch import Tensor

_STRENGTHS = (10, 1, 0.3, 0.1, 0.03, 0.01, 1e-3)  # times each input's own sum of squares
_LEAST_HALVED = 512  # columns
_HELD_OUT = 8  # the last part in this many of each batch


class Ridge:
    """Finds the change to a matrix that best removes its errors.

    The ridge pulls towards no change, with a strength that is chosen on held-out tokens.
    """

    def __init__(self) -> None:
        self._gram: list[Tensor] = []  # [inputs, inputs], of the fitted and of the held-out tokens
        self._cross: list[Tensor] = []  # [inputs, outputs]

    def add(self, inputs: Tensor, errors: Tensor) -> None:
        """Both have a row for each token, already multiplied by the root of that token's weight.

        Each is also divided by the length of its error, or the few with large ones would decide the fit.
        """
        squares = errors.square().sum(1, keepdim=True)
        root = (squares + 0.1 * squares.median() + 1e-12).rsqrt()
        inputs, errors, split = inputs * root, errors * root, [len(inputs) - len(inputs) // _HELD_OUT]
        for part, (x, y) in enumerate(zip(inputs.tensor_split(split), errors.tensor_split(split), strict=True)):
            gram, cross = _gram(x), x.T @ y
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


def difference(theirs: Tensor, ours: Tensor, channels: list[int] | slice) -> Tensor:
    """In the source's channels, where those that were cut count as zero."""
    errors = theirs.clone()
    errors[:, channels] -= ours
    return errors


def _gram(x: Tensor) -> Tensor:
    """`x.T @ x`, of which the blocks above the diagonal are copies of those below."""
    if x.size(1) < _LEAST_HALVED:
        return x.T @ x
    left, right = (half.contiguous() for half in x.chunk(2, 1))
    below = right.T @ left
    return torch.cat([torch.cat([_gram(left), below.T], 1), torch.cat([below, _gram(right)], 1)])


def _solved(gram: Tensor, cross: Tensor, strength: float) -> Tensor | None:
    """`None` if rounding leaves the system singular."""
    pulled = gram.clone()
    pulled.diagonal().add_(gram.diagonal() + 1e-3 * gram.diagonal().mean(), alpha=strength)
    factor, failed = torch.linalg.cholesky_ex(pulled)
    return None if failed else torch.cholesky_solve(cross, factor)
