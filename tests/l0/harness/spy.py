"""A plugin that watches the hooks and changes nothing."""

from collections import Counter

import xpu_core


class Spy:
    def __init__(self):
        self.calls = Counter()
        #: For each load: the build and its launcher.
        self.loads = []

    @xpu_core.hookimpl
    def xpu_select_grf(self):
        self.calls["xpu_select_grf"] += 1

    @xpu_core.hookimpl
    def xpu_kernel_ready(self):
        self.calls["xpu_kernel_ready"] += 1

    @xpu_core.hookimpl(wrapper=True)
    def xpu_launch(self, build):
        launcher = yield
        if launcher is not None:
            self.calls["xpu_launch"] += 1
            self.loads.append((build, launcher))
        return launcher
