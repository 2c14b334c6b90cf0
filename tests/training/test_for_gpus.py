"""What matters only on a GPU, as far as a CPU can show it."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch

from nemo_kd.checkpoints import open_model, sharded_weights, write_nemo
from nemo_kd.checkpoints.storage import chunked
from nemo_kd.jobs import starting
from nemo_kd.runs.folder import RunFolder
from tests.checkpoints.helpers import assert_same, small_architecture
from tests.ranks import run_ranks
from tests.tiny import tiny_hf
from tests.training_runs import arguments, assert_same_run, run_train, succeed

pytestmark = pytest.mark.stack


def _fit_and_check_the_environment(rank, *job):
    """Raises in the rank, which fails the run."""
    from nemo.lightning import megatron_parallel

    from nemo_kd import portable

    portable.install()
    events, make_buffers = [], megatron_parallel.DDP.__init__
    torch.cuda.synchronize = lambda *_: events.append("wait")
    megatron_parallel.DDP.__init__ = lambda *args, **kwargs: events.append("buffers") or make_buffers(*args, **kwargs)
    step = starting._on_a_rank(rank, *job)
    assert events[events.index("buffers") - 1 :][:3] == ["wait", "buffers", "wait"]
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] == "0"
    assert sys.modules["transformer_engine"] is None and os.environ["CUDA_VISIBLE_DEVICES"] == ""
    return step


def test_a_run_on_the_cpu_leaves_a_gpu_alone_waits_for_its_buffers_and_forbids_tf32(job, tmp_path, monkeypatch):
    def touched(*_):
        raise AssertionError("CUDA was initialized")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", touched)
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")  # as NVIDIA's images have it
    monkeypatch.setattr(starting, "_on_a_rank", _fit_and_check_the_environment)
    keys = {"trainer.accelerator": "cpu", "trainer.precision": "auto", "student.prune.num_layers": 1, "pairs": None}
    assert RunFolder(run_train(tmp_path / "run", job, keys)).steps() == [6]


def test_the_api_imports_where_compiling_for_cuda_would_fail():
    script = (
        "import torch.utils.cpp_extension as compiler\n"
        "compiler.load_inline = lambda **_: [][-1]  # as with the toolkit and no GPU\n"
        "import torch, nemo_kd.portable\n"
        "nemo_kd.recipes.distillation_recipe('student', 'teacher')\n"
        "torch.cuda.is_available = lambda: True\n"
        "nemo_kd.portable.install()\n"
        "from megatron.core.optimizer import DistributedOptimizer\n"
        "assert DistributedOptimizer.load_state_dict.__wrapped__, 'fp32 resumes on a GPU too'"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.exhaustive
def test_so_does_the_plan_of_a_quantized_student(job, tmp_path):
    script = (
        "import sys, torch.utils.cpp_extension as compiler\n"
        "compiler.load_inline = lambda **_: [][-1]\n"
        "from nemo_kd import train\n"
        "sys.exit(train.main(sys.argv[1:]))"
    )
    keys = arguments(job, {"student.quantize": "int8", "dry_run": True, "out_dir": tmp_path})
    assert "The config is sound" in succeed([sys.executable, "-c", script, *keys])


def _configs_with_the_engine(store, cases):
    """For each case, the name of our attention among the engine's layers, and two settings of the config."""
    from nemo_kd.modeling import layers, spec
    from nemo_kd.modeling.building import choose_layers
    from nemo_kd.modeling.spec import ModelSpec

    layers.has_transformer_engine = spec.has_transformer_engine = lambda: True
    chosen = []
    for settings, changes, choices in cases:
        # Fusing RoPE would need the engine itself.
        config = spec.nemo_config(small_architecture(**changes), apply_rope_fusion=False, **settings)
        choose_layers(ModelSpec(role="student", config=config, **choices), quantized=False)
        attention = getattr(config.transformer_layer_spec, "keywords", {}).get("own_attention")
        saved = config.__io__.__arguments__
        assert not saved.get("moe_grouped_gemm") and not saved.get("overlap_p2p_comm")
        chosen.append((attention and attention.__name__, config.cp_comm_type, config.moe_grouped_gemm))
    return chosen


