"""Runs NeMo 2 checkpoints in NeMo alone, and saves each one's logits beside it. Arguments: tokens, checkpoints."""

import sys
from pathlib import Path

import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers import AutoTokenizer
from nemo.lightning.io.artifact import DirOrStringArtifact


def main(tokens_file, *checkpoints):
    if not torch.cuda.is_available():  # the little that a forward pass asks of CUDA
        torch.cuda.current_device = lambda: "cpu"
        torch.Tensor.cuda = lambda self: self
    if not hasattr(AutoTokenizer, "__io_artifacts__"):  # NeMo registers it only under transformers 4, which it pins
        nl.io.track_io(AutoTokenizer, artifacts=[DirOrStringArtifact("pretrained_model_name")])
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tokens = torch.load(tokens_file).to(torch.cuda.current_device())
    for checkpoint in map(Path, checkpoints):
        model = nl.io.load_context(checkpoint).model
        assert type(model) is type(nl.io.load_context(checkpoint, subpath="model")) is llm.GPTModel
        model.config.use_cpu_initialization = True
        if model.config.layernorm_zero_centered_gamma:  # NeMo has such norms only in Transformer Engine
            from nemo_kd.modeling.layers import local_layer_spec

            model.config.transformer_layer_spec = local_layer_spec
        model.configure_model()
        state = dist_checkpointing.load(model.module.sharded_state_dict("module."), str(checkpoint / "weights"))
        model.module.load_state_dict({key[7:]: value for key, value in state.items() if key.startswith("module.")})
        tensor_parallel.get_cuda_rng_tracker().fork = torch.no_grad  # for dropout, which is off
        positions = torch.arange(tokens.size(1), device=tokens.device).expand_as(tokens)
        future = (positions[0, None] > positions[0, :, None])[None, None]
        with torch.no_grad():
            logits = model.module.to(tokens.device).eval()(tokens, positions, future).cpu()
        seen = {"logits": logits, "text": model.tokenizer.ids_to_text([4, 5, 6])}
        torch.save(seen | {"eos": model.config.generation_config.eos_token_id}, checkpoint.with_suffix(".pt"))
        assert ("nemo_kd" in sys.modules) == (type(model.config).__name__ == "ExtendedGPTConfig")


if __name__ == "__main__":
    main(*sys.argv[1:])
