"""The real vLLM, which `make .venv-vllm/installed` installs, and llama.cpp's `llama-server` from the path."""

import contextlib
import json
import shutil
import subprocess
import threading
import urllib.request
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from huggingface_hub import snapshot_download

from nemo_kd import evaluate, generate, train
from nemo_kd.served.client import Client, Refusal, model_card
from nemo_kd.served.protocols import protocol_for
from nemo_kd.verification.cases import HEADS, LABELS, PACK, PP, SAMPLED, TOKENS, TP, Case
from nemo_kd.verification.check import write_inputs
from tests.generation.helpers import read_rows, write_rows
from tests.served.stand_in import StandIn
from tests.training_runs import arguments, free_port, rows, run_train, wait_for
from tests.verification.features import SERVED
from tests.verification.holding import assert_matches_float64

pytestmark = [pytest.mark.stack, pytest.mark.exhaustive]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM = Path(__file__).parents[2] / ".venv-vllm/bin/python"
TINY = Case("served", 1, teacher=HEADS | {"vocab_size": TOKENS})


@contextlib.contextmanager
def running(command, port):
    def is_up():
        assert process.poll() is None, "the server has ended"
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True

    process = subprocess.Popen([*map(str, command), "--port", str(port)])
    try:
        wait_for(is_up)
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}/v1", process=process)
    finally:
        process.terminate()
        process.wait()


def vllm(folder, *flags):
    if not VLLM.exists():
        pytest.skip("needs `make .venv-vllm/installed`")
    return running([VLLM, Path(__file__).with_name("vllm_on_cpu.py"), folder, *flags], free_port())


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    write_inputs(TINY, folder := tmp_path_factory.mktemp("tiny"))
    with vllm(folder / "teacher", "--served-model-name", "tiny") as server:
        server.folder = folder / "teacher"
        yield server


@pytest.mark.parametrize(
    ("ranks", "keys", "steps"),
    [
        (1, LABELS, 1),
        (1, f"{SAMPLED} loss=reverse_kl", 1),
        (4, f"{LABELS} {PACK} {TP} {PP}", 1),
        (2, f"{SAMPLED} loss=jsd", 3),
    ],
)
def test_a_run_against_vllm_matches_float64_under_top_k(tiny, tmp_path, caplog, ranks, keys, steps):
    case = replace(TINY, ranks=ranks, overrides=f"{SERVED} {keys}", steps=steps)
    assert_matches_float64(case, tmp_path, caplog, serve=lambda _: contextlib.nullcontext(tiny))


def test_the_stand_in_answers_as_vllm_does(tiny):
    def observed(url):
        client = Client(url, "NO_KEY", 20)
        api, statuses = protocol_for(client, model_card(client, None)), []
        for prompt, k in (([1] * 64, 1), ([1, 2], 21), ([1, TOKENS + 1], 1)):
            with pytest.raises(Refusal) as refusal:
                api.read([prompt], k)
            statuses.append(refusal.value.status)
        entries = api.read([[3, 4, 2, 0, 9], [7] * 63], 3, with_text=True)
        answers = [api.continued([3, 43, 1], 9, stops)[::2] for stops in ([0], [0, *range(10, 30)])]
        texts, values = (entries.ids.tolist(), entries.texts), entries.log_probs.flatten().tolist()
        return (api.positions, statuses, texts, answers, api.decoded([0, 5, 49])), values

    with StandIn(tiny.folder, positions=64) as ours:
        (facts, values), (real_facts, real_values) = observed(ours.url), observed(tiny.url)
    assert facts == real_facts and values == pytest.approx(real_values, abs=2e-5)


