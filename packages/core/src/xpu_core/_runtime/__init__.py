"""Activation, and the pipeline from a kernel's source to its launcher."""
