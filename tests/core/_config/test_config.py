"""Settings from arguments, variables and pyproject.toml."""

import pydantic
import pytest

import xpu_core

PYPROJECT = """\
[tool.xpu-core]
target = "pvc"
policy = "fit"
max_trials = 3
cache_dir = "builds"

[tool.xpu-core.kernels."Attn*"]
grf_mode = "256"
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    monkeypatch.chdir(tmp_path / "src")
    monkeypatch.delenv("XPU_CORE_CACHE_DIR")
    path = tmp_path / "pyproject.toml"
    path.write_text(PYPROJECT)
    return path


def config(*arguments, **settings):
    with xpu_core.activate(*arguments, **settings) as runtime:
        return runtime.config


def test_arguments_win_over_variables_and_those_over_the_file(monkeypatch, project):
    monkeypatch.setenv("XPU_CORE_TARGET", "dg2")
    monkeypatch.setenv("XPU_CORE_MAX_TRIALS", "4")
    found = config(max_trials=5)
    assert (found.policy, found.target, found.max_trials) == ("fit", "dg2", 5)
    assert found.cache_dir == project.parent / "builds"


def test_patterns_of_the_stronger_source_match_first(monkeypatch):
    monkeypatch.setenv("XPU_CORE_KERNELS", '{"Attn_f*": {"grf_mode": "auto"}}')
    found = config(kernels={"*_fwd": {"grf_mode": 128}})
    modes = [found.for_kernel(name).grf_mode for name in ("Attn_fwd", "Attn_fast", "Attn_bwd", "attn_bwd")]
    assert modes == ["128", "auto", "256", None]


def test_a_config_object_gives_only_what_was_set_in_it():
    found = config(xpu_core.Config(target="dg2", max_trials=9), max_trials=2)
    assert (found.target, found.policy, found.max_trials) == ("dg2", "fit", 2)


def test_lists_and_sizes_in_variables(monkeypatch):
    monkeypatch.setenv("XPU_CORE_DISABLE_PLUGINS", "measure, cuda")
    monkeypatch.setenv("XPU_CORE_CACHE_MAX_BYTES", "2 MiB")
    monkeypatch.setenv("XPU_CORE_POLICY", "")
    found = config()
    assert (found.disable_plugins, found.cache_max_bytes, found.policy) == (("measure", "cuda"), 2 << 20, "fit")


def test_it_is_frozen():
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        config().target = "dg2"


@pytest.mark.parametrize(
    "saved",
    [
        PYPROJECT.encode("utf-8-sig"),
        PYPROJECT.replace("\n", "\r\n").encode(),
        PYPROJECT.replace('"256"', "256").replace("= 3", '= "3"').encode(),
        PYPROJECT.replace('"256"', '"LARGE"').replace('"pvc"', '"PVC"').replace('"fit"', '"Fit"').encode(),
        PYPROJECT.replace("grf_mode", "GRF_Mode").replace("max_trials", "max-trials").encode(),
        PYPROJECT.replace("tool.xpu-core", "Tool.XPU_Core").replace('"pvc"', '["pvc"]').encode(),
    ],
    ids=["byte-order mark", "CRLF", "numbers", "case of values", "case of keys", "table name"],
)
def test_the_file_as_people_save_it_reads_the_same(project, saved):
    expected = config().model_dump()
    project.write_bytes(saved)
    assert config().model_dump() == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("target", "traget", r"traget\. Did you mean target"),
        ("grf_mode", "grf_mod", r"kernels\.Attn\*\.grf_mod\. Did you mean grf_mode"),
        ('"256"', '"huge"', "grf_mode = 'huge'.*small, large"),
        ("max_trials = 3", "max_trials = 3\nMAX_TRIALS = 4", "repeated key MAX_TRIALS"),
        ('"pvc"', "pvc", "must be TOML"),
    ],
)
def test_a_mistake_in_the_file_is_named(project, old, new, message):
    project.write_text(PYPROJECT.replace(old, new))
    with pytest.raises(xpu_core.ConfigError, match=rf"pyproject\.toml.*{message}"):
        config()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"spill_threshold_bytes": -1}, "spill_threshold_bytes = -1"),
        ({"polcy": "fit"}, "Did you mean policy"),
        ({"policy": "best"}, "'spill', 'fit' or 'measure'"),
        ({"kernels": {"a": {"num_warps": 3}}}, "power of two"),
        ({"target": "-device x"}, "target = "),
        ({"disable_plugins": ["cup"]}, "Did you mean cpu"),
    ],
)
def test_a_wrong_argument_is_named(settings, message):
    with pytest.raises(xpu_core.ConfigError, match=message):
        config(**settings)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("XPU_CORE_TRAGET", "pvc", "Did you mean target"), ("XPU_CORE_WORKERS", "many", "variables: workers = 'many'")],
)
def test_a_wrong_variable_is_named(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(xpu_core.ConfigError, match=message):
        config()


class Extra(pydantic.BaseModel):
    size: int = 1
    colour: str = "red"


class WithSection:
    @xpu_core.hookimpl
    def xpu_config_sections(self):
        return {"extra": Extra}


def test_a_plugin_adds_a_validated_section(project, monkeypatch):
    project.write_text(PYPROJECT + "[tool.xpu-core.extra]\ncolour = 'blue'")
    monkeypatch.setenv("XPU_CORE_EXTRA__SIZE", "7")
    assert config(plugins=[WithSection()]).section("extra", Extra).model_dump() == {"size": 7, "colour": "blue"}
    with pytest.raises(xpu_core.ConfigError, match=r"extra\.color\. Did you mean colour"):
        config(plugins=[WithSection()], extra={"color": "green"})


def test_the_section_of_a_plugin_that_is_switched_off_is_passed_over(project, monkeypatch):
    project.write_text(PYPROJECT.replace('target = "pvc"', "") + "[tool.xpu-core.l0]\nbuilder = 'ocloc'")
    monkeypatch.setenv("XPU_CORE_L0__STACK_DIR", "elsewhere")
    assert not hasattr(config(disable_plugins="l0"), "l0")
