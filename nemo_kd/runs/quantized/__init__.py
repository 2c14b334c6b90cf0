"""A quantized student's `hf_quantized/`, whose weights are packed."""
