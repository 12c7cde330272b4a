"""The hooks, in the order in which they fire. An implementation declares only the arguments that it uses.

On activation: `xpu_policies`, `xpu_checks`, `xpu_config_sections`, `xpu_devices`, `xpu_target`, `xpu_activate`.
For a `@triton.autotune` kernel whose winner is not known yet: `xpu_rank_configs`.
Once for each kernel: `xpu_select_grf`, whose trial builds call `xpu_rewrite_ir` and `xpu_compile`; `xpu_launch`;
`xpu_disassemble` and `xpu_profile`; `xpu_kernel_ready`.
No hook fires on a later launch. `record` calls `xpu_record`, and `xpu-core doctor --ops` calls `xpu_self_tests`.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from pydantic import BaseModel

    from xpu_core._build.workers.pool import Workers
    from xpu_core._config.model import Config
    from xpu_core._model.configs import Candidate, Rank
    from xpu_core._model.targets import Target
    from xpu_core._model.types import (
        Build,
        Builder,
        Device,
        GrfChoice,
        Kernel,
        Launcher,
        MachineCode,
        NativeCode,
        Program,
        Recording,
        Unavailable,
    )
    from xpu_core._plugins.checks import Check
    from xpu_core._report.model import KernelReport
    from xpu_core._report.profile import Profile

#: pluggy's name for these hooks, and the group of the plugins' entry points.
PROJECT = "xpu_core"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@dataclass(frozen=True)
class Policy:
    """A rule that the `policy` setting can name, and whose decisions are cached.

    `choose` declares any of the arguments of `xpu_select_grf`, and returns a `GrfChoice`. It keeps a mode that
    `kernel.grf_mode` has fixed.
    """

    choose: Callable[..., GrfChoice]
    _: KW_ONLY
    #: If false, it is not asked where the mode is fixed, and Inductor's kernels keep the blocks that Inductor chose.
    varies_warps: bool = True
    #: It calls `build.time`. It is asked at the kernel's first launch, and needs the target to be present.
    timed: bool = False


@dataclass(frozen=True)
class SelfTest:
    """Two functions that compute the same tensor, or tuple of them. `doctor --ops` compares results and gradients.

    `arguments(large)` gives their tensors, on the CPU, with `requires_grad` where a gradient is wanted. Floats are then
    cast to each dtype. `pytorch` must run in float64 on the CPU too, which is the reference.
    """

    ours: Callable[..., Any]
    pytorch: Callable[..., Any]
    arguments: Callable[[bool], Sequence[Any]]
    _: KW_ONLY
    #: On a GPU both are also timed, on `arguments(True)`.
    timed: bool = False


@hookspec
def xpu_policies() -> Mapping[str, Policy]:
    """Add policies, by name. Every plugin is asked, before the config is read.

    A decision is made again when the kernel, the target, a compiler, the plugin's package or its config sections
    change, or the settings `spill_threshold_bytes`, `max_trials` or the kernel's entry. It must depend on nothing else.
    """


@hookspec
def xpu_checks() -> Mapping[str, Check]:
    """Add checks that the `check` setting can name. Every plugin is asked, before the config is read."""


@hookspec
def xpu_config_sections() -> Mapping[str, type[BaseModel]]:
    """Add validated sections to the config, by name. Every plugin is asked, before the config is read.

    Each field needs a default. Users set section `name` in `[tool.xpu-core.name]`, as `XPU_CORE_NAME__FIELD` or with
    `activate(name={...})`. A plugin reads it with `config.section("name", Model)`.
    """


@hookspec
def xpu_devices(config: Config, workers: Workers) -> Sequence[Device | Unavailable]:
    """List the devices that this driver can launch on, and say why any is absent. Every plugin is asked."""


@hookspec(firstresult=True)
def xpu_target(target: Target, config: Config, workers: Workers) -> Target | Unavailable | None:
    """Offer to build for a GPU that the user named, which need not be present.

    Return `target` with `compiler` filled in, less any `features` that this compiler lacks. The first `Target` wins.
    `Unavailable` says what the build would need, and None leaves the question to the next plugin.
    """


@hookspec
def xpu_activate(runtime: Any) -> AbstractContextManager[object] | None:
    """Attach to a `Runtime` that has become active. Every plugin is called, for nested activations too.

    A context manager that is returned is entered at once, and left when the runtime closes.
    """


@hookspec(firstresult=True)
def xpu_rank_configs(
    kernel: Kernel, target: Target, candidates: Sequence[Candidate], timed: bool, config: Config
) -> Sequence[Rank] | None:
    """Order the configs that a `@triton.autotune` kernel has left after pruning, the likeliest winner first.

    If `timed`, all are then built in that order and timed, so answer quickly and build none. Otherwise the first that
    builds is run. Those left out of the answer come last. The first answer wins, and None asks the next plugin.
    """


@hookspec(firstresult=True)
def xpu_select_grf(kernel: Kernel, target: Target, build: Builder, config: Config) -> GrfChoice | None:
    """Choose the register mode, and perhaps warps and sub-group size, of one kernel for one target.

    `build(mode)` makes a trial build and reports its spills. The first answer wins, and None leaves the kernel to the
    next plugin; the named policy is last. No plugin is asked where the config or the kernel fixes the mode.
    """


@hookspec
def xpu_rewrite_ir(ir: str, kernel: Kernel, target: Target, config: Config) -> str | None:
    """Change a kernel's Triton IR, as text, straight after Triton's front end. Return None to leave it as it is.

    Every plugin is called, each with the answer of the one before. It fires on a cache miss only, so the answer may
    depend on nothing but these arguments and the plugin's package. A kernel from a file of IR is not rewritten.
    """


@hookspec(firstresult=True)
def xpu_compile(program: Program, target: Target, mode: str, config: Config, workers: Workers) -> NativeCode | None:
    """Turn SPIR-V, or PTX for CUDA, into native code. It fires on a cache miss only, and from several threads.

    `mode` is `128`, `256`, `512` or `auto`. Run a compiler that can crash through `workers`, and raise `BuildError`
    when it fails. The first answer wins; return None for a target that is not yours.
    """


@hookspec(firstresult=True)
def xpu_disassemble(binary: bytes, config: Config) -> Mapping[str, str] | None:
    """Give the text that Intel's disassembler makes of each kernel in a zebin, by the kernel's name.

    It fires on a cache miss only: for a profile, and where all of a kernel's variants spill. The first answer wins.
    """


@hookspec(firstresult=True)
def xpu_profile(code: MachineCode, config: Config) -> Profile | None:
    """Count a kernel's instructions by source line, and say what is likely to make it slow.

    It fires after `xpu_disassemble`. Raise `FormatError` for code that cannot be read. The first answer wins.
    """


@hookspec(firstresult=True)
def xpu_launch(kernel: Kernel, build: Build, device: Device, config: Config) -> Launcher | None:
    """Load the chosen build and return its launcher. The first answer wins; return None for another's device."""


@hookspec
def xpu_kernel_ready(report: KernelReport) -> None:
    """Observe the decision for one kernel and target, before its first launch. Every plugin is called."""


@hookspec(firstresult=True)
def xpu_record(step: Callable[[], Any], torch_type: str) -> Recording | None:
    """Record the work that `step()` submits to the current device of this type, so that it can be replayed.

    The step has run before, and may be run again. Raise `LaunchError`, with a clause that says why, if it cannot
    be recorded. The first answer wins.
    """


@hookspec
def xpu_self_tests() -> Mapping[str, SelfTest | Unavailable]:
    """Add tests to `xpu-core doctor --ops`, by name. Every plugin is asked, while a runtime is active."""
