"""What is said about each state of the `triton` folder. The real clash is reproduced with the install tests."""

import re

import pytest

from support.programs import python

REPORT = "from xpu_core._triton.installation import intel_triton_problem as problem; print(problem())"


@pytest.mark.parametrize(
    ("distributions", "has_intel_backend", "expected"),
    [
        (["pytorch_triton_xpu-3.5.0"], True, "None"),
        (["triton-3.6.0"], True, "None"),  # Intel's, built from source
        (["triton-3.6.0"], False, "(triton 3.6.0) has no Intel backend"),
        (["pytorch_triton_xpu-3.5.0", "triton-3.6.0"], True, "pytorch-triton-xpu 3.5.0 and triton 3.6.0 are both"),
        (["pytorch_triton_xpu-3.5.0", "triton-3.6.0"], False, "--force-reinstall pytorch-triton-xpu==3.5.0"),
        (["triton_xpu-3.7.2", "triton_windows-3.6.0"], True, "--force-reinstall triton-xpu==3.7.2"),
        (["triton_xpu-3.7.2"], False, "has lost files"),
    ],
)
def test_each_state(tmp_path, distributions, has_intel_backend, expected):
    lay_out(tmp_path, distributions, has_intel_backend)
    assert expected in python("-c", REPORT, PYTHONPATH=tmp_path).stdout


@pytest.mark.parametrize(
    ("distributions", "commands"),
    [
        (["triton-3.6.0"], []),
        (
            ["triton_xpu-3.3.0b1", "triton-3.6.0"],
            [
                "install --dry-run --no-deps --force-reinstall triton==3.6.0",
                "uninstall --yes triton-xpu triton",
                "install --no-deps --force-reinstall triton==3.6.0",
            ],
        ),
    ],
)
def test_where_cuda_works_the_repair_keeps_stock_triton(tmp_path, distributions, commands):
    lay_out(tmp_path, distributions, False)
    (tmp_path / "torch.py").write_text("class cuda:\n    is_available = lambda: True")  # a stand-in, as is pip
    (tmp_path / "pip.py").write_text("import sys; print('pip ran:', *sys.argv[1:])")
    done = python("-m", "xpu_core", "doctor", "--fix", check=False, PYTHONPATH=tmp_path, XPU_CORE_DISABLE_PLUGINS="l0")
    assert re.findall("pip ran: (.*)", done.stderr) == commands
    assert "CUDA works here" in done.stderr


def lay_out(tmp_path, distributions, has_intel_backend):
    backend = tmp_path / "triton" / "backends" / ("intel" if has_intel_backend else "nvidia")
    backend.mkdir(parents=True)
    (backend / "compiler.py").touch()
    (tmp_path / "triton" / "__init__.py").touch()
    for distribution in distributions:
        name, version = distribution.split("-")
        (tmp_path / f"{distribution}.dist-info").mkdir()
        (tmp_path / f"{distribution}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}")
