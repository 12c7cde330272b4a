"""Triton kernels and `torch.compile` on Intel GPUs. Start with `activate()`.

The public names are in `__init__.pyi`. They load on first use, so that workers and the command line start quickly.
"""

import lazy_loader

#: The version of all five packages. Their builds read it from here.
__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
