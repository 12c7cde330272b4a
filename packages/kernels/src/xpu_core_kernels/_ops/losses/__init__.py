"""Losses. They share their kernels."""