def test_transformer_engine_gets_only_the_attention_that_it_has_kernels_for():
    cases = {
        (torch.float32, 1, 8, None, False): (None, None),
        (torch.float32, 2, 8, None, False): ("Attention", None),
        (torch.bfloat16, 2, 4, None, False): ("Attention", None),
        (torch.bfloat16, 2, 8, None, False): (None, None),
        (torch.bfloat16, 2, 8, 5, False): (None, "all_gather"),
        (torch.bfloat16, 1, 8, None, True): ("ThdAttention", None),
        (torch.bfloat16, 2, 8, None, True): ("Attention", None),
        (torch.bfloat16, 1, 4, None, True): ("Attention", None),
        (torch.float32, 1, 8, None, True): ("Attention", None),
    }
    asked = [
        (
            {"params_dtype": dtype, "context_parallel_size": cp},
            {"kv_channels": width, "sliding_window": window},
            {"packed": packed},
        )
        for dtype, cp, width, window, packed in cases
    ]
    (chosen,) = run_ranks(_configs_with_the_engine, 1, asked, join=False)
    assert [each[:2] for each in chosen] == list(cases.values())


def test_experts_are_grouped_only_in_the_engines_layers():
    experts = {"num_moe_experts": 4}
    asked = [({}, experts, {}), ({}, experts, {"local_layers": True}), ({}, {}, {})]
    (chosen,) = run_ranks(_configs_with_the_engine, 1, asked, join=False)
    assert [each[2] for each in chosen] == [True, False, False]


def _give_norms_an_extra_state():
    from nemo_kd.portable.layers import Norm

    Norm.get_extra_state, Norm.set_extra_state = lambda _: None, lambda *_: None


def _fit_with_extra_states(rank, *job):
    _give_norms_an_extra_state()
    return starting._on_a_rank(rank, *job)


def test_a_run_resumes_in_layers_that_have_other_extra_states(job, finished, tmp_path, monkeypatch):
    run = shutil.copytree(finished, tmp_path / "run")
    RunFolder(run).delete([6])
    monkeypatch.setattr(starting, "_on_a_rank", _fit_with_extra_states)
    assert_same_run(run_train(run, job), finished)


def _load_as_the_engines_layers_would(folder):
    """Strictly, with an `_extra_state` for each linear layer and each norm that Transformer Engine leaves unfused."""
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel

    from nemo_kd.modeling.building import build
    from nemo_kd.modeling.spec import ModelSpec, nemo_config

    _give_norms_an_extra_state()
    tp = torch.distributed.get_world_size()
    parallel_state.initialize_model_parallel(tp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = nemo_config(open_model(folder).architecture, tensor_model_parallel_size=tp)
    wanted = build(ModelSpec(role="student", config=config, local_layers=True), None)[0].sharded_state_dict("module.")
    for name in [name for name in wanted if wanted[name].key.endswith("layer_norm__extra_state")]:
        if config.num_moe_experts and "pre_mlp" in name:
            wanted[name].key = wanted[name].key.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
        else:
            del wanted[name]
    before = psutil.Process().io_counters().read_chars
    loaded = dist_checkpointing.load(wanted, str(folder / "weights"), strict="raise_unexpected")
    return [name for name in loaded if "norm._extra_state" in name], psutil.Process().io_counters().read_chars - before


@pytest.mark.parametrize(
    ("family", "layout", "norms"),
    [
        ("llama", None, 1),
        ("qwen3_moe", None, 13),
        ("qwen3", {"parallel.tp": 2, "parallel.pp": 2, "parallel.vpp": 2}, 9),
    ],
    ids=["converted", "converted, with experts", "trained"],
)
def test_checkpoints_hold_the_extra_state_of_the_engines_norms(job, tmp_path, family, layout, norms):
    model, folder = tiny_hf(tmp_path / "hf", family), tmp_path / "nemo"
    if layout:
        run = run_train(tmp_path / "run", job, layout, {"student.path": model, "trainer.max_steps": 1})
        folder = RunFolder(run).checkpoint(1)
    else:
        write_nemo(open_model(model), folder)
    ((loaded, _),) = run_ranks(_load_as_the_engines_layers_would, 1, folder)
    assert len(loaded) == norms


def test_each_rank_reads_only_its_share_of_a_converted_model(tmp_path, monkeypatch):
    monkeypatch.setattr(chunked, "FILE_BYTES", 2**24)
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_key_value_heads": 4, "vocab_size": 4096}
    model = open_model(tiny_hf(tmp_path / "hf", **sizes))
    folder = sharded_weights(model, tmp_path / "cache")
    files = [file.stat().st_size for file in folder.glob("weights/*.distcp")]
    assert len(files) > 4 and max(files) < 2**24 + 2**21
    assert_same(open_model(folder), model)
    for _, read in run_ranks(_load_as_the_engines_layers_would, 4, folder):
        assert 0.24 < read / sum(files) < 0.33
