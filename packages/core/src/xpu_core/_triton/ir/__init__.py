"""Analyses and rewrites of the compiler's IR, as text: the one form that is open to Python on every Triton."""
