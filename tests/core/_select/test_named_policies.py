"""Policies that a stranger's package adds by name."""

import json
import textwrap

import pytest

import xpu_core
from support.kernels import run_add
from support.programs import BUILDER, write_program
from support.programs import xpu_core as command

PLUGIN = """
    import sys, pydantic, xpu_core
    from roomy import rule

    class Settings(pydantic.BaseModel):
        word: str = "roomy"

    def choose(build, config):
        print("asked", file=sys.stderr)
        return xpu_core.GrfChoice(build(rule.MODE).mode, config.section("roomy", Settings).word)

    @xpu_core.hookimpl
    def xpu_config_sections():
        return {"roomy": Settings}

    @xpu_core.hookimpl
    def xpu_policies():
        return {"roomy": xpu_core.Policy(choose)}
"""


def offering(**policies):
    class Offer:
        @xpu_core.hookimpl
        def xpu_policies(self):
            return policies

    return [Offer()]


def test_a_packages_policy_is_selected_by_name_and_asked_again_only_when_its_code_or_settings_change(tmp_path):
    files = {
        "roomy-1.0.dist-info/METADATA": "Name: roomy\nVersion: 1.0",
        "roomy-1.0.dist-info/entry_points.txt": "[xpu_core]\nroomy = roomy.plugin",
        "roomy/__init__.py": "",
        "roomy/plugin.py": textwrap.dedent(PLUGIN),
        "roomy/rule.py": "MODE = 256",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    program, report = write_program(tmp_path / "p.py", BUILDER, "build(1024)"), tmp_path / "r.json"

    def run(*options, **variables):
        arguments = ("run", "--target=pvc", "--build-only", "--report", report, *options, program)
        done = command(*arguments, PYTHONPATH=tmp_path, **variables)
        (record,) = json.loads(report.read_text())["kernels"]
        return record["decided_by"], record["grf"], done.stderr.count("asked")

    assert run() == ("spill", 128, 0)
    assert [run("--policy=Roomy"), run("--policy=roomy")] == [("roomy", 256, 1), ("roomy", 256, 0)]
    assert run("--policy=roomy", XPU_CORE_ROOMY__WORD="other") == ("roomy", 256, 1)
    (tmp_path / "roomy/rule.py").write_text("MODE = 'small'")
    assert run("--policy=roomy") == ("roomy", 128, 1)


def test_a_kernels_entry_can_name_one_and_an_objects_decisions_are_not_kept(decide):
    for mode in ("256", "128"):
        plugins = offering(mine=xpu_core.Policy(lambda mode=mode: xpu_core.GrfChoice(mode, "mine")))
        record = decide(1024, plugins=plugins, kernels={"norm": {"policy": "mine"}})
        assert (record.decided_by, record.mode) == ("mine", mode)


@pytest.mark.parametrize("timed", [True, False])
def test_only_a_timed_policy_gets_times(timed):
    seen = []

    def choose(build):
        seen.append(build.time([build.variant("default"), build.variant("default", 2)]))
        return xpu_core.GrfChoice("default", "", num_warps=2)

    plugins = offering(mine=xpu_core.Policy(choose, timed=timed))
    with xpu_core.activate(device="cpu", target=None if timed else "pvc", policy="mine", plugins=plugins):
        assert run_add().metadata.num_warps == 2
    (samples,) = seen
    assert [len(times) > 5 for times in samples] == [True, True] if timed else "marked as timed" in samples


def test_an_unknown_name_is_told_the_known_ones():
    with pytest.raises(xpu_core.ConfigError, match="'spill', 'fit', 'measure' or 'mine'"):
        xpu_core.activate(policy="mien", plugins=offering(mine=xpu_core.Policy(print)))


def test_a_built_in_policy_that_is_switched_off_changes_nothing(decide):
    record = decide(4096, disable_plugins=["spill"])
    assert (record.grf, record.reason) == (128, "the policy is switched off")


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        ({"fit": xpu_core.Policy(print)}, "plugin fit has that name"),
        ({"mine": print}, "must give an xpu_core.Policy"),
        ({"mine": xpu_core.Policy(lambda: None)}, "with None, not with GrfChoice"),
        ({"mine": xpu_core.Policy(lambda: 1 / 0)}, "failed in its policy mine: ZeroDivisionError"),
        ({"mine": xpu_core.Policy(lambda: xpu_core.GrfChoice("512", ""))}, "impossible answer"),
    ],
)
def test_a_wrong_policy_names_its_plugin(decide, policies, message):
    with pytest.raises(xpu_core.PluginError, match=f"^Plugin Offer .*{message}"):
        decide(1024, policy="mine", plugins=offering(**policies))


def test_a_wrapper_of_the_hook_sees_the_named_policys_answer(decide, tmp_path):
    class Overruling:
        @xpu_core.hookimpl(wrapper=True)
        def xpu_select_grf(self):
            choice = yield
            return xpu_core.GrfChoice("256", f"not {choice.mode}")

    record = decide(1024, plugins=[Overruling()], cache_dir=tmp_path)
    assert (record.grf, record.reason) == (256, "not 128")
