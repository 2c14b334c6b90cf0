#!/usr/bin/env bash
# From a few labelled rows and many unlabelled prompts to a served student. docs/tutorial.md explains each step.
set -euo pipefail
here=$(dirname "$0")

python "$here/make_data.py" payments
nemo-kd train --config-name "$here/teacher.yaml"
nemo-kd generate runs/payments/teacher --data payments/prompts.jsonl --out payments/answers.jsonl \
    --temperature 0 --max-new-tokens 32
[ -d runs/payments/pruned ] || nemo-kd prune runs/payments/teacher runs/payments/pruned --num-layers 16 --ffn-hidden-size 768 \
    --data payments/labelled.jsonl --seq-length 64 --refit-tokens 8192
nemo-kd train --config-name "$here/student.yaml"
python -c "
from transformers import pipeline
student = pipeline('text-generation', 'runs/payments/student/hf', return_full_text=False, do_sample=False)
print(student('Command: Could you wire Marisol 85 euros?\n', max_new_tokens=32)[0]['generated_text'])"
