"""The presets whose models are too large to run in a test, on the meta device."""

import pytest
import torch

from nemo_kd.architecture import Architecture
from nemo_kd.backends import backend_of
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.compose import group_options
from nemo_kd.config.layout import layout_problems
from nemo_kd.config.schema import RunConfig
from nemo_kd.jobs.train import memory
from nemo_kd.planning.plan import shape_problems
from tests.ranks import run_ranks


def model(*sizes, tied=False, **more):
    names = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels")
    sizes = dict(zip((*names, "vocab_size"), sizes, strict=True))
    return Architecture(**sizes, max_positions=8192, share_embeddings_and_output_weights=tied, **more)


MODELS = {
    "HuggingFaceTB/SmolLM2-135M": model(30, 576, 1536, 9, 3, 64, 49152, tied=True),
    "HuggingFaceTB/SmolLM2-135M-Instruct": model(30, 576, 1536, 9, 3, 64, 49152, tied=True),
    "HuggingFaceTB/SmolLM2-360M-Instruct": model(32, 960, 2560, 15, 5, 64, 49152, tied=True),
    "meta-llama/Llama-3.2-1B": model(16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "meta-llama/Llama-3.1-8B": model(32, 4096, 14336, 32, 8, 128, 128256),
    "meta-llama/Llama-3.1-70B": model(80, 8192, 28672, 64, 8, 128, 128256),
    "Qwen/Qwen3-1.7B": model(28, 2048, 6144, 16, 8, 128, 151936, tied=True, qk_layernorm=True),
    "Qwen/Qwen3-8B": model(36, 4096, 12288, 32, 8, 128, 151936, qk_layernorm=True),
}


def _parameters_on_the_last_rank(store, parallel, world_size, architectures):
    from megatron.core import parallel_state, tensor_parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from nemo_kd.modeling.building import build
    from nemo_kd.modeling.spec import ModelSpec, nemo_config

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=world_size - 1, world_size=world_size)
    parallel_state.initialize_model_parallel(parallel.tp, parallel.pp, create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.cuda.current_device = lambda: torch.device("meta")
    layout = {"tensor_model_parallel_size": parallel.tp, "pipeline_model_parallel_size": parallel.pp}
    layout |= {"sequence_parallel": parallel.sp, "pipeline_dtype": torch.float32, "init_model_with_meta_device": True}
    counts = []
    for architecture in architectures:
        config = nemo_config(architecture, **layout)
        weights = list(build(ModelSpec(role="student", config=config, local_layers=True), None)[0].parameters())
        assert [tuple(weight.shape) for weight in weights if not weight.is_meta] == [], [
            w.shape for w in weights if not w.is_meta
        ][:5]
        counts.append(sum(weight.numel() for weight in weights))
    return counts


@pytest.mark.stack
@pytest.mark.parametrize("name", group_options(None)["recipe"])
def test_it_builds_in_its_layout_and_fits_80_gb(name):
    (request,) = read_command_line([f"recipe={name}", "data.path=x", "trainer.accelerator=gpu"], "train", "", RunConfig)
    config, mistakes = request.config, request.mistakes
    teacher = MODELS[config.teacher.path]
    student = config.student.prune.pruned_architecture(MODELS.get(config.student.path, teacher))
    world_size = (config.trainer.devices or 1) * (config.trainer.num_nodes or 1)
    problems = [*layout_problems(config, world_size), *shape_problems(config, {"student": student, "teacher": teacher})]
    assert [*mistakes, *config.training_problems(), *problems] == []
    assert max(map(sum, memory.estimate(config, student, {"": teacher}, world_size))) < 70e9

    (built,) = run_ranks(_parameters_on_the_last_rank, 1, config.parallel, world_size, (student, teacher), join=False)
    assert built == [
        sum(backend_of(each).held_parameters(each, config.parallel, config.parallel.pp - 1))
        for each in (student, teacher)
    ]
