"""Models of the native families, in Megatron-Core's layers."""
