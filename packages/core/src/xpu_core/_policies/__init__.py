"""The built-in policies and ranking. Each is a plugin like any other, and imports only public names of `xpu_core`."""

from xpu_core._policies import fit, measure, ranking, spill

POLICIES = {"spill": spill, "fit": fit, "measure": measure}
PLUGINS = {**POLICIES, "ranking": ranking}
