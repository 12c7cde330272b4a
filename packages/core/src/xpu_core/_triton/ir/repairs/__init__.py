"""Rewrites of the IR that work around miscompilations in Triton and LLVM. docs/versions.md lists them."""
