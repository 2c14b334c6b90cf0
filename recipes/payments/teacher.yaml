# Fine-tune SmolLM2-135M on the few labelled rows. A model of this size generalizes from them.
student:
  path: HuggingFaceTB/SmolLM2-135M
balancer:
  alpha: 0
data:
  path: payments/labelled.jsonl
  val_path: payments/test.jsonl
  val_max_tokens: 1024
  pack: true
  seq_length: 256
  global_batch_size: 1
score:
  function: json
  max_new_tokens: 32
trainer:
  max_epochs: 2
  val_check_interval: 1000  # at the start and the end alone
log:
  samples: 0
out_dir: runs/payments/teacher
