"""`xpu-core compiler`. The archive is a local stand-in for Debian's, signed with a key that is made here."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from email.utils import formatdate

import pytest

import xpu_core
from l0.harness.machine import current_stack
from support.programs import environment
from support.programs import xpu_core as command
from xpu_core_l0._build import stack
from xpu_core_l0._install import archive

LIBRARIES = "usr/lib/x86_64-linux-gnu"


def run(*words, **options):
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, **options).stdout


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A folder with the keyrings `ours.gpg` and `other.gpg`."""
    if not ((shutil.which("gpg") and shutil.which("apt-get")) or os.environ.get("CI")):
        pytest.skip("needs gpg and apt")
    home = tmp_path_factory.mktemp("gpg")
    for name in ("ours", "other"):
        run("gpg", "--homedir", home, "--batch", "--passphrase", "", "--quick-gen-key", name, "ed25519", "sign")
        (home / f"{name}.gpg").write_bytes(run("gpg", "--homedir", home, "--export", name))
    yield home
    run("gpgconf", "--homedir", home, "--kill", "all")


class Mirror:
    def __init__(self, folder, keys):
        self.folder, self.keys, self.home = folder / "mirror", keys, folder / "home"

    def publish(self, version, ocloc="echo Zebin 20.1.0"):
        index = []
        for name in archive._PACKAGES:
            tree, deb = self.folder / "trees" / version / name, self.folder / f"{name}_{version}-1_amd64.deb"
            control = f"Package: {name}\nVersion: {version}-1\nArchitecture: amd64\nMaintainer: none\nDescription: no\n"
            files = {"DEBIAN/control": control}
            files |= {f"{LIBRARIES}/libigc.so.2": version} if name == archive.COMPILER else {}
            files |= {"usr/bin/ocloc": f"#!/bin/sh\n{ocloc}\n"} if name == "intel-ocloc" else {}
            for path, text in files.items():
                (tree / path).parent.mkdir(parents=True, exist_ok=True, mode=0o755)
                (tree / path).write_text(text)
                (tree / path).chmod(0o755)
            run("dpkg-deb", "--build", tree, deb)
            digest = hashlib.sha256(deb.read_bytes()).hexdigest()
            index.append(f"{control}Filename: {deb.name}\nSize: {deb.stat().st_size}\nSHA256: {digest}\n")
        packages, suite = "\n".join(index).encode(), self.folder / "dists" / archive.SUITE
        (suite / "main/binary-amd64").mkdir(parents=True, exist_ok=True)
        (suite / "main/binary-amd64/Packages").write_bytes(packages)
        release = (
            f"Suite: {archive.SUITE}\nComponents: main\nArchitectures: amd64\nDate: {formatdate(usegmt=True)}\n"
            f"SHA256:\n {hashlib.sha256(packages).hexdigest()} {len(packages)} main/binary-amd64/Packages\n"
        )
        signed = run("gpg", "--homedir", self.keys, "--local-user", "ours", "--clearsign", input=release.encode())
        (suite / "InRelease").write_bytes(signed)

    def arguments(self, key="ours"):
        return ["compiler", "install", "--mirror", f"copy:{self.folder}", "--keyring", self.keys / f"{key}.gpg"]

    def command(self, *arguments, check=True):
        return command(*arguments, check=check, HOME=self.home, XDG_DATA_HOME="")

    def contents(self):
        return sorted(path.name for path in self.home.glob(".local/share/xpu-core/compilers/*") if path.is_dir())


@pytest.fixture
def mirror(tmp_path, keys):
    mirror = Mirror(tmp_path, keys)
    mirror.publish("1.0")
    return mirror


def test_compilers_are_installed_side_by_side_listed_and_removed(mirror):
    first = mirror.command(*mirror.arguments())
    assert "Unpacking libigc2" in first.stderr
    assert "Unpacking" not in mirror.command(*mirror.arguments()).stderr
    mirror.publish("2.0")
    mirror.command(*mirror.arguments())
    assert mirror.contents() == ["1.0-igc1.0", "2.0-igc2.0"]
    outside = [path for path in mirror.home.rglob("*") if path.is_file() and "xpu-core/compilers" not in str(path)]
    assert outside == []
    assert all(name in mirror.command("compiler", "list").stdout for name in mirror.contents())

    for wrong in ((), ("..",), ("system",)):
        refused = mirror.command("compiler", "remove", *wrong, check=False)
        assert (refused.returncode, "1.0-igc1.0, 2.0-igc2.0" in refused.stderr) == (2, True)
    mirror.command("compiler", "remove", "1.0-igc1.0")
    assert mirror.contents() == ["2.0-igc2.0"]
    mirror.command("compiler", "remove")
    assert mirror.contents() == []


