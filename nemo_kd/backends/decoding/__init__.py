"""Generating with a paged cache and continuous batching, for any backend that offers a `Decoder`."""
