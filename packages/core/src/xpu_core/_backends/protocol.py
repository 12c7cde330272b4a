"""What core asks of a kind of device. Importing this imports no Triton."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from xpu_core._build.cache import Cache
from xpu_core._build.workers.pool import Workers
from xpu_core._config.model import Config
from xpu_core._model.errors import CheckError
from xpu_core._model.targets import Target
from xpu_core._model.types import Build, Device
from xpu_core._model.variants import Variant
from xpu_core._plugins.manager import Plugins
from xpu_core._report.profile import Profile
from xpu_core._triton.installation import Problem

if TYPE_CHECKING:
    from xpu_core._triton.bypass import Bypass
    from xpu_core._triton.ir.analysis import Analysis
    from xpu_core._triton.patches import Compile
    from xpu_core._triton.source import Source

#: Called just before a native compiler really runs, so that the report can count builds.
OnMiss = Callable[[], None]


@dataclass(frozen=True)
class Services:
    """What the parts of a runtime share."""

    plugins: Plugins
    config: Config
    cache: Cache
    workers: Workers
    #: Adds a sentence to the report's notes.
    note: Callable[[str], None]
    #: Tells the report which checks have seen a launch, and what one of them has found.
    checked: Callable[[Sequence[str], CheckError | None], None]


@dataclass(frozen=True, kw_only=True)
class Artifact:
    """A build, with what core knows of it beyond what hooks see. Each backend adds what it needs to load it."""

    build: Build
    target: Target
    analysis: Analysis
    notes: tuple[str, ...] = ()


Built = TypeVar("Built", bound=Artifact)


class Backend(Protocol[Built]):
    """The devices of one runtime, and the route from a kernel's source to a launch on them."""

    #: By PyTorch's index.
    devices: Mapping[int, Device]
    #: Gives the index of the device that PyTorch has made current.
    current_index: Callable[[], int]
    #: Changes with anything outside the source and the target that can change a build.
    key: str
    #: Where kernels go that only Triton's own driver can serve. None if there is no such driver to leave them to.
    bypass: Bypass | None
    #: How much to write between timed launches, to empty the device's cache.
    cache_flush_bytes: int

    def targets(self, device: Device) -> list[Target]:
        """The target whose variants run on the device, then those that are only reported."""

    def interface(self) -> Any:
        """What has the device's `Event` and `synchronize`, as `torch.xpu` has."""

    def attach(self, compile_: Compile) -> AbstractContextManager[None]:
        """Send Triton's compilations for these devices to `compile_`, for the length of the block."""

    def source(self, src: Any, options: Mapping[str, Any] | None, origin: str) -> Source:
        """Wrap what `triton.compile` was given."""

    def front_end(self, source: Source, target: Target, variant: Variant) -> str:
        """The kernel as Triton IR."""

    def analyse(self, source: Source, target: Target, variant: Variant) -> Analysis:
        """Facts from the IR, at the least cost that this backend has for them."""

    def build(self, source: Source, target: Target, variant: Variant, on_miss: OnMiss) -> Built:
        """One variant. Any thread may call this."""

    def profile(self, source: Source, artifact: Built) -> Profile:
        """Raises an `XpuCoreError` that says why, if its machine code cannot be read."""

    def spills_in_loop(self, artifact: Built) -> bool:
        """Raises as `profile` does."""

    def new_kernel(self, source: Source, device: Device) -> Any:
        """The `CompiledKernel` that the caller will get, still empty."""

    def describe_unbuilt(self, kernel: Any, source: Source, target: Target, variant: Variant) -> None:
        """Give the kernel the metadata that a launch reads, while its variant is still open."""

    def load(self, kernel: Any, source: Source, chosen: Built, device: Device, on_miss: OnMiss) -> None:
        """Give the kernel its metadata and its `run`. Under `build_only` that launches nothing."""

    def launchers(
        self, source: Source, artifacts: Sequence[Built], device: Device
    ) -> AbstractContextManager[list[Callable[..., None]]]:
        """Builds that are loaded for a while, each as `launch(x, y, z, stream, *values)`."""


@dataclass(frozen=True, kw_only=True)
class DeviceKind:
    """What is known of a backend before Triton is imported."""

    #: Its value of the `device` setting.
    setting: str
    torch_type: str
    #: Whether driver plugins offer it, and it is taken unasked. If not, the `device` setting must name it.
    automatic: bool
    #: What is wrong with the installed Triton for it, if anything.
    triton_problem: Callable[[], Problem | None]
    #: From the devices and the targets that the config names.
    open: Callable[[Services, Sequence[Device], Sequence[Target]], Backend[Any]]
    #: The settings that only this kind honours, and that must not be passed over in silence.
    own_settings: tuple[str, ...] = ()
    #: The built-in plugins that it brings, by name.
    plugins: Mapping[str, ModuleType] = field(default_factory=dict)
