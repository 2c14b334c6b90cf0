"""A run outside its ranks: checking, preparing, starting and watching them, and the folder that it writes."""
