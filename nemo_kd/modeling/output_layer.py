"""An output layer that can hand over its input and its weight, for the fused head to multiply."""

from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor

from nemo_kd.losses import Head


class LazyOutputLayer(tensor_parallel.ColumnParallelLinear):
    def __init__(self, layer: tensor_parallel.ColumnParallelLinear) -> None:
        super().__init__(
            layer.input_size,
            layer.output_size,
            config=layer.config,
            init_method=None,
            bias=False,
            gather_output=layer.gather_output,
            skip_weight_param_allocation=True,
            tp_group=layer.tp_group,
        )
        self.weight = layer.weight

    def forward(self, hidden: Tensor, weight: Tensor | None = None, rows: Tensor | None = None, **options: Any) -> Any:
        """With `rows`, a `Head` of those tokens; without, the logits as usual.

        It has to be this call that reaches for the weight: an overlapped parameter gather waits in its pre-hook.
        """
        if rows is None:
            return super().forward(hidden, weight, **options)
        # Either way, the backward pass adds up the gradients from each rank's share of the vocabulary.
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self.tp_group)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self.tp_group)
        return Head(hidden.flatten(0, 1).index_select(0, rows), self.weight if weight is None else weight)
