"""An estimate of each rank's memory, from the architectures alone."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from nemo_kd.architecture import Architecture, tensor_shapes
from nemo_kd.architecture.description import ATTENTION, MAMBA
from nemo_kd.backends import backend_of
from nemo_kd.backends.megatron import layers_on
from nemo_kd.backends.sampling import PAGE, TOKENS_PER_PASS
from nemo_kd.config.layout import shard_count
from nemo_kd.config.schema import ParallelConfig, RunConfig
from nemo_kd.config.teachers import for_teacher
from nemo_kd.jobs.train.plan import TrainingPlan
from nemo_kd.losses.head import default_chunk_tokens
from nemo_kd.planning.devices import uses_gpu
from nemo_kd.planning.plan import role_of

_WORKSPACE = 32 * 2**20  # on an H100. Experts are multiplied on four more streams, each with its own.
_GAPS = {"gpu": 0.05, "cpu": 0.6}  # what an allocator holds unused, as a share of the activations; fitted to runs
_SAMPLING = 24  # bytes for each logit, with its noise


class Memory(NamedTuple):
    """Bytes on a rank of one pipeline stage, at the peak of a step."""

    weights: float
    gradients: float
    optimizer: float
    teacher: float
    buffers: float  # what kernels keep for themselves, and the allocator's gaps
    activations: float
    cache: float  # of keys and values, with a pass through the model, while the student writes answers

    @property
    def total(self) -> float:
        """The cache is freed before the step makes its activations."""
        return sum(self) - min(self.activations, self.cache)


def memory_report(plan: TrainingPlan, world_size: int, token_rows: int = 0) -> str:
    """`token_rows` counts the rows that train beside LoRA's adapters, which are known once the data is tokenized."""
    lines = ["Estimated GB on each rank, beside the 1 to 3 that the libraries take:"]
    generates = plan.config.on_policy.fraction or plan.config.score.function
    names = [name for name in (*Memory._fields, "total") if generates or name != "cache"]
    lines.append("".join(f"{name:>13}" for name in ("stage", *names)))
    for stage, memory in enumerate(_stages(plan, world_size, token_rows)):
        lines.append(f"{stage:>13}" + "".join(f"{getattr(memory, name) / 1e9:>13.2f}" for name in names))
    for name in (name for name, arch in plan.teacher_shapes.items() if not arch.is_native):
        count = shard_count(plan.by_teacher[name].config, world_size)
        held = f"each {count} ranks of the last stage share a copy" if count > 1 else "the last stage holds it whole"
        lines.append(for_teacher(name, f"transformers runs the {role_of(name)}, and {held} (teacher.shards)."))
    if generates:
        lines.append("The cache and the activations never exist together, so the total has only the larger.")
    return "\n".join(filter(None, [*lines, memory_warning(plan, world_size, token_rows)]))


def rank_bytes(plan: TrainingPlan, world_size: int) -> float:
    """On the stage that needs most."""
    return max(memory.total for memory in _stages(plan, world_size))


def memory_warning(plan: TrainingPlan, world_size: int, token_rows: int = 0) -> str | None:
    most = max(_stages(plan, world_size, token_rows), key=lambda memory: memory.total)
    needed, have = most.total / 1e9, plan.config.trainer.device_memory_gb
    if have is None or needed <= have:
        return None
    way_out = "lower data.micro_batch_size, or set parallel.recompute=full"
    way_out = "or lower on_policy.batch_size" if most.cache > most.activations else way_out
    splits = "parallel.tp or parallel.pp" if plan.shapes[0].is_native else "trainer.devices or use LoRA"
    advice = f"Raise {splits}, {way_out}."
    if not all(arch.is_native for arch in plan.teacher_shapes.values()) and most.teacher > most.total / 2:
        advice = "Raise teacher.shards, or store the teacher's predictions first, with `nemo-kd record`."
    return f"Warning: a rank needs about {needed:.3g} GB, and won't fit trainer.device_memory_gb={have:g}. {advice}"


def _stages(plan: TrainingPlan, world_size: int, token_rows: int = 0) -> list[Memory]:
    """Under a budget, for the shape that needs most."""
    estimates = (estimate(plan.config, shape, plan.teacher_shapes, world_size, token_rows) for shape in plan.shapes)
    return max(estimates, key=lambda stages: max(memory.total for memory in stages))


