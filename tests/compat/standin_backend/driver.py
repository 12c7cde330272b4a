"""Triton wants each backend to have one concrete driver. This one is never active."""

from triton.backends.driver import DriverBase


class XPUDriver(DriverBase):
    @classmethod
    def is_active(cls):
        return False

    map_python_to_cpp_type = get_current_target = get_active_torch_device = get_benchmarker = None
