"""A teacher that `transformers` runs, with its weights cut over the ranks. The matrix holds runs with it to float64."""

import ctypes
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch
import transformers

from nemo_kd.backends import open_for
from nemo_kd.backends.transformers.costs import frozen_parameters
from nemo_kd.errors import UserError
from tests.every_family import save_all, save_tiny, show, tiny_config
from tests.generation.helpers import alone, answers_in, greedy, load, run_generate, write_rows
from tests.generation.test_every_family import PROMPTS, logits_together
from tests.ranks import run_ranks
from tests.tiny import tiny_hf

pytestmark = pytest.mark.stack


def _loaded(folder, count):
    from nemo_kd.backends.transformers.running import TransformersModel
    from nemo_kd.backends.transformers.sharding import WeightShards

    arch = open_for("transformers", str(folder)).architecture
    return TransformersModel.load(arch, folder, torch.float32, WeightShards.over([0, 1], count))


def _own_memory():
    """Without the pages of mapped files, which are the disk's cache."""
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


@torch.no_grad()
def _peak(warm_up, folder):
    """Over loading and a pass."""
    for option, value in {-4: 2**16, -3: 2**15}.items():  # a rank keeps what it frees, and here it shouldn't
        ctypes.CDLL(None).mallopt(option, value)
    logits_together(_loaded(warm_up, 2), PROMPTS)
    before, seen, is_over = _own_memory(), [0], threading.Event()

    def watch():
        while not is_over.is_set():
            seen.append(_own_memory() - before)
            time.sleep(0.001)

    (thread := threading.Thread(target=watch)).start()
    logits_together(_loaded(folder, 2), PROMPTS[:2])
    is_over.set()
    thread.join()
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else max(seen)


# The proportions of OLMo 2 32B and of Qwen3-30B-A3B, whose files hold each expert by itself. Both are stored in bf16.
LARGE = {
    "olmo2": {"num_hidden_layers": 64, "hidden_size": 320, "intermediate_size": 1728, "vocab_size": 6272},
    "qwen3_moe": {"num_hidden_layers": 48, "hidden_size": 256, "moe_intermediate_size": 192, "vocab_size": 4608}
    | {"num_experts": 16, "num_experts_per_tok": 2},
}


@pytest.mark.parametrize(
    "device",
    [pytest.param("as it is", marks=pytest.mark.exhaustive), pytest.param("gpu", marks=pytest.mark.simulated_gpu(2))],
    indirect=True,
)
@pytest.mark.parametrize("family", ["olmo2", pytest.param("qwen3_moe", marks=pytest.mark.exhaustive)])
def test_each_of_two_ranks_needs_at_most_six_tenths_of_it_while_loading_too(tmp_path, family):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 2, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes | LARGE[family])
    (model := transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)).save_pretrained(tmp_path)
    peak, whole = (
        max(run_ranks(_peak, 2, tiny_hf(tmp_path / "tiny", "olmo2", tokens=64), tmp_path)),
        4 * model.num_parameters(),
    )
    planned = 4 * frozen_parameters(open_for("transformers", str(tmp_path)).architecture, 2)
    print(f"\n{family}: {peak / whole:.3f} of {whole / 1e6:.0f} MB, and {planned / whole:.3f} planned")
    assert 0.5 * whole < peak <= 0.6 * whole


@torch.no_grad()
def _outcomes(folders):
    """The ranks have different examples, and the second none at first."""
    found, mine = {}, PROMPTS[torch.distributed.get_rank() :: 2]
    for name, folder in folders.items():
        try:
            whole = logits_together(_loaded(folder, 1), mine)
        except UserError as error:
            found[name] = f"refused: {error}"
            continue
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            model = _loaded(folder, 2)
        for _ in range(2 * (not torch.distributed.get_rank())):
            model.final_states(torch.tensor(PROMPTS[1:2]))
        model.shards.finish()
        is_whole = any("holds it whole" in str(each.message) for each in said)
        both = (torch.cat(list(map(torch.tensor, each))) for each in (logits_together(model, mine), whole))
        found[name] = "wrong" if not torch.allclose(*both, atol=1e-4) else "held whole" if is_whole else "sharded"
    return found


def test_it_computes_the_same_logits_or_is_held_whole(tmp_path):
    expected = dict.fromkeys(("gpt_oss", "zamba2", "gemma4", "hrm_text"), "sharded") | {"rwkv": "held whole"}
    for family in expected:
        save_tiny(tmp_path / family, tiny_config(family, **{"rescale_every": 2} if family == "rwkv" else {}))
    assert run_ranks(_outcomes, 2, {family: tmp_path / family for family in expected}) == [expected] * 2


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_so_does_every_causal_family(tmp_path):
    first, second = run_ranks(_outcomes, 2, save_all(tmp_path), on_gpu=False)
    families = show(first, tmp_path)
    assert first == second and not families["wrong"] and len(families["sharded"]) >= 170


def test_generate_shards_on_request_though_the_ranks_finish_apart(tmp_path):
    model, prompts = (
        tiny_hf(tmp_path / "model", "gpt_oss", seed=3),
        [[3 + row, 9, 4][: 1 + row % 3] for row in range(5)],
    )
    data, flags = write_rows(tmp_path / "prompts.jsonl", alone(prompts)), ["--temperature", 0, "--max-new-tokens", 9]
    keys = ["--batch-size", 2, "trainer.devices=2", "teacher.shards=2", "trainer.accelerator=cpu"]
    written = run_generate(model, data, tmp_path / "out.jsonl", *flags, *keys)
    assert answers_in(written) == [greedy(load(model), prompt, 9) for prompt in prompts]
