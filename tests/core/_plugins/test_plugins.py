"""Hooks: their order, who wins, and plugins that are wrong."""

import contextlib
import json
import types

import pytest

import xpu_core
from support.kernels import run_add
from support.programs import BUILDER, ROOT, python, write_program
from support.programs import xpu_core as command


def plugin(name="culprit", **hooks):
    module = types.ModuleType(name)
    vars(module).update({hook: xpu_core.hookimpl(function) for hook, function in hooks.items()})
    return module


def test_hooks_fire_in_order_and_none_on_a_later_launch():
    fired = []

    @contextlib.contextmanager
    def attached():
        fired.append("entered")
        yield
        fired.append("left")

    quiet = ("config_sections", "devices", "target", "select_grf", "launch", "kernel_ready")
    hooks = {f"xpu_{name}": lambda name=name: fired.append(name) for name in quiet}
    hooks |= {"xpu_activate": lambda: attached(), "xpu_compile": lambda target: fired.append(f"compile {target.name}")}
    with xpu_core.activate(target="pvc", plugins=[plugin(**hooks)]):
        for _ in range(3):
            run_add()
    assert fired == [
        *("config_sections", "devices", "target", "entered"),
        *("select_grf", "compile pvc", "compile cpu", "launch", "kernel_ready", "left"),
    ]


def test_who_wins(decide):
    large = plugin("large", xpu_select_grf=lambda: xpu_core.GrfChoice("large", "because", num_warps=8))
    silent = plugin("silent", xpu_select_grf=lambda: None)
    record = decide(1024, plugins=[large, silent])
    assert (record.decided_by, record.reason, record.grf, record.num_warps) == ("large", "because", 256, 8)
    assert decide(1024, plugins=[silent]).decided_by == "spill"
    assert decide(1024, {"grf_mode": 128}, plugins=[large]).decided_by == "kernel"
    assert decide(1024, plugins=[large], kernels={"norm": {"grf_mode": 128}}).decided_by == "config"


def test_a_policy_is_asked_again_however_warm_the_cache(decide):
    answers = ["256", "128"]
    fickle = plugin(xpu_select_grf=lambda build: xpu_core.GrfChoice(build(answers.pop(0)).mode, "today"))
    assert [decide(1024, plugins=[fickle]).grf for _ in range(2)] == [256, 128]


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"xpu_selct_grf": lambda: None}, "unknown hook xpu_selct_grf. Did you mean xpu_select_grf"),
        ({"xpu_select_grf": lambda kernal: None}, "cannot be registered.*kernal"),
        ({"xpu_select_grf": lambda: "256"}, "answered xpu_select_grf with '256', not with GrfChoice"),
        ({"xpu_select_grf": lambda: 1 / 0}, "failed in xpu_select_grf: ZeroDivisionError"),
        ({"xpu_select_grf": lambda: xpu_core.GrfChoice("512", "")}, "impossible answer.*no grf_mode 512"),
        ({"xpu_select_grf": lambda: xpu_core.GrfChoice("vast", "")}, "impossible answer.*vast"),
        ({"xpu_select_grf": lambda: xpu_core.GrfChoice(256, "", 64, 16)}, "impossible answer.*num_warps=64"),
        ({"xpu_select_grf": lambda: xpu_core.GrfChoice(128, "", 64)}, "impossible answer.*num_warps=64"),
        ({"xpu_select_grf": lambda: xpu_core.GrfChoice(128, "", 3)}, "impossible answer.*power of two"),
        ({"xpu_compile": lambda: xpu_core.NativeCode(binary=b"x", registers=128, spill_bytes=-1)}, "impossible"),
        ({"xpu_launch": lambda: 5}, "answered xpu_launch with 5"),
        ({"xpu_devices": lambda: ["gpu"]}, "answered xpu_devices"),
        ({"xpu_config_sections": lambda: {"target": xpu_core.KernelConfig}}, "name is taken"),
    ],
)
def test_a_wrong_plugin_is_named(hooks, message):
    with (
        pytest.raises(xpu_core.PluginError, match=f"(?s)^Plugin culprit .*{message}"),
        xpu_core.activate(target="pvc", plugins=[plugin(**hooks)]),
    ):
        run_add()
    assert xpu_core.active() is None


def test_a_hook_without_its_decorator_is_noticed():
    class Forgetful:
        def xpu_select_grf(self):
            raise AssertionError

    with pytest.raises(xpu_core.PluginError, match="Forgetful defines xpu_select_grf without"):
        xpu_core.activate(plugins=[Forgetful()])


def test_a_plugin_that_fails_to_import_is_named_and_can_be_switched_off(tmp_path, monkeypatch):
    record = tmp_path / "broken-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: broken\nVersion: 1.0")
    (record / "entry_points.txt").write_text("[xpu_core]\nbroken = broken_plugin")
    (tmp_path / "broken_plugin.py").write_text("import not_there")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(xpu_core.PluginError, match=r"(?s)broken failed to import.*not_there.*DISABLE_PLUGINS=broken"):
        xpu_core.activate()
    with xpu_core.activate(disable_plugins=["broken"]):
        run_add()


def test_with_the_drivers_switched_off_the_error_names_the_extra():
    with pytest.raises(xpu_core.MissingComponentError, match=r"xpu-core\[driver\]"):
        xpu_core.activate(disable_plugins=["cpu", "l0"])


def test_the_example_policy_installs_and_changes_the_binary(tmp_path):
    site, example = tmp_path / "site", ROOT / "examples" / "grf-policy"
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, example)
    program = write_program(tmp_path / "p.py", BUILDER.replace("norm", "attn"), "build(1024)")
    with_the_policy = {"PYTHONPATH": site}
    runs = {"without": {}, "with": with_the_policy, "off": {**with_the_policy, "XPU_CORE_DISABLE_PLUGINS": "attention"}}
    outcomes = []
    for name, variables in runs.items():
        report = tmp_path / f"{name}.json"
        command(
            "run", "--target=pvc", "--build-only", "--report", report, program, XPU_CORE_CACHE_DIR=tmp_path, **variables
        )
        (record,) = json.loads(report.read_text())["kernels"]
        binaries = [path.read_bytes().partition(b"\x7fELF") for path in tmp_path.glob("*/*.native")]
        built = sorted({xpu_core.read_zebin(magic + rest)[0].registers for _, magic, rest in binaries})
        outcomes.append((record["decided_by"], record["grf"], built))
    assert outcomes == [("spill", 128, [128]), ("attention", 256, [128, 256]), ("spill", 128, [128, 256])]
