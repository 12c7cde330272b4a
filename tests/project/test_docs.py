"""The manual's examples run, its links lead somewhere, and its tables are whole."""

import inspect
import re
import shlex
import subprocess

import pytest

import xpu_core
from support.programs import ROOT, python
from xpu_core._cli.main import make_parser
from xpu_core._plugins import hookspecs

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language, *, runnable=False):
    found = re.findall(rf"(<!-- needs-gpu -->\n+)?```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    return [code for needs_gpu, code in found if not (runnable and needs_gpu)]


def pages_with(language, containing=""):
    pages = [page for page in PAGES if any(containing in code for code in blocks(page, language))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
def test_python_examples_run(page, tmp_path):
    for code in blocks(page, "python"):
        compile(code, page.name, "exec")
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python", runnable=True)))
    python("example.py", cwd=tmp_path)


@pages_with("toml", "[tool.xpu-core")
def test_config_examples_load(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "xpu-tuning.json").write_text('{"format": 1, "kernels": []}')
    for code in blocks(page, "toml"):
        (tmp_path / "pyproject.toml").write_text(code)
        with xpu_core.activate() as runtime:
            assert runtime.config.model_fields_set > {"cache_dir"}


@pages_with("sh")
def test_shell_examples_parse(page):
    for code in blocks(page, "sh"):
        subprocess.run(["bash", "-n"], input=code, text=True, check=True)
        for line in re.findall(r"^xpu-core (.*)", code.replace("\\\n", " "), re.MULTILINE):
            make_parser().parse_args(shlex.split(line, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / path if path else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_references_are_whole():
    def missing(page, names):
        return [name for name in names if f"`{name}`" not in (ROOT / "docs" / page).read_text()]

    hooks = [
        f"{name}({', '.join(inspect.signature(spec).parameters)})"
        for name, spec in vars(hookspecs).items()
        if name.startswith("xpu_")
    ]
    assert missing("plugins.md", hooks) == []
    assert missing("config.md", [*xpu_core.Config.model_fields, *xpu_core.KernelConfig.model_fields]) == []
    assert missing("cli.md", [*xpu_core.Report.model_fields, *xpu_core.KernelReport.model_fields]) == []