def estimate(
    config: RunConfig, student: Architecture, teachers: Mapping[str, Architecture], world_size: int, token_rows: int = 0
) -> list[Memory]:
    """`teachers` has those that run on the ranks, by their names in `config.by_teacher`."""
    parallel, data, trainer, has_lora = config.parallel, config.data, config.trainer, bool(config.student.lora.rank)
    # A plan is often made on a login node, so a job that names a device size counts as one for GPUs.
    for_gpu = uses_gpu(config) or trainer.accelerator == "gpu"
    for_gpu |= trainer.accelerator == "auto" and trainer.device_memory_gb is not None
    size = 2 if trainer.precision == "bf16" or (trainer.precision == "auto" and for_gpu) else 4
    sharers = world_size // (parallel.tp * parallel.pp)  # of the optimizer's state
    tokens = data.micro_batch_size * data.seq_length // parallel.cp
    micro_batches = data.global_batch_size * parallel.cp // (data.micro_batch_size * sharers)
    taught = [(config.by_teacher[name], arch) for name, arch in teachers.items()]
    native = [arch for arch in teachers.values() if arch.is_native]
    in_the_loss = max(
        _in_the_loss(own, student, teachers.get(name), size, for_gpu) for name, own in config.by_teacher.items()
    )
    heads = min(len(config.by_teacher), data.micro_batch_size)  # each teacher's part has a gradient of its own
    shapes = [shape for name, shape in tensor_shapes(student).items() if ".layers." in name and len(shape) == 2]
    layer_weights = sum(map(math.prod, shapes)) / (student.num_layers * parallel.tp)
    matrices = [math.prod(shape) / parallel.tp for shape in set(shapes)]
    vocabulary = 0 if has_lora else math.ceil(student.vocab_size / parallel.tp) * student.hidden_size
    at_work = max(_at_work(arch, config, size) for arch in (student, *native))
    # The experts' gradients arise together, where a dense layer's share one stand-in.
    of_experts = (student.num_moe_experts or 0) / parallel.ep * max(matrices, default=0) * (not has_lora)

    stages, backend = [], backend_of(student)
    for stage in range(parallel.pp):
        dense, experts = backend.held_parameters(student, parallel, stage)
        layers = layers_on(student, parallel, stage)
        kept = [backend.kept_values(student, config, layer, size, parallel.recompute) for layer in layers]
        is_first, is_last = stage == 0, stage == parallel.pp - 1
        ends = is_first or is_last if student.share_embeddings_and_output_weights else is_first + is_last
        rows = token_rows * student.hidden_size * ends
        adapters = backend.adapter_parameters(student, config, stage) + rows
        trained, trained_experts = (adapters, 0) if has_lora else (dense, experts)
        ahead = (parallel.pp - 1 - 2 * stage) / (parallel.vpp or 1) if parallel.interleaved else -stage
        in_flight = min(parallel.pp + ahead, micro_batches)
        recomputes = parallel.recompute == "full"
        per_token = in_flight * (len(kept) * _stream(student, parallel) if recomputes else sum(kept))
        if parallel.pp > 1:  # what the stages send each other, and its gradient
            # Under interleaving, each chunk also keeps what it sent, as that is sent while the next one works.
            payloads = in_flight * (2 * (parallel.vpp or 1) if parallel.interleaved else 1) + 1
            per_token += payloads * (
                _stream(student, parallel) + max([0, *(_stream(arch, parallel) for arch in native)])
            )
        # Beside what is kept for the backward pass, only one of these exists at a time.
        passing = (
            # A layer at work holds about as much again as it keeps, be it the teacher's or one in its backward pass.
            size * (tokens * (at_work + recomputes * max(kept, default=0)) + of_experts),
            (in_the_loss + 4 * heads * vocabulary) * is_last,
            (4 * is_last + size * (is_first or is_last)) * vocabulary,  # its gradient, before that joins the sum
            4 * max(matrices, default=0) * has_lora,  # merging an adapter, in a save
        )
        activations = size * tokens * per_token + max(passing)
        if config.student.quantize:  # each linear layer also keeps its weight and its input as they were rounded
            inputs = 3 * student.hidden_size + student.ffn_hidden_size / parallel.tp
            activations += size * (1 if recomputes else in_flight * len(kept)) * (layer_weights + tokens * inputs)
        # Transformer Engine keeps room for cuBLAS, and a stand-in for the gradient of each shape of weight.
        engine = _WORKSPACE * (5 if student.num_moe_experts and student.is_native else 1) + size * sum(matrices) * (
            not has_lora
        )
        stages.append(
            Memory(
                weights=size * (dense + experts + adapters + rows),  # the rows keep their first values too
                gradients=4 * (trained + trained_experts),
                optimizer=(12 if size == 2 else 8) * (trained + trained_experts * parallel.ep) / sharers,
                teacher=sum(_held_frozen(own, arch, stage, world_size, size) for own, arch in taught),
                buffers=engine + _GAPS["gpu"] * activations if for_gpu else _GAPS["cpu"] * activations,
                activations=activations,
                cache=_while_generating(config, student, teachers.values(), stage, sharers, size),
            )
        )
    return stages


