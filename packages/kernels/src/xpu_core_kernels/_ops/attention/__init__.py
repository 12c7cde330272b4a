"""Attention of one new token over a cache of keys and values. Its ops share `cache`."""
