"""The parts in C and C++ that launch kernels: their sources, how they are compiled, and how they are loaded."""
