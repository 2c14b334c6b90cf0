"""The sizes of a model that `transformers` runs, of which nothing else is known."""

from dataclasses import dataclass

from nemo_kd.architecture.description import Architecture


@dataclass(frozen=True, kw_only=True)
class TransformersArchitecture(Architecture):
    """Enough to plan with. No model is ever built from it, and it names no tensors."""

    parameters: int
    multiplied: int  # the parameters that a token is multiplied with: not the embedding's, nor idle experts'
    builds_scores: bool  # whether its attention makes a score for each pair of tokens
