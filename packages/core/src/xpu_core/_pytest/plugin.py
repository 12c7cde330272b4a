"""The pytest options. Without one of them, this imports nothing more and does nothing."""

from __future__ import annotations

import pytest

from xpu_core._report.options import OUTPUTS, SETTINGS

#: Each shared option's name under pytest.
_NAMES = {name: f"xpu_{name}" for name in (*SETTINGS, *OUTPUTS)} | {"emulate_xpu": "xpu_emulate"}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("xpu-core", "Triton kernels on Intel GPUs")
    for name, keywords in (SETTINGS | OUTPUTS).items():
        group.addoption(f"--{_NAMES[name].replace('_', '-')}", **keywords)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Activate before conftest files load: they may import kernels, and `triton.autotune` needs a driver then."""
    options = early_config.known_args_namespace
    if any(getattr(options, name, None) is not None for name in _NAMES.values() if name != "xpu_allow_empty"):
        from xpu_core._pytest.session import start

        start(early_config, options, {setting: getattr(options, _NAMES[setting]) for setting in SETTINGS})
