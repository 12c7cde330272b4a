"""The built-in policies. Each is a plugin like any other, and imports only the public names of `xpu_core`."""

from xpu_core._policies import fit, measure, spill

PLUGINS = {"spill": spill, "fit": fit, "measure": measure}
