"""`doctor --fix`, with real installers and indexes on the loopback. The wheels there only stand for Tritons."""

import functools
import http.server
import os
import subprocess
import sys
import sysconfig
import threading
import zipfile
from pathlib import Path

import pytest

import xpu_core
from support.programs import python, uv

slow = pytest.mark.slow


def wheel(folder, name, version, *files):
    stem = f"{name.replace('-', '_')}-{version}"
    content = dict.fromkeys(files, "") | {
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    content[f"{stem}.dist-info/RECORD"] = "".join(f"{file},,\n" for file in [*content, f"{stem}.dist-info/RECORD"])
    (folder / name).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / name / f"{stem}-py3-none-any.whl", "w") as archive:
        for file, text in content.items():
            archive.writestr(file, text)
    return path


def intels(folder, version, name="triton-xpu"):
    return wheel(folder, name, version, "triton/__init__.py", "triton/backends/intel/compiler.py")


@pytest.fixture(scope="module")
def indexes(tmp_path_factory):
    root = tmp_path_factory.mktemp("indexes")
    intels(root / "pypi", "3.3.0b1")
    intels(root / "xpu", "3.5.0", "pytorch-triton-xpu")
    for version in ("3.7.0", "3.7.2", "3.8.0"):
        intels(root / "xpu", version)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


class Environment:
    """It has all that ours has, except PyTorch, Triton and xpu-core's plugins."""

    def __init__(self, folder, indexes, torch, installer="pip"):
        self.folder, self.indexes = folder, indexes
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        self.site, borrowed = next(folder.glob("lib/*/site-packages")), folder / "borrowed"
        borrowed.mkdir()
        left_out = ("torch", "triton", "xpu_core", *(["pip"] if installer == "uv" else []))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if not entry.name.startswith(left_out):
                (borrowed / entry.name).symlink_to(entry)
        (self.site / "borrowed.pth").write_text(f"{borrowed}\n{Path(xpu_core.__file__).parents[1]}\n")
        self.unpack(wheel(folder, "torch", torch))
        self.path = Path(uv()).parent if installer == "uv" else os.devnull

    def unpack(self, *wheels):
        for path in wheels:
            with zipfile.ZipFile(path) as archive:
                archive.extractall(self.site)

    def fix(self, index):
        """What it says, and the Tritons afterwards."""
        pypi = f"http://{self.indexes}/pypi"
        variables = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": pypi, "PIP_EXTRA_INDEX_URL": "", "PYTHONPATH": ""}
        variables |= {"UV_INDEX_URL": pypi, "UV_NO_CONFIG": 1, "UV_NO_CACHE": 1, "PATH": self.path}
        command = ("-m", "xpu_core", "doctor", "--fix", "--index-url", f"http://me:secret@{self.indexes}/{index}")
        done = python(*command, interpreter=self.folder / "bin/python", check=False, **variables)
        assert "secret" not in done.stderr
        return done.stderr, sorted(path.stem for path in self.site.glob("*triton*.dist-info"))


@pytest.mark.parametrize("installer", ["pip", pytest.param("uv", marks=slow)])
def test_it_takes_pypis_beta_only_while_the_paired_triton_cannot_be_had(tmp_path, indexes, installer):
    environment = Environment(tmp_path, indexes, "2.13.0+cpu", installer)
    said, tritons = environment.fix("nowhere")
    assert (tritons, "Trying PyPI instead" in said) == (["triton_xpu-3.3.0b1"], True)
    said, tritons = environment.fix("nowhere")
    assert (tritons, "The installed Triton stays" in said) == (["triton_xpu-3.3.0b1"], True)
    said, tritons = environment.fix("xpu")
    assert (tritons, "PyPI" in said) == (["triton_xpu-3.7.2"], False)
    assert environment.fix("xpu") == ("", ["triton_xpu-3.7.2"])


@slow
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_clash_ends_with_the_paired_triton_alone(tmp_path, indexes, installer):
    environment = Environment(tmp_path, indexes, "2.9.1", installer)
    environment.unpack(intels(tmp_path, "3.3.0b1"), wheel(tmp_path, "triton", "3.5.1", "triton/__init__.py"))
    assert environment.fix("xpu")[1] == ["pytorch_triton_xpu-3.5.0"]
    assert (environment.site / "triton/backends/intel/compiler.py").exists()


def test_a_newer_triton_and_one_that_is_only_metadata_are_left_alone(tmp_path, indexes):
    environment = Environment(tmp_path, indexes, "2.13.0+cpu")
    environment.unpack(intels(tmp_path, "3.8.0"), wheel(tmp_path, "triton", "3.8.0"))
    assert environment.fix("xpu") == ("", ["triton-3.8.0", "triton_xpu-3.8.0"])
