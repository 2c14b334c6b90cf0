import json
import shutil

import pytest

from nemo_kd.data import check_same_vocabulary, count_tokens, load_tokenizer
from nemo_kd.data.tokenizer import copy_tokenizer, tokenizer_folder
from nemo_kd.errors import UserError
from tests.data.helpers import jsonl, save_tokenizer


def test_two_swapped_ids_are_refused_by_name(prepare, tokenizer_dir, tmp_path):
    other = save_tokenizer(tmp_path / "other")
    definition = json.loads((other / "tokenizer.json").read_bytes())
    vocab = definition["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    (other / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(UserError, match="is 'x' for the teacher and 'y' for the student"):
        check_same_vocabulary(tokenizer_dir, other)
    with pytest.raises(UserError, match=r"'y' for data\.tokenizer"):
        prepare(jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), tokenizer=str(other))


def test_another_template_and_end_token_are_accepted(tokenizer, tokenizer_dir, tmp_path):
    other = save_tokenizer(tmp_path, chat_template=None, eos_token="<|im_end|>")
    assert load_tokenizer(other).eos_token_id != tokenizer.eos_token_id
    check_same_vocabulary(tokenizer_dir, other)


def test_added_tokens_belong_to_the_vocabulary(tokenizer, tokenizer_dir, tmp_path):
    other = save_tokenizer(tmp_path, pad_token="<pad>")
    assert count_tokens(other) == count_tokens(tokenizer_dir) + 1 == len(tokenizer) + 1
    with pytest.raises(UserError, match="absent for the teacher and '<pad>'"):
        check_same_vocabulary(tokenizer_dir, other)


def test_a_cut_off_tokenizer_is_named(tmp_path):
    (save_tokenizer(tmp_path) / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(UserError, match=f"Can't read a tokenizer in {tmp_path}"):
        load_tokenizer(tmp_path)


def test_a_tokenizers_own_code_is_not_run(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="Can't read a tokenizer"):
        load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_lone_tokenizer_file_gains_no_tokens_from_a_config_beside_it(tokenizer_dir, tmp_path):
    shutil.copy(tokenizer_dir / "tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert count_tokens(tokenizer_folder(tmp_path / "tokenizer.json")) == count_tokens(tokenizer_dir)


def test_a_copy_opens_without_the_config_that_told_its_class(tokenizer_dir, tmp_path):
    (tmp_path / "source").mkdir()
    shutil.copy(tokenizer_dir / "tokenizer.json", tmp_path / "source")
    (tmp_path / "source/config.json").write_text('{"model_type": "gpt2"}')
    copy_tokenizer(tmp_path / "source", tmp_path / "copy")
    original, copy = load_tokenizer(tmp_path / "source"), load_tokenizer(tmp_path / "copy")
    assert (copy.eos_token, copy.get_vocab()) == ("<|endoftext|>", original.get_vocab())
