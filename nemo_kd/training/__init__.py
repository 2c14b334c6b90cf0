"""What the ranks of all jobs share: NeMo's trainer, the data module, and rollouts."""
