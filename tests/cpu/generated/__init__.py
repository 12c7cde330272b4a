"""Kernels that are made from seeds: `programs` of random statements, and `matrices` that multiply in blocks."""

from cpu.generated.programs import check, check_under_fit

__all__ = ["check", "check_under_fit"]
