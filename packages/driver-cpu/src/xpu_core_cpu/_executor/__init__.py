"""Executes register code, which `_translator` makes from SPIR-V.

Register code is a list of operations on a warp's registers. Each distinct operation, such as "add 32 lanes of float32",
is a small function of machine code that ends by jumping to the next. So the time that LLVM takes depends on how many
kinds of operation a kernel has, and not on its length.
"""
