"""From a config to one checked `RunSpec`, without NeMo."""
