"""A backend for one chip, where Intel's newer Tritons look for one."""

from triton.backends.intel.compiler import XPUBackend


class XPUBackendImpl(XPUBackend):
    def parse_target(self, arch):
        return super().parse_target(arch) | {"chip": "cri"}
