import numpy as np
import torch
from transformers import AutoModelForCausalLM

from nemo_kd.pruning.calibration import calibration_batches
from nemo_kd.pruning.forward import LazyModules, capped
from nemo_kd.pruning.student import apply_plan, measure

CPU = torch.device("cpu")


def sample(tokens, mask=None, positions=None):
    return {
        "tokens": np.array(tokens),
        "loss_mask": np.array(mask or [1] * len(tokens), np.float32),
        "position_ids": np.array(positions or range(len(tokens))),
    }


TOKENS = torch.randint(50, (4, 24), generator=torch.Generator().manual_seed(0))
SAMPLES = [sample(row) for row in TOKENS.tolist()]


def our_logits(model, samples=SAMPLES):
    (batch,) = calibration_batches(samples, 1000, CPU)
    modules = LazyModules(model, CPU)
    state = modules.embed(batch)
    for layer in range(model.architecture.num_layers):
        state = modules.layer(layer, state, batch)
    return capped(modules.final_norm(state) @ modules.output_weight().T, model.architecture.final_logit_softcapping)


@torch.no_grad()
def hf_logits(folder, tokens=TOKENS):
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model(tokens).logits.flatten(0, 1)


def prune(model, config, samples):
    """As `pruned_student`, in memory."""
    fitted = {}
    plan = measure(model, [config], samples, "cpu", fitted.update)
    return apply_plan(model, plan, {name: tensor.clone for name, tensor in fitted.items()})
