"""What a user takes home from a run: the student for `transformers`, `peft` and servers."""
