"""Prints the fingerprint that runs and recordings store of each data file: TOKENIZER CACHE FILE..."""

import sys
from pathlib import Path

from nemo_kd.config.data import DataConfig
from nemo_kd.data import prepare_data

tokenizer, cache, *files = sys.argv[1:]
for file in files:
    inputs = {"teacher_tokenizer": Path(tokenizer), "student_tokenizer": None, "vocab_size": 1000, "seed": 0}
    print(prepare_data(DataConfig(path=file), cache_dir=Path(cache), **inputs).fingerprint)
