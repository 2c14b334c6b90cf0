import dataclasses
import json
import resource
import subprocess
import sys

import pytest
import torch
import transformers

from nemo_kd import describe
from nemo_kd.checkpoints import Layout, open_model, write_hf, write_megatron, write_nemo
from nemo_kd.errors import UserError
from nemo_kd.files.owned import files_in, incoming
from tests.checkpoints.helpers import (
    assert_same,
    load_rank,
    random_model,
    run_convert,
    small_architecture,
    writable_copy,
)


def test_megatrons_own_flags(upstream, tmp_path, capsys):
    source = upstream / "megatron_legacy_reward_tp2_pp2"
    flags = "--model-type REWARD --loader megatron --saver mcore --megatron-path /opt/megatron --max-queue-size 2"
    layout = "--target-tensor-parallel-size 1 --target-pipeline-parallel-size 4 --true-vocab-size 100 --bf16"
    assert run_convert("--load-dir", source, "--save-dir", tmp_path / "out", *flags.split(), *layout.split()) == 0
    notes = capsys.readouterr().err
    assert "--megatron-path has no effect" in notes and "--max-queue-size has no effect" in notes
    model = open_model(tmp_path / "out")
    assert (model.layout, model.dtype) == (Layout(pp=4, names="transformer_engine", iteration=10), torch.bfloat16)
    stages = [load_rank(file)["model"] for file in sorted((tmp_path / "out").rglob("*.pt"))]
    assert ["pooler_head" in stage for stage in stages] == [False, False, False, True]
    assert "decoder.layers.0.mlp.linear_fc1.layer_norm_weight" in stages[2]


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("hf_llama", "--model-type REWARD", "has no reward head"),
        ("hf_llama", "--drop-head", "has no reward head"),
        ("hf_llama", "--model-type BERT", "is not a BERT model"),
        ("hf_llama", "--to nemo --tp 2", "--tp 2 applies to --to megatron only"),
        ("hf_llama", "--saver legacy", "would ignore rotary_base"),
        ("hf_llama", "--saver legacy --saver-transformer-impl transformer_engine", "Use --saver mcore"),
        ("hf_llama", "--tokenizer /no/such/tokenizer", "/no/such/tokenizer doesn't exist"),
        ("megatron_core_reward_tp2_pp1", "--to hf", "--drop-head"),
        ("megatron_core_reward_tp2_pp1", "--model-type GPT", "--drop-head"),
        ("megatron_core_reward_tp2_pp1", "--new-head", "has no head"),
        ("no_such_model", "", "doesn't exist"),
        (".", "", "is not a checkpoint"),
    ],
)
def test_mistakes(upstream, tmp_path, capsys, source, flags, message):
    assert run_convert(upstream / source, tmp_path / "out", *flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_head_is_added_or_dropped_only_on_request(llama, tmp_path):
    assert run_convert(llama, tmp_path / "reward", "--model-type", "REWARD", "--tp", 2, "--new-head", 5) == 0
    assert open_model(tmp_path / "reward").head["pooler_head.dense2.weight"] == (5, 32)
    assert run_convert(tmp_path / "reward", tmp_path / "plain", "--to", "hf", "--drop-head") == 0
    assert_same(open_model(tmp_path / "plain"), open_model(llama))


def test_a_linear_head_is_split_by_columns_and_its_bias_is_never_lost(tmp_path):
    model = random_model(kind="reward", head={"rm_head.weight": (1, 16), "rm_head.bias": (1,)})
    write_megatron(model, tmp_path / "ranks", Layout(tp=2, pp=2))
    last = load_rank(tmp_path / "ranks/release/mp_rank_01_001/model_optim_rng.pt")["model"]
    assert torch.equal(last["rm_head.weight"], model.tensors["rm_head.weight"][:, 8:])
    with pytest.raises(UserError, match="without a bias"):
        write_hf(model, tmp_path / "hf")
    model.tensors["rm_head.bias"].zero_()
    write_hf(model, tmp_path / "hf")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "hf")
    assert torch.equal(classifier.score.weight, model.tensors["rm_head.weight"])


def test_an_architecture_without_a_class_is_refused_by_hugging_face_only(tmp_path):
    model = random_model(small_architecture(normalization="LayerNorm"))
    with pytest.raises(UserError, match="the nearest, Llama, can't have normalization=LayerNorm"):
        write_hf(model, tmp_path / "hf")
    write_nemo(model, tmp_path / "nemo")
    assert_same(open_model(tmp_path / "nemo"), model)


def test_weights_without_a_tokenizer_are_written_with_a_word(upstream, tmp_path, capsys):
    assert run_convert(upstream / "megatron_dist_llama", tmp_path / "hf", "--to", "hf") == 0
    assert "has no tokenizer" in capsys.readouterr().err
    assert transformers.AutoConfig.from_pretrained(tmp_path / "hf").eos_token_id is None


