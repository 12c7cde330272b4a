"""A stand-in for the Intel backend of triton-xpu 3.6 and later, whose wheels are not on PyPI."""
