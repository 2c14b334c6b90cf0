"""Tokenizing a source once, into flat arrays in the cache."""
