"""A stranger's checks and rewrites of the IR, and settings whose plugin is missing."""

import json

import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.programs import ROOT, environment, python
from support.programs import xpu_core as command


@triton.jit
def combine(x, out, pair, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at) * pair[0] + pair[1])


class Finite:
    def __init__(self):
        self.seen = []

    @xpu_core.hookimpl
    def xpu_checks(self):
        return {"Finite": xpu_core.Check(self.wrap)}

    def wrap(self, launcher, kernel):
        def launch(x, y, z, stream, *values):
            launcher(x, y, z, stream, *values)
            self.seen.append(arguments := kernel.arguments(values))
            if not arguments["out"].isfinite().all():
                raise kernel.error("finite", "it wrote a NaN", argument="out")
            kernel.checked()

        return launch


class Swap:
    def __init__(self, old, new):
        self.old, self.new = old, new

    @xpu_core.hookimpl
    def xpu_rewrite_ir(self, ir):
        return ir.replace(self.old, self.new)


def test_a_plugins_check_joins_all_and_its_finding_is_reported_once():
    plugin, out = Finite(), torch.zeros(16)
    with xpu_core.activate(device="cpu", check="all", plugins=[plugin]) as runtime:
        combine[(1,)](torch.ones(16), out, (2.0, 3.0), 16)
        assert {"finite", "bounds"} <= set(runtime.report().checked)
        with pytest.raises(xpu_core.CheckError, match="finite check failed in kernel combine: it wrote a NaN"):
            combine[(1,)](torch.ones(16), out, (torch.nan, 3.0), 16)
        with pytest.raises(xpu_core.CheckError, match="bounds check"):
            combine[(1,)](torch.ones(15), out, (2.0, 3.0), 16)
    assert (plugin.seen[0]["pair"], plugin.seen[0]["BLOCK"]) == ((2.0, 3.0), 16)
    assert [(each.check, each.argument) for each in runtime.report().check_findings] == [
        ("finite", "out"),
        ("bounds", "x"),
    ]
    assert set(runtime._findings.values()) == {1}


@pytest.mark.parametrize("dump", [False, True])
def test_rewrites_follow_each_other_and_leave_other_runs_alone(dump, monkeypatch, tmp_path):
    if dump:  # then Triton's own `compile` makes the code
        monkeypatch.setenv("TRITON_KERNEL_OVERRIDE", "1")
        monkeypatch.setenv("TRITON_OVERRIDE_DIR", str(tmp_path))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    results = []
    for plugins in ([], [Swap("arith.subf", "arith.divf"), Swap("arith.addf", "arith.subf")], []):
        with xpu_core.activate(device="cpu", plugins=plugins):
            combine[(1,)](torch.ones(16), out := torch.zeros(16), (6.0, 2.0), 16)
        results.append(out[0].item())
    assert results == [8, 3, 8]


def test_a_check_that_no_plugin_has_is_refused():
    with pytest.raises(xpu_core.ConfigError, match=r"'bounds'.*If a plugin has it, install that"):
        xpu_core.activate(check="overflow")


@pytest.mark.parametrize(
    ("setting", "plugin"), [({"check": "all"}, "cpu"), ({"emulate_xpu": True}, "cpu"), ({"profile": True}, "l0")]
)
def test_a_setting_whose_plugin_is_missing_says_what_to_install(setting, plugin, monkeypatch):
    from xpu_core._plugins.manager import Plugins

    with pytest.raises(xpu_core.MissingComponentError, match="Take it out of disable_plugins"):
        xpu_core.activate(target="bmg", disable_plugins=[plugin], **setting)
    load = Plugins._load
    monkeypatch.setattr(Plugins, "_load", lambda self, point: point.name == plugin or load(self, point))
    with pytest.raises(xpu_core.MissingComponentError, match=f"pip install xpu-core-driver-{plugin}"):
        xpu_core.activate(target="bmg", **setting)


NARROWS = """
import sys, torch, triton, triton.language as tl

@triton.jit
def narrow(x, out):
    at = tl.arange(0, 64)
    tl.store(out + at, tl.load(x + at).to(tl.float16))

for value in (1.0, torch.inf, 70000.0):
    narrow[(1,)](torch.full((64,), value), torch.empty(64).half())
    print("passed", value)
"""


def test_the_example_check_installs_and_finds_an_overflow(tmp_path):
    site, program, report = tmp_path / "site", tmp_path / "narrows.py", tmp_path / "report.json"
    example = ROOT / "examples" / "overflow-check"
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, example)
    program.write_text(NARROWS)
    path = f"{site}:{environment()['PYTHONPATH']}"
    done = command("run", "--check=bounds,overflow", "--report", report, program, PYTHONPATH=path, check=False)
    assert done.returncode == 1
    assert [line for line in done.stdout.splitlines() if "passed" in line] == ["passed 1.0", "passed inf"]
    (finding,) = json.loads(report.read_text())["check_findings"]
    assert (finding["check"], finding["location"]) == ("overflow", f"{program}:7")
