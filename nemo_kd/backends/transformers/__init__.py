"""Any causal model of `transformers`, in its own class."""
