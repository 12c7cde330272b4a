"""Downloads packages from Debian's archive, with an apt whose state is all in a scratch folder.

apt checks the archive's signature and each package's hash, and uses the machine's proxies and credentials.
"""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from xpu_core import ConfigError, MissingComponentError

#: Debian's stable releases have no current compute runtime.
SUITE = "testing"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
RUNTIME, COMPILER = "libze-intel-gpu1", "libigc2"
#: apt adds their dependencies. The compiler's two libraries are listed because the driver loads them without declaring
#: it.
_PACKAGES = (RUNTIME, COMPILER, "libigdfcl2", "intel-ocloc", "libze1", "libze-dev")
_OWN_PACKAGES = "or install your distribution's packages of Intel's compute runtime, with Level Zero and ocloc"
#: Clear the machine's apt hooks, which would change system files, and any setting that turns off signature checks.
_SETTINGS = """
#clear APT::Update::Pre-Invoke; #clear APT::Update::Post-Invoke; #clear APT::Update::Post-Invoke-Success;
#clear APT::Architectures; #clear APT::Default-Release; #clear APT::Install::Pre-Invoke; #clear AptCli::Hooks;
APT::Architecture "amd64"; APT::Get::AllowUnauthenticated "false"; APT::Update::Error-Mode "any";
Acquire { AllowInsecureRepositories "false"; AllowWeakRepositories "false"; Languages "none"; Retries "2"; };
Debug::NoLocking "true";
""".replace("; #", ";\n#")
_APT_PATHS = {
    "Etc::SourceList": "none",
    "Etc::SourceParts": "sources",
    "Etc::Preferences": "none",
    "Etc::PreferencesParts": "nothing",
    "State": ".",
    "State::Lists": "lists",
    "State::status": "none",
    "Cache": ".",
    "Cache::Archives": "archives",
    "Log": ".",
}


def check_machine(keyring: Path) -> None:
    if platform.machine() != "x86_64":
        raise MissingComponentError(f"Intel's compiler is for x86-64, and this machine is {platform.machine()}")
    if missing := [tool for tool in ("apt-get", "apt-cache", "dpkg-deb") if not shutil.which(tool)]:
        raise MissingComponentError(
            f"Fetching Debian's packages needs {', '.join(missing)}. Install the packages apt and dpkg, {_OWN_PACKAGES}"
        )
    if not keyring.is_file():
        raise MissingComponentError(
            f"Checking Debian's signature needs its keyring, and there is no {keyring}. Install the package "
            f"debian-archive-keyring, or name a copy of that file with --keyring, {_OWN_PACKAGES}"
        )


def machine_mirrors() -> list[str]:
    """The mirrors of Debian's main archive among this machine's apt sources."""
    try:
        system = platform.freedesktop_os_release()
    except OSError:
        system = {"ID": "unknown"}
    suites = {system.get("VERSION_CODENAME"), "oldstable", "stable", "testing", "unstable", "sid"}
    form = "$(RELEASE) $(COMPONENT) $(REPO_URI)"
    listing = _run("apt-get", "indextargets", "--no-release-info", "--format", form).stdout
    rows = [row for line in listing.splitlines() if len(row := line.split()) == 3]
    mirrors = [uri for suite, part, uri in rows if system["ID"] == "debian" and suite in suites and part == "main"]
    if not mirrors:
        raise MissingComponentError(
            f"This machine's apt sources name no mirror of Debian. Give one with --mirror URL, {_OWN_PACKAGES}"
        )
    return list(dict.fromkeys(mirrors))


class Archive:
    def __init__(self, folder: Path, mirror: str, keyring: Path) -> None:
        if not re.fullmatch(r"[a-z][a-z+]*:/[!-~]+", mirror):
            raise ConfigError(f"The mirror {mirror!r} is not a URL. Give that of the folder with `dists` and `pool`")
        self._folder = folder
        #: The mirror's URL for messages, with any password removed.
        self.name = re.sub(r"//[^/]*@", "//", mirror)
        for name in ("sources", "nothing", "lists/partial", "archives/partial"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / "none").touch()
        (folder / "apt.conf").write_text(_SETTINGS)
        signed_by = str(keyring.absolute())
        if re.search(r"[\s,]", signed_by):
            raise ConfigError(f"apt cannot read {keyring}, whose path has a space or a comma. Copy it to another place")
        source = f"Types: deb\nURIs: {mirror}\nSuites: {SUITE}\nComponents: main\nSigned-By: {signed_by}\n"
        (folder / "sources" / "debian.sources").write_text(source + "Targets: Packages\n")
        self._options = [
            f"-c={folder / 'apt.conf'}",
            *(f"-oDir::{key}={folder / to}" for key, to in _APT_PATHS.items()),
        ]
        if os.geteuid() == 0:  # apt's sandbox user could not enter our private folder
            self._options.append("-oAPT::Sandbox::User=root")

    def update(self) -> None:
        self._apt("apt-get", "update", shown=True)

    def version(self, package: str) -> str:
        """Upstream's version, without Debian's epoch and revision."""
        shown = self._apt("apt-cache", "show", "--no-all-versions", package)
        return "".join(re.findall(r"^Version: (?:\d+:)?([\w.]+)", shown, re.MULTILINE))

    def download(self) -> list[Path]:
        self._apt("apt-get", "install", "--download-only", "--no-install-recommends", "--yes", *_PACKAGES, shown=True)
        return sorted((self._folder / "archives").glob("*.deb"))

    def _apt(self, tool: str, *arguments: str, shown: bool = False) -> str:
        done = _run(tool, *self._options, *arguments, shown=shown)
        if done.returncode:
            raise MissingComponentError(
                f"{self.name} did not give Debian's signed packages of Intel's compiler. Name another mirror with "
                f"--mirror, or, if apt lacks a key, a newer debian-archive-keyring.gpg with --keyring.\n{done.stderr}"
            )
        return done.stdout


def unpack(package: Path, folder: Path) -> None:
    if (done := _run("dpkg-deb", "--extract", str(package), str(folder))).returncode:
        raise MissingComponentError(f"{package.name} cannot be unpacked. Check the free space.\n{done.stderr}")


def _run(*command: str, shown: bool = False) -> subprocess.CompletedProcess[str]:
    """With `shown`, apt's own progress goes to standard error."""
    sys.stderr.flush()
    output = 2 if shown else subprocess.PIPE
    environment = {**os.environ, "LC_ALL": "C"}
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.PIPE, env=environment, errors="replace"
    )
