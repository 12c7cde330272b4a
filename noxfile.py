"""Run with ./nox, which brings nox itself. The sessions share one environment, .nox/env, and set it up as needed."""

import os
import shutil
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent / "tools"))
from environment import PACKAGES, Environment, has_cpp_compiler

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "tests"]

PYTEST = ("-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile", "--durations=10")
NEED_THE_SHIMS = ("tests/l0", "tests/inductor/test_xpu.py", "tests/project/test_install.py")
OTHER_TORCHES = ("2.9.1", "2.14.1", "2.16.0")
#: Those of their tests that turn out to need it are skipped.
NEED_NO_INTEL_TRITON = (
    "tests/core/_build/test_keys.py",
    "tests/core/_build/test_workers.py",
    "tests/core/_cli/test_messages.py",
    "tests/core/_cli/test_repair.py",
    "tests/core/_config",
    "tests/core/_formats",
    "tests/core/_plugins",
    "tests/core/_triton/test_triton_installation.py",
    "tests/project/test_architecture.py",
    "tests/ops/_hf/test_recognition.py",
    "tests/ops/_hf/test_patch.py",
    "tests/ops/_hf/test_saved_models.py",
    "tests/ops/_lib/test_refusals.py",
    "tests/ops/_ops/test_modules.py",
)
#: Between them, these reach each dependency.
AT_LOWEST_VERSIONS = (
    "tests/core/_cli/test_cli.py",
    "tests/core/_config",
    "tests/core/_formats",
    "tests/core/_plugins",
    "tests/l0/_profile/test_lines.py",
    "tests/core/_report/test_reports.py",
    "tests/core/_select/test_tuning_files.py",
    "tests/cpu/test_asserts.py",
    "tests/cpu/test_wrong_launches.py",
    "tests/emulation/test_device_rules.py",
    "tests/inductor/test_isolation.py",
    "tests/ops/_lib/test_launches.py",
    "tests/ops/_lib/test_refusals.py",
)
BENCHMARKS = {
    "driver": "benchmarks/driver/run.py",
    "inductor": "benchmarks/inductor/run.py",
    "builds": "benchmarks/builds/run.py",
    "spills": "benchmarks/spills/liger.py",
    "scaling": "benchmarks/scaling.py",
    "cpu": "benchmarks/cpu_device.py",
    "checks": "benchmarks/checks.py",
    "profiles": "benchmarks/profiles/cost.py",
}


def tools() -> Environment:
    return Environment("env").for_running().for_checking()


def borrowing(interpreter: str) -> Environment:
    return Environment.borrowing(interpreter).with_compiler().for_checking()


@nox.session
def demo(session):
    """Set everything up and run the demo."""
    session.run(Environment("env").for_running().python, "-m", "xpu_core", "demo")


@nox.session
def tests(session):
    """Run the tests. Arguments after -- go to pytest."""
    run_tests(session)


@nox.session
def full(session):
    """Run the tests, the slow ones too."""
    run_tests(session, "--slow")


def run_tests(session, *arguments):
    environment = tools()
    if has_cpp_compiler() or os.environ.get("CI"):
        environment.with_sycl()
    else:
        session.warn(f"There is no C++ compiler, so these tests are left out: {', '.join(NEED_THE_SHIMS)}")
        arguments += tuple(f"--ignore={path}" for path in NEED_THE_SHIMS)
    session.run(environment.python, *PYTEST, *arguments, *session.posargs)


@nox.session
def lint(session):
    """Run ruff on all code, and check the packages' imports against the contracts in pyproject.toml."""
    python = tools().python
    session.run(str(Path(python).with_name("lint-imports")), "--no-cache", external=True)
    session.run(python, "-m", "ruff", "check")
    session.run(python, "-m", "ruff", "format", "--check")


@nox.session
def types(session):
    """Run strict mypy on the packages' source."""
    session.run(tools().python, "-m", "mypy", *(str(package / "src") for package in PACKAGES))


@nox.session
def compat(session):
    """Run the adapters' tests on other versions of Triton and PyTorch.

    After `--`: `triton` or `torch`, and perhaps which; or `--python INTERPRETER` for its own, and pytest's arguments.
    """
    half, *which = session.posargs or [None]
    if half == "--python" and which:
        session.run(borrowing(which[0]).with_sycl().python, "tests/compat/run.py", "--own", *which[1:])
        return
    if half not in (None, "triton", "torch"):
        session.error("Give triton, torch or --python INTERPRETER")
    if half != "torch":
        session.run(tools().with_sycl().python, "tests/compat/run.py", *which)
    for version in (which or OTHER_TORCHES) if half != "triton" else ():
        environment = Environment(f"torch-{version}").for_running(torch=f"torch=={version}").for_checking().with_sycl()
        session.run(environment.python, *PYTEST, "tests/inductor", "tests/emulation/test_device_rules.py")


@nox.session
def pythons(session):
    """Run the tests that need no Intel Triton on python3.13 and python3.14, or on the interpreters after `--`."""
    for interpreter in session.posargs or ("python3.13", "python3.14"):
        python = Environment(Path(interpreter).name, found(session, interpreter)).for_another_python().python
        session.run(python, *PYTEST, "--without-intel-triton", *NEED_NO_INTEL_TRITON)
        session.run(python, "tests/compat/run.py", "--own")


@nox.session
def lowest(session):
    """Run tests on python3.10, or the interpreter after `--`, with the lowest versions that our packages admit."""
    (interpreter,) = session.posargs or ["python3.10"]
    python = Environment("lowest", found(session, interpreter)).at_lowest_versions().python
    session.run(python, "-m", "pytest", *AT_LOWEST_VERSIONS)


def found(session, interpreter: str) -> str:
    return shutil.which(interpreter) or session.error(f"There is no {interpreter}. Name an interpreter after --")


@nox.session
def bench(session):
    """Run the benchmarks that need no GPU, or `-- NAME [ARGUMENTS]` for one of those in BENCHMARKS.

    `-- --python INTERPRETER` before those takes that interpreter's Triton and PyTorch.
    """
    borrowed = session.posargs[1:2] if session.posargs[:1] == ["--python"] else []
    name, *arguments = session.posargs[2 * len(borrowed) :] or [None]
    if name and name not in BENCHMARKS:
        session.error(f"Choose from {', '.join(BENCHMARKS)}")
    python = (borrowing(*borrowed) if borrowed else tools()).with_sycl().python
    for script in [BENCHMARKS[name]] if name else BENCHMARKS.values():
        session.run(python, script, *arguments)


@nox.session
def dist(session):
    """Build wheels and sdists of all packages into dist/."""
    session.run(tools().with_sycl().python, "tools/build_dist.py", "dist")


@nox.session
def hardware(session):
    """Run tests and benchmarks on an Intel GPU, with the caller's PyTorch and Triton, into xpu-core-hardware.txt."""
    environment = Environment.borrowing(os.environ.get("CALLING_PYTHON", sys.executable)).for_checking()
    environment.pip("install", "matplotlib")
    python = environment.python
    session.run(python, "tools/hardware_report.py", "xpu-core-hardware.txt", *session.posargs)
