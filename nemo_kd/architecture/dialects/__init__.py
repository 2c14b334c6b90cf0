"""How Megatron-LM, NeMo 1 and NeMo 2 each spell an architecture."""
