import pytest
import yaml

from nemo_kd import losses
from nemo_kd.config.command_line import read_command_line, to_yaml
from nemo_kd.config.distill_file import objective_from_file
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import UserError, refuse

OWN = ["teacher.path=a/b", "student.path=a/c", "data.path=x.txt"]


def read(*argv):
    (request,) = read_command_line([str(argument) for argument in argv], "train", "", RunConfig)
    assert request.mistakes == []
    return request.config


def test_the_demo_applies_only_when_no_model_is_named():
    assert read().student.prune.num_layers == 15
    assert read("optim.lr=0.5").teacher.path == "HuggingFaceTB/SmolLM2-135M"
    own = read(*OWN)
    assert (own.student.prune.num_layers, own.out_dir, own.trainer.max_steps) == (None, None, None)


@pytest.mark.parametrize("path", ["é (1), [a]=b.txt", "2024", "a b", "true", "x/{y}.txt"])
def test_paths_need_no_quoting_and_survive_saving(path, tmp_path):
    config = read(*OWN, f"data.path={path}", f"out_dir={path}")
    assert config.data.path == config.out_dir == path
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert read("--config-name", tmp_path / "config.yaml") == config


def test_the_command_line_beats_a_file_which_beats_a_recipe(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "optim: {lr: 1e-2, beta1: 0.5}\npairs: {name: final}\nseed: ${trainer.max_steps}"
    )
    config = read("-cd", tmp_path, "-cn", "mine", "recipe=demo", "optim.beta1=0.6", "pairs=minitron", "+loss.top_k=3")
    assert (config.optim.lr, config.optim.beta1, config.pairs.name, config.loss.top_k) == (0.01, 0.6, "minitron", 3)
    assert config.seed == config.trainer.max_steps


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_of_ones_own_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "recipe").mkdir()
    text = "# @package _global_\ndefaults:\n  - demo\n  - override /loss: jsd\nout_dir: é\n"
    (tmp_path / "recipe/mine.yaml").write_text(text, encoding=encoding, newline="\r\n")
    config = read("--config-dir", tmp_path, "recipe=mine")
    assert (config.out_dir, config.loss.name, config.student.prune.num_layers) == ("é", "jsd", 15)
    assert read("--config-dir", tmp_path, "recipe=mine", "loss=tvd").loss.name == "tvd"


@pytest.mark.parametrize("entry", ["loss: jsd", "override loss: jsd"])
def test_a_file_may_choose_groups(tmp_path, entry):
    (tmp_path / "mine.yaml").write_text(f"defaults:\n  - _self_\n  - {entry}\n")
    assert read("-cn", tmp_path / "mine.yaml", *OWN).loss.name == "jsd"
    assert read("-cn", tmp_path / "mine.yaml", *OWN, "loss=tvd").loss.name == "tvd"


def test_cfg_job_prints_the_config(capsys):
    assert read_command_line(["--cfg", "job", "loss=jsd", "loss.beta=0.2"], "train", "", RunConfig) == []
    assert yaml.safe_load(capsys.readouterr().out)["loss"]["beta"] == 0.2


def test_a_target_that_is_no_divergence_is_never_called(tmp_path):
    config = read(*OWN, "loss._target_=os.mkdir", f"loss.path={tmp_path / 'made'}")
    with pytest.raises(UserError, match="not a subclass"):
        config.objective()
    assert not (tmp_path / "made").exists()


FINAL = (losses.Pair("decoder.final_layernorm", "decoder.final_layernorm"),)
NORMS = (
    losses.Pair("decoder.layers.0.input_layernorm", "decoder.layers.0.input_layernorm"),
    losses.Pair("decoder.final_layernorm", "decoder.layers.30.input_layernorm"),
)


@pytest.mark.parametrize(
    ("name", "pairs", "temperature"),
    [
        ("bridge_docs", FINAL, 2),
        ("bridge_llama32_override", (), 1),
        ("mlm_2025_old", NORMS, 1),
        ("mlm_2026_old_temperature", NORMS, 1),
        ("mlm_new_alpha", NORMS, 1),
        ("nemo2_functional_test", FINAL, 1),
    ],
)
def test_upstream_distillation_files(shared_data, name, pairs, temperature):
    expected = losses.Objective(logits=losses.LogitLoss(temperature=temperature, scale_by_t2=False), pairs=pairs)
    assert read(*OWN, f"distill_file={shared_data}/distill/{name}.yaml").objective() == expected


def test_the_other_keys_of_a_distillation_file(tmp_path):
    file = tmp_path / "kd.yaml"
    file.write_text(
        "skip_lm_loss: false\nkd_loss_scale: 1e1\nlogit_kl_topk: 5\nlogit_kl_top_p: 0.9\n"
        "logit_layers: [a, b]\nintermediate_layer_pairs: [[c, d, mse]]"
    )
    assert objective_from_file(file) == losses.Objective(
        logits=losses.LogitLoss(scale_by_t2=False, top_k=5, top_p=0.9),
        logit_layers=("a", "b"),
        pairs=(losses.Pair("c", "d", "mse"),),
        balancer=losses.Matched(10),
    )
    file.write_text("kd_loss_alpha: 0.25")
    assert objective_from_file(file).balancer == losses.Dynamic(0.25)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("skip_lm_los: true", "Did you mean skip_lm_loss"),
        ("kd_loss_alpha: 0.5\nskip_lm_loss: true", "contradicts"),
        ("kd_loss_scale: 1\nkd_loss_scale: 2", "duplicate"),
        ("kd_loss_scale: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("", "holds no keys"),
    ],
)
def test_a_faulty_distillation_file(tmp_path, text, message):
    (tmp_path / "kd.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        objective_from_file(tmp_path / "kd.yaml")


def test_problems_have_a_key_and_a_kind():
    argv = ["teacher.path=a/b", "data.pth=x", "optim.lr=fast", "teacher.tokenizer=t", "student.tokenizer=t"]
    (request,) = read_command_line(argv, "train", "", RunConfig)
    with pytest.raises(UserError) as raised:
        refuse(request.mistakes)
    assert {problem[:2] for problem in raised.value.problems} == {
        ("data.path", "unknown"),  # and so not missing too
        ("optim.lr", "invalid"),
        ("student.tokenizer", "unused"),
        ("student.path", "missing"),
    }


def test_minitrons_pairs_lie_three_layers_from_the_end():
    pairs = read(*OWN, "pairs=minitron").objective(student_depth=16, teacher_depth=32).pairs
    assert pairs == (losses.Pair("embedding", "embedding"), losses.Pair("decoder.layers.13", "decoder.layers.29"))
