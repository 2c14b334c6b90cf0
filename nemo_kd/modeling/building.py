"""The one way from a `ModelSpec` to this rank's chunks of the model."""

import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from nemo.collections import llm
from nemo.collections.llm.gpt.model import base, ssm
from nemo.lightning.base import get_vocab_size

from nemo_kd import portable
from nemo_kd.architecture.description import MAMBA, Architecture
from nemo_kd.config.layout import model_problems
from nemo_kd.config.schema import ParallelConfig
from nemo_kd.errors import Problem, SlowPathWarning, UserError, refuse
from nemo_kd.modeling import layers
from nemo_kd.modeling.forward import LazyOutputLayer
from nemo_kd.modeling.loading import checked, load_weights
from nemo_kd.modeling.spec import UNFUSED, ModelChunk, ModelSpec

UNEVEN_SPLITS = (
    *("pipeline_model_parallel_layout", "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
)
_REFUSED = ("fp16", "mtp_num_layers", "multi_latent_attention", "defer_embedding_wgrad_compute", "enable_cuda_graph")
_STOCK_SPECS = (base.default_layer_spec, base.local_layer_spec, base.transformer_engine_layer_spec)


def build(spec: ModelSpec, strategy: Any) -> list[ModelChunk]:
    """One chunk, or one for each virtual stage. The weights load through the strategy's `checkpoint_io`."""
    portable.install()
    config = spec.config
    refuse(_problems(spec))
    pad_vocabulary(spec)
    if not tensor_parallel.get_cuda_rng_tracker().is_initialized():  # NeMo seeds it only where there is a GPU
        tensor_parallel.model_parallel_cuda_manual_seed(1234 + 100 * parallel_state.get_pipeline_model_parallel_rank())

    weights = None if spec.weights is None else checked(spec.weights)
    choose_layers(spec, bool(weights and weights.is_quantized) or any(each.quantizes for each in spec.transforms))
    chunks = [layers.mamba_model(config)] if isinstance(config, ssm.SSMConfig) else _transformer(config, spec.tokenizer)
    if weights:
        load_weights(chunks, weights, spec.weights, strategy)
    for transform in spec.transforms:
        transform(chunks)
    if chunks[-1].post_process:
        chunks[-1].output_layer = LazyOutputLayer(chunks[-1].output_layer)
    return chunks


def pad_vocabulary(spec: ModelSpec) -> None:
    rows, ranks = embedding_rows(spec.config, spec.tokenizer), spec.config.tensor_model_parallel_size
    spec.config.vocab_size = rows if rows % ranks == 0 else math.ceil(rows / (8 * ranks)) * 8 * ranks


def embedding_rows(config: llm.GPTConfig, tokenizer: Any) -> int:
    """A config that doesn't state them has the tokenizer's count, rounded up as NeMo does."""
    if rows := getattr(config, "vocab_size", None):
        return rows
    if tokenizer is None:
        raise UserError("The vocabulary's size is unknown: give a tokenizer, or vocab_size in both configs.")
    return get_vocab_size(config, tokenizer.vocab_size, config.make_vocab_size_divisible_by)


def _problems(spec: ModelSpec) -> Iterator[Problem | str]:
    """The checks that `train` makes before it starts ranks, for a config that may be the user's own."""
    config = spec.config
    yield from (f"{name} is set, and distillation doesn't support it." for name in _REFUSED if getattr(config, name))
    names = ["num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels"]
    sizes = {name: getattr(config, name) for name in [*names, "num_moe_experts"]}
    if isinstance(config, ssm.SSMConfig):
        sizes |= {name: getattr(config, name) for name in ("mamba_head_dim", "mamba_num_groups", "mamba_num_heads")}
        sizes["hybrid_override_pattern"] = config.hybrid_override_pattern or MAMBA
    parallel = ParallelConfig(
        tp=config.tensor_model_parallel_size,
        pp=config.pipeline_model_parallel_size,
        vpp=config.virtual_pipeline_model_parallel_size,
        cp=config.context_parallel_size,
        ep=config.expert_model_parallel_size,
    )
    architecture = Architecture(vocab_size=1, max_positions=1, **sizes)  # no layout depends on these two
    yield from model_problems(spec.role, architecture, parallel, packed=spec.packed)


def choose_layers(spec: ModelSpec, quantized: bool) -> None:
    """Transformer Engine's where it can run, else torch's. A layer spec of the user's own is left alone."""
    config, packed, layer_spec = spec.config, spec.packed, getattr(spec.config, "transformer_layer_spec", None)
    separate = any(name.endswith((".input_layernorm", ".pre_mlp_layernorm")) for name in spec.paired)
    separate |= any(transform.reads_normed_inputs for transform in spec.transforms)
    wants_engine = not spec.local_layers and layer_spec is not base.local_layer_spec
    engine = wants_engine and layers.has_transformer_engine()
    if wants_engine and not engine and torch.cuda.is_available():
        text = "The layers are torch's, which is slower, as Transformer Engine can't be imported."
        warnings.warn(text, SlowPathWarning, stacklevel=1)
    own_attention = layers.attention_for_engine(config, packed=packed)
    # ModelOpt's layers and Megatron's Mamba stack have only the engine's attention.
    engine &= not (own_attention and (quantized or isinstance(config, ssm.SSMConfig)))
    if (real_quant_cfg := getattr(config, "real_quant_cfg", None)) and not engine:
        raise UserError(f"real_quant_cfg={real_quant_cfg} needs Transformer Engine's layers. Remove it.")
    if quantized:
        config.gradient_accumulation_fusion = False  # it would bypass the quantizers' backward pass
    if not engine:
        vars(config).update(UNFUSED, gradient_accumulation_fusion=config.gradient_accumulation_fusion)
    if config.window_size and config.cp_comm_type in (None, "p2p"):
        config.cp_comm_type = "all_gather"  # the engine's ring of keys knows no window
    if packed:
        config.apply_rope_fusion = False  # it can't give each sequence its own positions
    if isinstance(config, ssm.SSMConfig):
        if (separate or not engine) and config.mamba_stack_spec is ssm.default_mamba_stack_spec:
            config.mamba_stack_spec = layers.local_stack_spec
    elif layer_spec in _STOCK_SPECS and engine and (quantized or real_quant_cfg):
        from megatron.core.post_training.modelopt.gpt.model_specs import get_gpt_modelopt_spec

        options = {"remap_te_layernorm": True, "real_quant_cfg": str(real_quant_cfg)}
        config.transformer_layer_spec = functools.partial(get_gpt_modelopt_spec, **options)
    elif layer_spec in _STOCK_SPECS:
        engine_spec = functools.partial(layers.engine_layer_spec, own_attention=own_attention, separate_norms=separate)
        config.transformer_layer_spec = engine_spec if engine else layers.local_layer_spec


def _transformer(config: llm.GPTConfig, tokenizer: Any) -> list[ModelChunk]:
    """Any depth fits any pipeline."""
    chunks = config.virtual_pipeline_model_parallel_size or 1
    stages = config.pipeline_model_parallel_size * chunks
    if config.num_layers % stages and not any(getattr(config, name) for name in UNEVEN_SPLITS):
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
