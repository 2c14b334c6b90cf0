"""Llama 70B into 8B, as three of its 32 ranks would run it: on the meta device, with torch's fake process group."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.jobs.train import memory
from tests.launching.test_presets import MODELS
from tests.ranks import run_ranks

WORLD_SIZE = 32


class Allocations(TorchDispatchMode):
    """Counts the bytes of the meta tensors that are alive."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (
            leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.is_meta
        ):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key):
        self.now -= self.sizes.pop(key)


def _flash_attention(query, key, value, is_causal, **_):
    """The kernel that a GPU would choose. The meta device's own choice builds every score."""
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, is_causal=is_causal)[0]


def _as_compiled(function, *arguments):
    """A compiled pass of the head holds nothing of the logits' size between its operations."""
    with _disable_current_modes():
        return function(*arguments)


def _two_steps(store, config, rank, architectures):
    """The rank's stage, and its bytes between steps and at its peak."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from nemo_kd.backends.megatron.model import MegatronModel
    from nemo_kd.backends.megatron.student import MegatronStudent
    from nemo_kd.distillation.criterion import LossTracker
    from nemo_kd.distillation.distiller import make_distillers
    from nemo_kd.distillation.teachers import LiveTeacher
    from nemo_kd.losses import head
    from nemo_kd.modeling import attention
    from nemo_kd.modeling.batch import Batch
    from nemo_kd.modeling.spec import ModelSpec, nemo_config
    from nemo_kd.portable import adam

    parallel, length, meta = config.parallel, config.data.seq_length, torch.device("meta")
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=WORLD_SIZE)
    parallel_state.initialize_model_parallel(parallel.tp, parallel.pp, create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.cuda.current_device, torch.Tensor.cuda = lambda: meta, lambda self, **_: self.to(meta)
    torch.nn.Module.cuda = lambda self: self.to(meta)
    attention.scaled_dot_product_attention, adam.adam = _flash_attention, lambda *_, **__: None  # it works in place
    type_of = torch.Tensor.type  # Megatron's optimizer asks for CUDA's types by name
    torch.Tensor.type = lambda self, *to: type_of(self, *to) if to else type_of(self).replace("meta", "cuda")
    # Like a GPU's RMSNorm, this keeps only its input. The meta device has no fused one.
    torch.nn.functional.rms_norm = lambda states, shape, gain, eps: torch.layer_norm(states, shape, gain, eps=eps)
    head.fastest = lambda loss, *_: replace(loss, run=_as_compiled)

    settings = {"tensor_model_parallel_size": parallel.tp, "pipeline_model_parallel_size": parallel.pp}
    settings |= {"sequence_parallel": parallel.sp, "bf16": True}
    settings |= {"params_dtype": torch.bfloat16, "pipeline_dtype": torch.bfloat16, "calculate_per_token_loss": True}
    settings |= {"gradient_accumulation_fusion": True}
    student = nemo_config(architectures[0], **settings)
    spec, teacher = (
        ModelSpec(role="student", config=student, local_layers=True),
        LiveTeacher(MegatronModel(nemo_config(architectures[1]), None)),
    )
    tracker, stage = (
        LossTracker(config.objective(), teachers=[""], has_kl=True, has_experts=False),
        parallel_state.get_pipeline_model_parallel_rank(),
    )

    with Allocations() as allocations:
        (chunk,) = (trained := MegatronStudent(student)).build(spec, None)
        teacher.load(spec, [], None)
        (model,) = make_distillers(trained, [chunk.to(meta)], teacher, tracker, student.vocab_size, 0)
        sharing = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        wrapped = DistributedDataParallel(student, sharing, model)
        optimizer_config = OptimizerConfig(lr=1, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True)
        (optimizer,) = get_megatron_optimizer(
            optimizer_config, [wrapped], use_gloo_process_groups=False
        ).chained_optimizers

        tokens, rows = torch.zeros(1, length, dtype=torch.long, device=meta), torch.arange(length, device=meta)
        batch = Batch(tokens, tokens, None, rows, rows[: length // parallel.tp], rows, {}, None)

        def forward():
            shape = (length // parallel.tp, model.payload.rows(1), student.hidden_size)
            model.set_input_tensor(
                torch.empty(shape, dtype=torch.bfloat16, device=meta).requires_grad_() if stage else None
            )
            return wrapped(batch=batch)

        for _ in range(2):
            in_flight = [forward() for _ in range(parallel.pp - stage)]  # as in Megatron's schedule
            while in_flight:
                in_flight.pop(0).sum().backward()
            optimizer._copy_model_grads_to_main_grads()
            optimizer.optimizer.step()
        model.set_input_tensor(None)
        return stage, allocations.now, allocations.peak


@pytest.mark.stack
@pytest.mark.parametrize("rank", [0, 13, WORLD_SIZE - 1])
def test_a_rank_needs_no_more_than_the_plan_says(rank):
    config = read_command_line(["recipe=llama31_70b_to_8b", "data.path=x"], "train", "", RunConfig)[0].config
    assert config.trainer.devices * config.trainer.num_nodes == WORLD_SIZE
    architectures = MODELS[config.student.path], MODELS[config.teacher.path]

    ((stage, held, peak),) = run_ranks(_two_steps, 1, config, rank, architectures, join=False, on_gpu=False)

    plan = memory.estimate(config, architectures[0], {"": architectures[1]}, WORLD_SIZE)[stage]
    print(f"Stage {stage}: {held / 1e9:.2f} GB held and {peak / 1e9:.2f} at the peak; planned {sum(plan) / 1e9:.2f}")
    assert held == pytest.approx(sum(plan) - plan.activations - plan.buffers, rel=0.02)
    assert 0.9 * sum(plan) < peak <= sum(plan) < 80e9
