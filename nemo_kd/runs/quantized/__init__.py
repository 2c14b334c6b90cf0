"""The two exports of a quantized student: `hf/` with ModelOpt's quantizers, and the packed `hf_quantized/`."""
