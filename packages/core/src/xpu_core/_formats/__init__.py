"""SPIR-V, zebin and the files that users keep."""
