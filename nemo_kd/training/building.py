"""Building this rank's chunks of a model, from NeMo's description of it."""

import copy
import functools
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from nemo.collections import llm
from nemo.collections.llm.gpt.model import base

from nemo_kd.errors import UserError, refuse
from nemo_kd.portable import layers
from nemo_kd.training.gpt_config import UNFUSED

# All that the teacher takes from the student. Its architecture is its own.
_SHARED_SETTINGS = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_tensor_parallel_size",
    "sequence_parallel",
    "params_dtype",
    "pipeline_dtype",
    "bf16",
    "vocab_size",  # so that both vocabularies split at the same ids; the rows that this adds or drops are padding
)
_UNEVEN_SPLITS = (
    "pipeline_model_parallel_layout",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)
_UNSUPPORTED = (
    "fp16",
    "mtp_num_layers",
    "multi_latent_attention",
    "defer_embedding_wgrad_compute",
    "enable_cuda_graph",
)
_STOCK_SPECS = (base.default_layer_spec, base.local_layer_spec, base.transformer_engine_layer_spec)


def in_layout_of(student: llm.GPTConfig, teacher: llm.GPTConfig) -> llm.GPTConfig:
    """A copy of the teacher's description, for the student's ranks."""
    teacher = copy.copy(teacher)
    for name in _SHARED_SETTINGS:
        setattr(teacher, name, getattr(student, name))
    for name in _UNEVEN_SPLITS:
        setattr(teacher, name, getattr(llm.GPTConfig, name))
    teacher.expert_model_parallel_size = student.expert_model_parallel_size if teacher.num_moe_experts else 1
    teacher.perform_initialization = False
    return teacher


def choose_layers(config: llm.GPTConfig, *, local: bool, packed: bool, paired: list[str]) -> None:
    """Transformer Engine's where it can run, else torch's. A layer spec of the user's own is left alone."""
    engine = (
        layers.has_transformer_engine() and not local and config.transformer_layer_spec is not base.local_layer_spec
    )
    if not engine:
        vars(config).update(UNFUSED)
    if packed:
        config.apply_rope_fusion = False  # it can't give each sequence its own positions
    if config.transformer_layer_spec in _STOCK_SPECS:
        separate = any(name.endswith((".input_layernorm", ".pre_mlp_layernorm")) for name in paired)
        engine_spec = functools.partial(layers.engine_layer_spec, packed=packed, separate_norms=separate)
        config.transformer_layer_spec = engine_spec if engine else layers.local_layer_spec


def build_chunks(config: llm.GPTConfig, tokenizer: Any) -> list[GPTModel]:
    """One chunk, or one for each virtual stage. Any depth fits any pipeline."""
    refuse(f"{name} is set, and distillation doesn't support it." for name in _UNSUPPORTED if getattr(config, name))
    chunks = config.virtual_pipeline_model_parallel_size or 1
    stages = config.pipeline_model_parallel_size * chunks
    if config.num_layers % stages and not any(getattr(config, name) for name in _UNEVEN_SPLITS):
        each, extra = divmod(config.num_layers, stages)
        layout = [["decoder"] * (each + (stage < extra)) for stage in range(stages)]  # the last also has the head
        layout[0].insert(0, "embedding")
        layout[-1].append("loss")
        config.pipeline_model_parallel_layout = PipelineParallelLayerLayout(layout, config.pipeline_model_parallel_size)
    models = [config.configure_model(tokenizer, vp_stage=index if chunks > 1 else None) for index in range(chunks)]

    for model in models:
        plain_head = not model.post_process or type(model.output_layer) is tensor_parallel.ColumnParallelLinear
        if not plain_head or model.position_embedding_type not in ("rope", "learned_absolute", "none"):
            raise UserError(f"{type(config).__name__} has an output layer or positions that distillation can't run.")
    return models
