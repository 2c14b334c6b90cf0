"""Building this rank's chunks of a model, from NeMo's description of it."""

import copy
import functools
from typing import Any

from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.mamba import MambaModel
from megatron.core.ssm.mamba_mixer import MambaMixer
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from nemo.collections import llm
from nemo.collections.llm.gpt.model import base, ssm

from nemo_kd.errors import UserError, refuse
from nemo_kd.portable import layers, mamba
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
    "attention_backend",  # Megatron keeps it in the environment, which both share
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
    if teacher.num_moe_experts:
        teacher.expert_model_parallel_size = parallel_state.get_expert_model_parallel_world_size()
    else:
        teacher.expert_model_parallel_size = 1
    teacher.perform_initialization = False
    return teacher


def choose_layers(config: llm.GPTConfig, *, local: bool, packed: bool, paired: list[str], quantized: bool) -> None:
    """Transformer Engine's where it can run, else torch's. A layer spec of the user's own is left alone."""
    spec = getattr(config, "transformer_layer_spec", None)
    separate = any(name.endswith((".input_layernorm", ".pre_mlp_layernorm")) for name in paired)
    engine = layers.has_transformer_engine() and not local and spec is not base.local_layer_spec
    own_attention = not layers.engine_can_attend(config, packed=packed)
    # ModelOpt's layers and Megatron's Mamba stack have only the engine's attention.
    engine &= not (own_attention and (quantized or isinstance(config, ssm.SSMConfig)))
    if (real_quant_cfg := getattr(config, "real_quant_cfg", None)) and not engine:
        raise UserError(f"real_quant_cfg={real_quant_cfg} needs Transformer Engine's layers. Remove it.")
    if quantized:
        config.gradient_accumulation_fusion = False  # it would bypass the quantizers' backward pass
    if not engine:
        vars(config).update(UNFUSED, bias_activation_fusion=config.bias_activation_fusion)
    if config.window_size and config.cp_comm_type in (None, "p2p"):
        config.cp_comm_type = "all_gather"  # the engine's ring of keys knows no window
    if packed:
        config.apply_rope_fusion = False  # it can't give each sequence its own positions
    if isinstance(config, ssm.SSMConfig):
        if packed:
            raise UserError("The data packs several examples into a sequence, and Mamba layers can't keep them apart.")
        if (separate or not engine) and config.mamba_stack_spec is ssm.default_mamba_stack_spec:
            config.mamba_stack_spec = mamba.local_stack_spec
    elif spec in _STOCK_SPECS and engine and (quantized or real_quant_cfg):
        from megatron.core.post_training.modelopt.gpt.model_specs import get_gpt_modelopt_spec

        options = {"remap_te_layernorm": True, "real_quant_cfg": str(real_quant_cfg)}
        config.transformer_layer_spec = functools.partial(get_gpt_modelopt_spec, **options)
    elif spec in _STOCK_SPECS:
        engine_spec = functools.partial(layers.engine_layer_spec, own_attention=own_attention, separate_norms=separate)
        config.transformer_layer_spec = engine_spec if engine else layers.local_layer_spec


def build_chunks(config: llm.GPTConfig, tokenizer: Any) -> list[GPTModel]:
    """One chunk, or one for each virtual stage. Any depth fits any pipeline."""
    refuse(f"{name} is set, and distillation doesn't support it." for name in _UNSUPPORTED if getattr(config, name))
    if isinstance(config, ssm.SSMConfig):
        return [_mamba_model(config)]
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


def _mamba_model(config: ssm.SSMConfig) -> MambaModel:
    """Not by NeMo's `configure_model`, which unties the embedding and sizes it by the tokenizer."""
    if config.num_layers % config.pipeline_model_parallel_size or config.virtual_pipeline_model_parallel_size:
        raise UserError("A Mamba stack needs the same number of layers on each stage, and no interleaving.")
    names = ["hybrid_attention_ratio", "hybrid_mlp_ratio", "hybrid_override_pattern", "position_embedding_type"]
    names += ["rotary_percent", "rotary_base", "seq_len_interpolation_factor", "share_embeddings_and_output_weights"]
    model = MambaModel(
        config,
        config.mamba_stack_spec() if callable(config.mamba_stack_spec) else config.mamba_stack_spec,
        config.vocab_size,
        config.seq_length,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        **{name: getattr(config, name) for name in names},
    )
    for module in model.modules():
        if isinstance(module, MambaMixer):
            module.norm.weight.tensor_model_parallel = True  # else the gradient norm counts one rank's share only
            module.register_forward_pre_hook(_await_convolution)
    return model


def _await_convolution(mixer: MambaMixer, inputs: tuple[Any, ...]) -> None:
    """The mixer reads these weights without calling their module, in whose pre-hook an overlapped gather waits."""
    mixer.conv1d(mixer.conv1d.weight.new_zeros(0, mixer.conv1d.in_channels, 1))
