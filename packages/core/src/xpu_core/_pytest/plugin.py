"""The pytest options. Without one of them, this imports nothing more and does nothing."""

from __future__ import annotations

from pathlib import Path

import pytest

from xpu_core._report.options import (
    ALLOW_EMPTY_HELP,
    AUTOTUNE_HELP,
    BUILD_ONLY_HELP,
    CHECK_HELP,
    EMULATE_HELP,
    FAIL_ON_HELP,
    PROFILE_HELP,
    byte_count,
    finding_kinds,
)

#: The options that stand for a `Config` field.
_SETTINGS = {
    "xpu_target": "target",
    "xpu_policy": "policy",
    "xpu_check": "check",
    "xpu_emulate": "emulate_xpu",
    "xpu_autotune": "autotune",
    "xpu_build_only": "build_only",
    "xpu_profile": "profile",
}
_OPTIONS = (*_SETTINGS, "xpu_max_spill", "xpu_baseline", "xpu_fail_on", "xpu_report")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("xpu-core", "Triton kernels on Intel GPUs").addoption
    add("--xpu-target", action="append", metavar="GPU", help="build kernels for this GPU, such as pvc; repeatable")
    add("--xpu-policy", metavar="NAME", help="spill, fit, measure or a plugin's")
    add("--xpu-check", action="append", metavar="LIST", help=CHECK_HELP)
    add("--xpu-emulate", action="store_true", default=None, help=EMULATE_HELP)
    add("--xpu-autotune", metavar="first|all", help=AUTOTUNE_HELP)
    add("--xpu-build-only", action="store_true", default=None, help=BUILD_ONLY_HELP)
    add("--xpu-profile", action="store_true", default=None, help=PROFILE_HELP)
    add("--xpu-fail-on", type=finding_kinds, action="extend", metavar="KINDS", help=FAIL_ON_HELP)
    add("--xpu-max-spill", type=byte_count, metavar="BYTES", help="fail a test whose kernel spills more")
    add("--xpu-baseline", type=Path, metavar="FILE", help="fail a test whose kernel is worse than in this JSON report")
    add("--xpu-allow-empty", action="store_true", help=ALLOW_EMPTY_HELP)
    add("--xpu-report", type=Path, action="append", metavar="FILE", help="write a .json or .html report")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Activate before conftest files load: they may import kernels, and `triton.autotune` needs a driver then."""
    options = early_config.known_args_namespace
    if any(getattr(options, name, None) is not None for name in _OPTIONS):
        from xpu_core._pytest.session import start

        start(early_config, options, {setting: getattr(options, name) for name, setting in _SETTINGS.items()})
