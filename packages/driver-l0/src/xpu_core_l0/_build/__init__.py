"""SPIR-V to native code, in worker processes."""
