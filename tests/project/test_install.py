"""Installing as a user does, into a clean environment outside the checkout. Each test leaves it whole again."""

import json
import re
import subprocess
import sys
import venv
import zipfile

import pytest

import xpu_core
from support.programs import ROOT, python

NAMES = ("xpu-core", "xpu-core-driver-cpu", "xpu-core-driver-l0", "xpu-core-inductor", "xpu-core-kernels")
TORCH = re.search(r"torch==\S+", (ROOT / "requirements" / "stack.txt").read_text())[0]
#: PyPI lacks the Triton that goes with PyTorch, so this ends with its beta.
FIX = ("doctor", "--fix", "--index-url", "https://pypi.org/simple")
DEMO_PASSED = "our fused rms_norm, 8192 columns, forward and backward: equals PyTorch"


class Clean:
    def __init__(self, folder, dist):
        self.folder, self.dist = folder, dist
        venv.create(folder / "env", with_pip=True)

    def python(self, *arguments, check=True):
        interpreter = self.folder / "env" / "bin" / "python"
        return python(*arguments, interpreter=interpreter, cwd=self.folder, check=check, PYTHONPATH="")

    def command(self, *arguments, check=True):
        return self.python(self.folder / "env" / "bin" / "xpu-core", *arguments, check=check)

    def install(self, *requirements):
        self.python("-m", "pip", "install", "--no-compile", "--find-links", self.dist, *requirements)

    def keep_only(self, *names):
        self.python("-m", "pip", "uninstall", "--yes", *NAMES)
        if names:
            self.install("--no-index", *names)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    python(ROOT / "tools" / "build_dist.py", folder)
    return folder


@pytest.fixture(scope="module")
def clean(tmp_path_factory, dist):
    clean = Clean(tmp_path_factory.mktemp("clean"), dist)
    clean.install(TORCH, "xpu-core[driver,kernels]")
    assert not any(clean.folder.glob("env/lib/*/site-packages/*triton_xpu*"))  # it could overwrite another Triton
    clean.command(*FIX)
    yield clean
    subprocess.run(["rm", "-rf", clean.folder], check=True)  # gigabytes, which pytest would keep


def test_each_package_has_an_sdist_and_a_typed_wheel_that_needs_no_triton(dist):
    assert len(list(dist.glob("*.tar.gz"))) == len(list(dist.glob("*.whl"))) == len(NAMES)
    for wheel in dist.glob("*.whl"):
        with zipfile.ZipFile(wheel) as files:
            names = files.namelist()
            metadata = files.read(next(name for name in names if name.endswith("METADATA"))).decode()
        assert {"py.typed", "LICENSE"} <= {name.rpartition("/")[2] for name in names}
        assert not re.search(r"^Requires-Dist: \S*triton", metadata, re.MULTILINE)
        pins = re.findall(r"^(?:Version: |Requires-Dist: xpu-core[\w-]*=*)([\w.]*)", metadata, re.MULTILINE)
        assert len(pins) > 1
        assert set(pins) == {xpu_core.__version__}


def test_the_wheels_run_the_demo(clean):
    assert DEMO_PASSED in clean.command("demo").stdout


@pytest.mark.slow
def test_stock_triton_over_intels_gives_one_clear_message_and_doctor_repairs_it(clean):
    clean.install("--no-deps", "triton==3.6.0")
    refused = clean.command("demo", check=False)
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (1, "", 1)
    assert "triton-xpu 3.3.0b1 and triton 3.6.0 are both installed" in refused.stderr
    assert "xpu-core doctor --fix" in refused.stderr

    repaired = clean.command(*FIX, "--json")
    announcement = repaired.stderr.partition("Found existing installation")[0]
    assert "pip uninstall --yes triton-xpu triton" in announcement
    assert "pip install --no-deps --force-reinstall 'triton-xpu>=3.3.0b1'" in announcement
    assert json.loads(repaired.stdout)["ok"]


LAUNCH = "import torch, xpu_core_kernels as k; print(k.softmax(torch.zeros(1, 2)).tolist())"
COMPILE = "import torch; torch.compile(lambda x: x + 1, backend='xpu_core')(torch.ones(2))"


@pytest.mark.parametrize(
    ("package", "arguments", "expected"),
    [
        ("xpu-core", ["-m", "xpu_core", "demo"], 'pip install "xpu-core[driver]"'),
        ("xpu-core-driver-cpu", ["-m", "xpu_core", "demo"], "whole_row_norm, 8192 columns: equals PyTorch"),
        ("xpu-core-driver-l0", ["-m", "xpu_core", "demo"], 'pip install "xpu-core[driver]"'),
        ("xpu-core-kernels", ["-c", LAUNCH], 'pip install "xpu-core[driver]"'),
        ("xpu-core-inductor", ["-c", COMPILE], 'pip install "xpu-core[driver]"'),
    ],
    ids=NAMES,
)
def test_a_package_alone_with_core_works_or_names_the_missing_extra(clean, package, arguments, expected):
    clean.keep_only(package)
    try:
        done = clean.python(*arguments, check=False)
    finally:
        clean.install("--no-index", "xpu-core[driver,kernels]")
    assert expected in done.stdout + done.stderr
    assert "ImportError" not in done.stderr


def test_without_triton_the_fused_ops_name_the_step_that_brings_it(clean):
    clean.python("-m", "pip", "uninstall", "--yes", "triton-xpu")
    try:
        done = clean.python("-c", LAUNCH, check=False)
    finally:
        clean.install("--no-deps", "triton-xpu==3.3.0b1")
    assert done.stderr.splitlines()[-1].endswith("Run: xpu-core doctor --fix")


@pytest.mark.slow
def test_the_readmes_install_from_a_git_url_runs_the_demo(clean):
    (recipe,) = re.findall(r"```sh\n(pip install .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    clean.python("-m", "pip", "uninstall", "--yes", "triton-xpu", *NAMES)
    activate = f". env/bin/activate; URL={ROOT.as_uri()}"
    subprocess.run(["bash", "-ec", f"{activate}; {recipe}"], cwd=clean.folder, check=True, stdout=sys.stderr)
    clean.command(*FIX)  # the README's recipe is for PyTorch's xpu build, which brings Triton
    assert DEMO_PASSED in clean.command("demo").stdout
    assert clean.python("-c", LAUNCH).stdout == "[[0.5, 0.5]]\n"