@pytest.mark.hub
def test_a_real_model_in_vllm_teaches_as_it_does_live(tmp_path, capsys):
    pairs = [("Name a colour.", "Blue 🦙, café."), ("What is 2 + 2?", "It is 4."), ("Say hello.", "Hello there!")]
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": one, "completion": other} for one, other in pairs])
    keys = {
        "student.path": "HuggingFaceTB/SmolLM2-135M",
        "data.path": data,
        "data.val_path": data,
        "data.val_fraction": 0,
    }
    keys |= {"data.seq_length": 64, "data.global_batch_size": 3, "trainer.max_steps": 2, "loss.top_k": 20}
    keys |= {"on_policy.fraction": 0.5, "on_policy.start_step": 2, "on_policy.max_new_tokens": 8}
    live = run_train(tmp_path / "live", keys, {"teacher.path": SMOL})
    with vllm(
        snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"]), "--max-model-len", 128
    ) as server:
        served = run_train(tmp_path / "served", keys, {"teacher.url": server.url, "teacher.tokenizer": SMOL})
        assert evaluate.main(["distilbert/distilgpt2", "--teacher", server.url, "--data", str(data)]) == 2
        assert "are not those of" in capsys.readouterr().err and server.process.poll() is None
    for ours, theirs in zip(rows(served), rows(live), strict=True):
        assert ours.pop("teacher_top_mass") > 0.5
        assert ours | {"split": 0} == pytest.approx(theirs | {"split": 0}, rel=1e-3)
    assert (served / "samples.jsonl").read_text() == (live / "samples.jsonl").read_text()


def write_gguf(folder, file):
    """For a Llama with a tied embedding and SmolLM's tokenizer."""
    import gguf

    config, definition, settings = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer, heads = (
        gguf.GGUFWriter(file, "llama"),
        {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]},
    )
    tokens, special = list(definition["model"]["vocab"]), {each["id"] for each in definition["added_tokens"]}
    described = {
        **{
            "block_count": config["num_hidden_layers"],
            "context_length": 512,
            "embedding_length": config["hidden_size"],
        },
        **{"feed_forward_length": config["intermediate_size"], "head_count": heads["q"], "head_count_kv": heads["k"]},
        **{"layer_norm_rms_eps": config["rms_norm_eps"], "rope_freq_base": float(config["rope_theta"])},
        **{"tokenizer_model": "gpt2", "tokenizer_pre": "smollm", "token_list": tokens, "add_bos_token": False},
        "token_types": [3 if index in special else 1 for index in range(len(tokens))],
        "token_merges": [each if isinstance(each, str) else " ".join(each) for each in definition["model"]["merges"]],
        **{"bos_token_id": config["bos_token_id"], "eos_token_id": config["eos_token_id"]},
        "chat_template": settings["chat_template"],
    }
    for name, value in described.items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in safetensors.torch.load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring channels together
            weight = weight.unflatten(0, (heads[name[-13]], 2, -1)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, (".weight",)), weight.to(torch.float32).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.hub
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server")
def test_llama_cpp_writes_rows_that_train_across_a_restart_and_cannot_teach(tmp_path, capsys):
    write_gguf(
        Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])), tmp_path / "smol.gguf"
    )
    command, port = (
        ["llama-server", "--model", tmp_path / "smol.gguf", "--host", "127.0.0.1", "--parallel", 2],
        free_port(),
    )
    places = [
        "France",
        "Italy",
        "Spain",
        "Japan",
        "Egypt",
        "Peru",
        "Kenya",
        "Norway",
        "Cuba",
        "Greece",
        "China",
        "Iran",
    ]
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": f"What is the capital of {place}?"} for place in places])
    out, journal, statuses = tmp_path / "out.jsonl", tmp_path / ".out.jsonl.journal", []
    with running(command, port) as server:
        flags = [
            server.url,
            "--data",
            data,
            "--out",
            out,
            "--temperature",
            0,
            "--max-new-tokens",
            16,
            "--batch-size",
            2,
        ]
        job = threading.Thread(target=lambda: statuses.append(generate.main(list(map(str, flags)))))
        job.start()
        wait_for(lambda: journal.exists() and "answers" in journal.read_text())
        server.process.kill()
    assert not out.exists()
    keys = {
        "student.path": SMOL,
        "data.path": out,
        "data.seq_length": 64,
        "data.val_fraction": 0,
        "trainer.max_steps": 1,
    }
    with running(command, port) as server:
        job.join()
        assert statuses == [0]
        assert train.main(arguments(keys, {"teacher.url": server.url, "out_dir": tmp_path / "refused"})) == 2
    assert "answers without the log-probabilities of prompts" in capsys.readouterr().err
    answers = [row["messages"][1]["content"] for row in read_rows(out)]
    assert len(answers) == len(places) and "Paris" in answers[0] and "Athens" in answers[9]
    run = run_train(tmp_path / "run", keys, {"balancer.alpha": 0, "data.global_batch_size": 4})
    assert rows(run)[0]["lm"] < 1  # as they are the model's own greedy answers
