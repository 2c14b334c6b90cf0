# Distil the fine-tuned teacher into its pruned copy, on the teacher's answers to the many unlabelled prompts.
teacher:
  path: runs/payments/teacher
student:
  path: runs/payments/pruned
data:
  path: payments/answers.jsonl
  val_path: payments/test.jsonl
  val_max_tokens: 1024
  pack: true
  seq_length: 256
  global_batch_size: 1
score:
  function: json
  max_new_tokens: 32
trainer:
  max_steps: 200
loss:
  temperature: 2
log:
  samples: 0
out_dir: runs/payments/student
