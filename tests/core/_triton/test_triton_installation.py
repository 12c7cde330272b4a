"""What is said about each state of the `triton` folder. The real clash is reproduced with the install tests."""

import os
import re

import pytest

from support.programs import python
from xpu_core._triton.pairing import paired

REPORT = "from xpu_core._triton.installation import intel_triton_problem as problem; print(problem())"


@pytest.mark.parametrize(
    ("distributions", "has_intel_backend", "expected"),
    [
        (["pytorch_triton_xpu-3.5.0"], True, "None"),
        (["triton-3.6.0"], True, "None"),  # Intel's, built from source
        (["triton-3.6.0"], False, "(triton 3.6.0) has no Intel backend"),
        (["pytorch_triton_xpu-3.5.0", "triton-3.6.0"], True, "pytorch-triton-xpu 3.5.0 and triton 3.6.0 are both"),
        (["pytorch_triton_xpu-3.5.0", "triton-3.6.0"], False, "uninstall --yes pytorch-triton-xpu triton &&"),
        (["triton_xpu-9.1.0", "triton_windows-3.6.0"], True, "--force-reinstall triton-xpu==9.1.0"),
        (["triton_xpu-3.7.2", "triton_cpu-3.6.0"], True, "triton-xpu 3.7.2 and triton-cpu 3.6.0 are both"),
        (["triton_xpu-3.7.2"], False, "has lost files"),
        (["triton_xpu-3.3.0b1"], True, "None"),
        (["triton_xpu-3.2.0b1"], True, "triton-xpu 3.2.0b1 is too old: xpu-core needs Triton 3.3 or later"),
    ],
)
def test_each_state(tmp_path, distributions, has_intel_backend, expected):
    lay_out(tmp_path, distributions, has_intel_backend)
    assert expected in python("-c", REPORT, PYTHONPATH=before_ours(tmp_path)).stdout


@pytest.mark.parametrize(
    ("distribution", "record"),
    [
        ("triton-3.7.2", "triton-3.7.2.dist-info/METADATA,,\n"),
        ("triton-3.7.2+xpu", None),
        ("triton_kernels-1.0", "triton_kernels/__init__.py,,\n"),
        ("triton_npu-1.0", "triton/backends/npu/compiler.py,,\n"),
    ],
)
def test_a_distribution_that_has_none_of_tritons_files_is_no_clash_and_is_never_removed(tmp_path, distribution, record):
    lay_out(tmp_path, ["triton_xpu-3.7.2", distribution], True)
    listing = tmp_path / f"{distribution}.dist-info" / "RECORD"
    listing.write_text(record) if record else listing.unlink()
    assert python("-c", REPORT, PYTHONPATH=before_ours(tmp_path)).stdout == "None\n"
    (tmp_path / "triton/backends/intel/compiler.py").unlink()
    assert "uninstall --yes triton-xpu &&" in python("-c", REPORT, PYTHONPATH=before_ours(tmp_path)).stdout


@pytest.mark.parametrize(
    ("torch", "requires", "expected"),
    [
        ("2.13.0+cpu", "", "triton-xpu==3.7.2"),
        ("2.6.0+xpu", "pytorch-triton-xpu==3.2.0", "pytorch-triton-xpu==3.3.0"),
        ("2.7.0", "triton==3.3.0", "pytorch-triton-xpu==3.3.0"),
        ("2.9.1+cu128", "triton==3.5.1", "pytorch-triton-xpu==3.5.0"),
        ("2.13.1+xpu", "triton_xpu (==3.7.3) ; python_version < '3.15'", "triton-xpu==3.7.3"),
        ("2.15.0.dev20260901+xpu", "triton-xpu==3.8.0+git1e2d42a0", "triton-xpu==3.8.0+git1e2d42a0"),
        ("2.30.0", "triton~=3.20.1", "triton-xpu==3.20.*"),
        ("2.30.0+cpu", "", "triton-xpu>=3.7.2"),
    ],
)
def test_the_triton_that_goes_with_each_pytorch(tmp_path, monkeypatch, torch, requires, expected):
    (tmp_path / "torch-1.dist-info").mkdir()
    metadata = f"Name: torch\nVersion: {torch}\nRequires-Dist: {requires or 'sympy'}\n"
    (tmp_path / "torch-1.dist-info" / "METADATA").write_text(metadata)
    monkeypatch.syspath_prepend(tmp_path)
    assert paired() == (expected, f"https://download.pytorch.org/whl/{'nightly/' * ('dev' in torch)}xpu")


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
    fix = ("doctor", "--fix", "--index-url", "http://127.0.0.1:9")
    done = python("-m", "xpu_core", *fix, check=False, PYTHONPATH=before_ours(tmp_path), XPU_CORE_DISABLE_PLUGINS="l0")
    assert re.findall("pip ran: (.*)", done.stderr) == commands
    assert "CUDA works here" in done.stderr


def before_ours(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def lay_out(tmp_path, distributions, has_intel_backend):
    backend = tmp_path / "triton" / "backends" / ("intel" if has_intel_backend else "nvidia")
    backend.mkdir(parents=True)
    (backend / "compiler.py").touch()
    (tmp_path / "triton" / "__init__.py").touch()
    for distribution in distributions:
        name, version = distribution.split("-")
        (tmp_path / f"{distribution}.dist-info").mkdir()
        (tmp_path / f"{distribution}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}")
        (tmp_path / f"{distribution}.dist-info" / "RECORD").write_text("triton/__init__.py,,\n")