def _held_frozen(config: RunConfig, teacher: Architecture, stage: int, world_size: int, size: int) -> float:
    """In FP8, a linear weight takes one byte, and the layer that is at work is expanded beside that."""
    backend, place = backend_of(teacher), (teacher, config, stage, world_size)
    linear, at_work = backend.frozen_linears(*place) if config.teacher.real_quant_cfg else (0, 0)
    return size * (backend.frozen_parameters(*place) + at_work) - (size - 1) * linear


def _in_the_loss(
    config: RunConfig, student: Architecture, teacher: Architecture | None, size: int, for_gpu: bool
) -> float:
    """The bytes of a chunk's logits and their gradient, of the final states, and of a teacher in transformers."""
    data, loss, columns = config.data, config.loss, math.ceil(student.vocab_size / config.parallel.tp)
    tokens = data.micro_batch_size * data.seq_length // config.parallel.cp
    chunk = min(default_chunk_tokens(torch.device("cuda" if for_gpu else "cpu"), columns), tokens)
    has_slopes = size == 2 and (loss.name != "forward_kl" or any((loss.target, loss.top_k, loss.top_p)))
    total: float = chunk * columns * (4 + 4 * bool(teacher) + 4 * has_slopes + size)
    total += student.hidden_size * (4 * size * tokens + 8 * chunk)
    if teacher:
        at_work = (
            0 if teacher.is_native else data.micro_batch_size * data.seq_length * _at_work(teacher, config, size) / 2
        )
        total += size * (2 * tokens * teacher.hidden_size + at_work)
        pairs = len(config.pairs.resolve(student.num_layers, teacher.num_layers))
        total += pairs * tokens * 20 * teacher.hidden_size  # both outputs, as they are and in fp32, and a gradient
    if teacher and config.teacher.cross_tokenizer:  # the logits of the classes, which each rank has whole
        total += 4 * chunk * (6 * min(student.vocab_size, teacher.vocab_size) + 3 * columns)
    return total


def _while_generating(
    config: RunConfig, student: Architecture, teachers: Iterable[Architecture], stage: int, replicas: int, size: int
) -> float:
    """The most bytes that rollouts or scored answers need, if a prompt fills its sequence."""

    def needed(arch: Architecture, prompts: float, length: int) -> float:
        """The cache, and either the layer that reads a pass of prompts or the choice of the next tokens."""
        rows = math.ceil(min(config.on_policy.batch_size, prompts / replicas))
        blocks = "".join(map(arch.blocks, layers_on(arch, config.parallel, stage)))
        keys_and_values = 2 * size * arch.num_query_groups * arch.kv_channels * math.ceil(length / PAGE) * PAGE
        state = 4 * (arch.mamba_num_heads or 0) * arch.mamba_head_dim * arch.mamba_state_dim
        cache = rows * (blocks.count(ATTENTION) * keys_and_values + blocks.count(MAMBA) * state) / config.parallel.tp
        reading = size * min(max(TOKENS_PER_PASS, length), rows * length) * _at_work(arch, config, size)
        choosing = _SAMPLING * rows * arch.vocab_size / config.parallel.tp
        return cache + max(reading, choosing)

    data, needs = config.data, [0.0]
    if config.on_policy.fraction:
        needs.append(needed(student, math.inf if data.pack else data.global_batch_size, data.seq_length))
    for arch in (student, *teachers) if config.score.function else ():
        if arch.is_native or stage == config.parallel.pp - 1:
            needs.append(needed(arch, config.score.max_examples, data.seq_length + config.longest_scored_answer))
    return max(needs)


def _stream(arch: Architecture, parallel: ParallelConfig) -> float:
    return arch.hidden_size / (parallel.tp if parallel.sp else 1)


def _at_work(arch: Architecture, config: RunConfig, size: int) -> float:
    """The values for each token that the largest layer makes, whether it keeps them or not."""
    return max(backend_of(arch).kept_values(arch, config, layer, size, "none") for layer in range(arch.num_layers))