@pytest.mark.parametrize("fault", ["another key", "no signature", "changed package", "does not run"])
def test_nothing_is_installed_from_an_archive_that_fails_a_check(mirror, fault):
    if fault == "no signature":
        signed = mirror.folder / "dists" / archive.SUITE / "InRelease"
        signed.with_name("Release").write_text(signed.read_text().split("\n\n")[1].partition("-----")[0])
        signed.unlink()
    elif fault == "changed package":
        (deb,) = mirror.folder.glob("libigc2*.deb")
        deb.write_bytes(deb.read_bytes()[:-1] + b"?")
    elif fault == "does not run":
        mirror.publish("1.1", ocloc="exit 1")
    done = mirror.command(*mirror.arguments("other" if fault == "another key" else "ours"), check=False)
    assert (done.returncode, mirror.contents(), "Traceback" in done.stderr) == (1, [], False)
    assert ("does not work here" if fault == "does not run" else "--mirror") in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_install_leaves_nothing_usable_and_the_next_one_clears_up(mirror, number):
    reached = mirror.folder / "unpacked"
    mirror.publish("1.1", ocloc=f"touch {reached}; sleep 20")
    words = [sys.executable, "-m", "xpu_core", *map(str, mirror.arguments())]
    with subprocess.Popen(
        words, env=environment(HOME=mirror.home, XDG_DATA_HOME=""), start_new_session=True
    ) as process:
        while not reached.exists() and process.poll() is None:
            time.sleep(0.05)
        os.killpg(process.pid, number)
    assert "1.1" not in mirror.command("compiler", "list").stdout
    mirror.publish("1.2")
    mirror.command(*mirror.arguments())
    assert mirror.contents() == ["1.2-igc1.2"]


def test_a_machine_that_cannot_fetch_is_told_what_to_install(mirror, tmp_path, monkeypatch):
    no_apt = command("compiler", "install", check=False, PATH="/nonexistent")
    assert (no_apt.returncode, "Install the packages apt and dpkg" in no_apt.stderr) == (1, True)
    assert "debian-archive-keyring" in command("compiler", "install", "--keyring", tmp_path / "no", check=False).stderr
    not_a_url = [*mirror.arguments()[:3], "copy:/x\nTrusted: yes", *mirror.arguments()[4:]]
    assert "is not a URL" in mirror.command(*not_a_url, check=False).stderr
    monkeypatch.setattr(archive.platform, "freedesktop_os_release", lambda: {"ID": "ubuntu"})
    with pytest.raises(xpu_core.MissingComponentError, match="--mirror URL"):
        archive.machine_mirrors()


@pytest.fixture
def none_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(stack, "_system_folders", tuple)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)


def test_a_target_with_no_compiler_gives_the_command(none_installed, tmp_path):
    with pytest.raises(xpu_core.MissingComponentError, match=r"target bmg.*\n.*Run: xpu-core compiler install"):
        xpu_core.activate(device="cpu", target="bmg", l0={"stack_dir": tmp_path})
    with pytest.raises(xpu_core.ConfigError, match="not a folder"):
        xpu_core.activate(device="cpu", target="pvc", l0={"stack_dir": tmp_path / "absent"})
    with pytest.raises(xpu_core.ConfigError, match=r"l0\.compiler is 1\.0"):
        xpu_core.activate(device="cpu", target="pvc", l0={"compiler": "1.0"})


@pytest.fixture
def too_old(tmp_path):
    """A stand-in for a compiler of 2022: its ocloc knows every GPU, but not the zebin format."""
    root = tmp_path / "too-old"
    for name in (f"{LIBRARIES}/libigc.so.1", "usr/bin/ocloc"):
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text("#!/bin/sh\necho 12.60.7")
        (root / name).chmod(0o755)
    return root


def test_a_compiler_that_is_too_old_gives_the_command(none_installed, too_old):
    with pytest.raises(xpu_core.MissingComponentError, match=r"too old.*xpu-core compiler install"):
        xpu_core.activate(device="cpu", target="pvc", l0={"stack_dir": too_old})


def test_doctor_says_which_compiler_serves_which_target(too_old):
    found = json.loads(command("doctor", "--json", XPU_CORE_L0__STACK_DIR=too_old).stdout)["checks"]
    served = {check["check"]: check["detail"] for check in found if check["status"] == "ok"}
    assert all(current_stack().version() in served[f"target {name}"] for name in ("dg2", "bmg", "arl-h", "cri"))
