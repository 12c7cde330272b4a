"""The kinds of device, each a `Backend`. No other part of core asks which one it has."""

from __future__ import annotations

from xpu_core._backends import cpu, cuda, intel
from xpu_core._backends.protocol import DeviceKind

#: By PyTorch's device type, in the order in which `device="auto"` tries them.
KINDS: dict[str, DeviceKind] = {kind.torch_type: kind for kind in (intel.KIND, cpu.KIND, cuda.KIND)}
