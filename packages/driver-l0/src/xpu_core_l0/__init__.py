"""xpu-core's Level Zero driver. Core finds it by itself; import it only to record launches or allocate raw memory.

The public names are in `__init__.pyi`. They load on first use, so that build workers start quickly.
"""

import lazy_loader

from xpu_core import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
