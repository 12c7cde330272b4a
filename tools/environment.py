"""The environment that the nox sessions share. Each step of its set-up runs once, and again if its inputs change."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "packages" / name for name in ("core", "driver-cpu", "driver-l0", "inductor-glue", "kernels")]
REQUIREMENTS = ROOT / "requirements"
_DRIVER = ROOT / "packages" / "driver-l0"
_EDITABLE = [f"--editable={package}" for package in PACKAGES]


class Environment:
    def __init__(self, name: str, interpreter: str = sys.executable) -> None:
        self.prefix = ROOT / ".nox" / name
        self.python = str(self.prefix / "bin" / "python")
        if not (self.prefix / "bin" / "pip").exists():
            subprocess.run([interpreter, "-m", "venv", "--clear", self.prefix], check=True)

    @classmethod
    def borrowing(cls, interpreter: str) -> Environment:
        """Our packages, in an environment that looks through to another's PyTorch and Triton and leaves it as it is."""
        where = "import sys; print(sys.prefix, *filter(None, sys.path), sep='\\n')"
        try:
            prefix, *paths = subprocess.check_output([interpreter, "-c", where], text=True).splitlines()
            standard = subprocess.check_output([interpreter, "-I", "-S", "-c", where], text=True).splitlines()
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"{interpreter} is not a Python interpreter that runs: {error}")
        paths = [path for path in paths if path not in standard]  # pip hides a .pth file's paths from its builds
        environment = cls(f"borrowed-{hashlib.sha256(prefix.encode()).hexdigest()[:8]}", interpreter)
        (next(environment.prefix.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join([*paths, ""]))
        environment.step("packages", _package_files(), lambda: environment.pip("install", *_EDITABLE))
        return environment

    def pip(self, *arguments: object, **variables: str) -> None:
        command = [self.python, "-m", "pip", "--quiet", "--disable-pip-version-check", *map(str, arguments)]
        subprocess.run(command, check=True, env=os.environ | variables)

    def step(self, name: str, inputs: Iterable[Path], action: Callable[[], object]) -> None:
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
        stamp = self.prefix / f"{name}.done"
        if not stamp.exists() or stamp.read_text() != digest:
            print(f"Setting up {name} in {self.prefix.relative_to(ROOT)}", flush=True)
            action()
            stamp.write_text(digest)

    def for_running(self, *, torch: str | None = None) -> Environment:
        """Our packages, PyTorch, Intel's Triton, and Intel's GPU compiler where it can be had."""
        if sys.version_info >= (3, 13):
            sys.exit("PyPI has Intel's Triton for Python 3.10 to 3.12 only. Install one, then delete .tools and .nox")
        lists = [REQUIREMENTS / "stack.txt", REQUIREMENTS / "triton.txt"]
        self.step("packages", [*lists, *_package_files()], lambda: self._install_stack(torch))
        return self.with_compiler()

    def for_another_python(self) -> Environment:
        """Our packages and the tools, with the stock Triton that PyTorch brings."""
        pins = [pin for pin in _lines("stack.txt") if pin.startswith("torch==")]
        self.step(
            "packages", [REQUIREMENTS / "stack.txt", *_package_files()], lambda: self.pip("install", *pins, *_EDITABLE)
        )
        return self.for_checking()

    def at_lowest_versions(self) -> Environment:
        """Each dependency of our packages at the lowest version that they admit, and the few tools that allow that."""

        def install() -> None:
            projects = "".join((package / "pyproject.toml").read_text() for package in PACKAGES)
            needs = re.findall(
                r'"([\w-]+)>=([\d.]+)', "".join(re.findall(r"^dependencies = .*?\]$", projects, re.M | re.S))
            )
            lowest = sorted(needs, key=lambda need: [int(number) for number in need[1].split(".")])
            pins = [f"{name}=={version}" for name, version in dict(lowest).items()]  # of two, the higher holds
            self.pip("install", *pins, *_EDITABLE, "hypothesis", "ipython", "pytest", "pytest-timeout")
            self._install_intels_triton()

        self.step("packages", [REQUIREMENTS / "triton.txt", *_package_files()], install)
        return self.with_compiler()

    def with_compiler(self) -> Environment:
        """Intel's current compiler, in the user's own folder for it, unless one is there."""
        has_one = "from xpu_core_l0._build.stack import installed; raise SystemExit(not installed())"
        commands = (["-c", has_one], ["-m", "xpu_core", "compiler", "install"])
        if all(subprocess.run([self.python, *command], check=False).returncode for command in commands):
            print("Going on without Intel's current compiler.", flush=True)
        return self

    def for_checking(self) -> Environment:
        """The tools and the peers as well."""

        def install() -> None:
            self.pip("install", "-r", REQUIREMENTS / "tools.txt")
            self.pip("install", "--no-deps", "-r", REQUIREMENTS / "peers.txt")

        self.step("tools", [REQUIREMENTS / "tools.txt", REQUIREMENTS / "peers.txt"], install)
        return self

    def with_sycl(self) -> Environment:
        """Both major versions of the SYCL runtime, and the shims for them. This needs a C++ compiler."""

        def install() -> None:
            subprocess.run([self.python, ROOT / "tools" / "sycl_stack.py", self.prefix], check=True)
            self.pip("install", "--no-deps", "--force-reinstall", "-e", _DRIVER, XPU_L0_REQUIRE_NATIVE="1")

        self.step("SYCL", [ROOT / "tools" / "sycl_stack.py", *_package_files()], install)
        return self

    def _install_stack(self, torch: str | None) -> None:
        pins = [torch if torch and pin.startswith("torch==") else pin for pin in _lines("stack.txt")]
        self.pip("install", *pins, *_EDITABLE)
        self._install_intels_triton()

    def _install_intels_triton(self) -> None:
        # PyTorch's CUDA build brings stock Triton, which writes the same folder as Intel's.
        if any(self.prefix.glob("lib/*/site-packages/triton-*.dist-info")):
            self.pip("uninstall", "--yes", "triton", "triton-xpu")
        self.pip("install", "--no-deps", "-r", REQUIREMENTS / "triton.txt")


def has_cpp_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "c++").split()[0]) is not None


def _lines(name: str) -> list[str]:
    return [line for line in (REQUIREMENTS / name).read_text().splitlines() if not line.startswith("#")]


def _package_files() -> list[Path]:
    version = ROOT / "packages/core/src/xpu_core/__init__.py"
    native = sorted(_DRIVER.glob("src/*/_host/*.[ch]*"))
    return [version, *(package / "pyproject.toml" for package in PACKAGES), *native]
