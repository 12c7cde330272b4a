"""Norms. They share their kernels."""
