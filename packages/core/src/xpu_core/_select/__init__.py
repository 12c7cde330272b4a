"""Choosing a kernel's variant: trial builds, the spill search, timing and tuning files."""
