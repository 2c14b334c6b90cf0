"""What can run a model: Megatron-Core, or `transformers`."""
