import pickle

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from nemo_kd.planning.devices import PRELOAD
from nemo_kd.processes.placement import Placement
from nemo_kd.processes.ranks import Ranks
from nemo_kd.pruning.calibration import batched, calibration_documents
from nemo_kd.pruning.search import measure
from nemo_kd.pruning.stack import Stack
from nemo_kd.pruning.student import apply_plan, measuring


def on_a_rank(function, *arguments):
    """As pruning sets one up."""
    ranks = Ranks(Placement.alone(1), None, on_gpu=False, preload=PRELOAD)
    return pickle.loads(ranks.run(_measuring, function, arguments, on_message=id)[0])


def _measuring(rank, function, arguments):
    with measuring(rank):
        return pickle.dumps(function(*arguments))  # tensors would else go as handles of a process that ends


def sample(tokens, mask=None, positions=None):
    return {
        "tokens": np.array(tokens),
        "loss_mask": np.array(mask or [1] * len(tokens), np.float32),
        "position_ids": np.array(positions or range(len(tokens))),
    }


TOKENS = torch.randint(50, (4, 24), generator=torch.Generator().manual_seed(0))
SAMPLES = [sample(row) for row in TOKENS.tolist()]


def stack_logits(model, samples=SAMPLES):
    stack = Stack(model)
    flows = stack.run_all(
        range(len(stack.layers)), list(map(stack.start, batched(calibration_documents(samples, 1000))))
    )
    return stack.logits(torch.cat(list(map(stack.final, flows))))


def our_logits(model, samples=SAMPLES):
    return on_a_rank(stack_logits, model, samples)


@torch.no_grad()
def hf_logits(folder, tokens=TOKENS):
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model(tokens, use_cache=False).logits.flatten(0, 1)


def measured(model, config, samples):
    fitted = {}
    return measure(Stack(model), [config], samples, fitted.update), fitted


def applied(model, plan, fitted):
    return apply_plan(model, plan, {name: tensor.clone for name, tensor in fitted.items()})


def prune(model, config, samples):
    """As `pruned_student`, in memory."""
    return applied(model, *on_a_rank(measured, model, config, samples))
