"""Rewrites that keep Triton, and LLVM behind it, from turning a right kernel into a wrong one."""