def test_the_destination_is_protected(llama, tmp_path, capsys):
    out = tmp_path / "out [é], 1"
    assert run_convert(llama, out, "--to", "nemo") == 0
    assert run_convert(llama, out) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert run_convert(out / "weights", out, "--overwrite") == 2
    assert run_convert(llama, tmp_path, "--overwrite") == 2
    assert open_model(out).format == "nemo"
    assert run_convert(llama, out, "--overwrite") == 0
    assert not (out / "weights").exists()
    assert_same(open_model(out), open_model(llama))


def test_a_file_that_the_source_links_to_is_not_overwritten(llama, tmp_path):
    source, out = (writable_copy(llama, tmp_path / name) for name in ("source", "out"))
    (source / "tokenizer.json").unlink()
    (source / "tokenizer.json").symlink_to(out / "tokenizer.json")
    assert run_convert(source, out, "--to", "nemo", "--overwrite") == 2 and (source / "tokenizer.json").exists()


def test_a_folder_of_source_code_with_a_config_json_is_no_checkpoint(llama, tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"port": 8080}')
    (tmp_path / "main.py").write_text("print()")
    assert run_convert(llama, tmp_path, "--overwrite") == 2
    assert "is no checkpoint" in capsys.readouterr().err and files_in(tmp_path) == ["config.json", "main.py"]


@pytest.mark.parametrize("old", ["hf", "nemo", "megatron"])
@pytest.mark.parametrize("new", ["hf", "nemo", "megatron"])
def test_overwriting_replaces_the_checkpoints_files_and_no_others(llama, tmp_path, old, new):
    out, own = tmp_path / "out", ["LICENSE", "checkpoints/mine.pt", "context/notes.md", "weights/notes.md"]
    assert run_convert(llama, out, "--to", old) == run_convert(llama, tmp_path / "clean", "--to", new) == 0
    for name in own:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(name)
    assert run_convert(llama, out, "--to", new, "--overwrite") == 0
    assert files_in(out) == sorted(own + files_in(tmp_path / "clean"))
    assert [(out / name).read_text() for name in own] == own
    assert_same(open_model(out), open_model(llama))


@pytest.mark.parametrize("write", [write_hf, write_nemo, lambda model, path: write_megatron(model, path, Layout(tp=2))])
def test_an_interruption_leaves_what_was_there(tmp_path, write):
    class Interrupted(dict):
        def __getitem__(self, name):
            if "layers.3" in name:
                raise KeyboardInterrupt
            return super().__getitem__(name)

    model = random_model()
    write(model, tmp_path / "out")
    with pytest.raises(KeyboardInterrupt), incoming(tmp_path / "out") as new:
        write(dataclasses.replace(model, tensors=Interrupted(random_model(seed=1).tensors)), new.folder)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert_same(open_model(tmp_path / "out"), model)


def test_a_run_means_its_newest_whole_checkpoint(tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 0")
    with pytest.raises(UserError, match="no checkpoint yet"):
        open_model(tmp_path)
    for seed, name in enumerate(["step_00000002", "step_00000010", ".step_00000012.partial"]):
        write_nemo(random_model(seed=seed), tmp_path / "checkpoints" / name)
    write_hf(random_model(), tmp_path / "hf")
    assert_same(open_model(tmp_path), random_model(seed=1))


def test_converting_imports_neither_nemo_nor_megatron(llama, tmp_path):
    script = """if True:
        import sys
        from nemo_kd.convert import main
        source, out = sys.argv[1:]
        assert main([source, out + "/ranks", "--tp", "2"]) == main([out + "/ranks", out + "/hf", "--to", "hf"]) == 0
        assert main([source, out + "/nemo", "--to", "nemo"]) == 0
        print(sorted({"nemo", "megatron", "transformers"} & set(sys.modules)))
    """
    result = subprocess.run([sys.executable, "-c", script, llama, tmp_path], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "[]"


def test_describe(llama, capsys):
    assert describe.main([str(llama), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["parameters"] == transformers.AutoModelForCausalLM.from_pretrained(llama).num_parameters()
    assert (facts["format"], facts["family"], facts["architecture"]["num_query_groups"]) == ("hf", "llama", 2)
    assert "decoder.layers.3.mlp.linear_fc2" in facts["pair_layers"]


def test_describing_a_reward_model(upstream, capsys):
    assert describe.main([str(upstream / "megatron_legacy_reward_tp2_pp2")]) == 0
    text = capsys.readouterr().out
    assert "reward model" in text and "tp 2, pp 2" in text and "pooler_head.dense1.weight" in text


@pytest.mark.parametrize("target", ["hf", "megatron"])
def test_a_write_that_fails_is_named_and_leaves_nothing(llama, tmp_path, capsys, target):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        status = run_convert(llama, tmp_path / "out", "--to", target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and "File too large" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_weight_that_fp16_cannot_hold_is_refused(tmp_path, capsys):
    model = random_model(small_architecture())
    tensors = {name: torch.full_like(tensor, 1e5) for name, tensor in model.tensors.items()}
    write_hf(dataclasses.replace(model, tensors=tensors), tmp_path / "in")
    assert run_convert(tmp_path / "in", tmp_path / "out", "--to", "hf", "--dtype", "fp16") == 2
    assert "which fp16 can't hold" in capsys.readouterr().err and not (tmp_path / "out").exists()
