"""Triton's dumps, overrides, hooks and IR files, on the CPU device."""

import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.kernels import run_norm

knobs = getattr(triton, "knobs", None)


def with_knob(group, name):
    """The test, on a Triton that has this knob. Older ones have nothing to keep working."""
    return lambda test: test if hasattr(getattr(knobs, group, None), name) else None


@pytest.fixture(autouse=True)
def runtime(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    with xpu_core.activate(device="cpu", target="bmg", policy="fit") as runtime:
        yield runtime


@triton.jit
def plus_seven(x, n):
    at = tl.arange(0, 64)
    tl.device_assert(at < n, "too few")
    tl.store(x + at, tl.load(x + at) + 7.0)


def launch(**options):
    x = torch.zeros(64)
    with xpu_core.activate():
        return plus_seven[(1,)](x, 64, **options), x.unique().item()


def test_a_dump_shows_the_variant_that_runs_even_if_it_was_cached(runtime, tmp_path, monkeypatch):
    plain = run_norm(8192)
    monkeypatch.setenv("TRITON_KERNEL_DUMP", "1")
    monkeypatch.setenv("TRITON_DUMP_DIR", str(tmp_path / "dump"))
    with xpu_core.activate():
        dumped = run_norm(8192)
    files = {path.suffix: path for path in tmp_path.glob("dump/*/norm.*")}
    assert files.keys() >= {".ttir", ".ttgir", ".llir", ".spv"}
    assert plain.metadata.num_warps == dumped.metadata.num_warps > 4
    assert f'num-warps" = {plain.metadata.num_warps} ' in files[".ttgir"].read_text()


def test_the_passes_print_their_ir(monkeypatch, capfd):
    monkeypatch.setenv("MLIR_ENABLE_DUMP", "1")
    assert launch()[1] == 7
    assert "IR Dump Before" in capfd.readouterr().err


@pytest.mark.parametrize("stage", ["ttir", "ttgir"])
def test_an_override_is_what_runs_and_it_is_not_remembered(tmp_path, monkeypatch, stage):
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_ALWAYS_COMPILE", "1")
        patch.setenv("TRITON_KERNEL_DUMP", "1")
        patch.setenv("TRITON_DUMP_DIR", str(tmp_path / "ir"))
        launch()
        for path in tmp_path.glob("ir/*/*"):
            edited = path.suffix == f".{stage}"
            path.write_text(path.read_text().replace("7.000000e+00", "9.000000e+00")) if edited else path.unlink()
        patch.delenv("TRITON_KERNEL_DUMP")
        patch.setenv("TRITON_KERNEL_OVERRIDE", "1")
        patch.setenv("TRITON_OVERRIDE_DIR", str(tmp_path / "ir"))
        assert launch()[1] == 9
    assert launch()[1] == 7


@pytest.mark.parametrize("stage", ["ttir", "ttgir"])
def test_a_file_of_ir_compiles_runs_and_is_reported(runtime, tmp_path, stage):
    path, x = tmp_path / f"edited.{stage}", torch.zeros(64)
    path.write_text(launch(num_warps=2)[0].asm[stage].replace("7.000000e+00", "9.000000e+00"))
    triton.compile(str(path))[(1, 1, 1)](x, 64)
    record = runtime.report().kernels[-1]
    assert x.tolist() == [9] * 64
    assert (record.name, record.location, record.spill_bytes) == ("plus_seven", f"{path}:1", 0)
    assert record.num_warps == (2 if stage == "ttgir" else 4)


def test_an_assert_in_a_file_of_ir_raises(tmp_path):
    (tmp_path / "k.ttir").write_text(launch(debug=True)[0].asm["ttir"])
    with pytest.raises(xpu_core.DeviceAssertError, match="too few"):
        triton.compile(str(tmp_path / "k.ttir"))[(1, 1, 1)](torch.zeros(64), 16)


@pytest.mark.parametrize("name", ["absent.ttir", "nonsense.ttir", "kernel.py"])
def test_a_file_that_is_not_ir_is_refused(tmp_path, name):
    (tmp_path / "nonsense.ttir").write_text("nonsense")
    with pytest.raises(xpu_core.ConfigError, match=name):
        triton.compile(str(tmp_path / name))


def test_the_native_code_is_among_the_stages():
    assert xpu_core.read_zebin(launch()[0].asm["zebin"])[0].name == "plus_seven"


@with_knob("compilation", "listener")
def test_the_listener_hears_of_each_kernel_once(monkeypatch):
    heard = []
    monkeypatch.setattr(knobs.compilation, "listener", lambda **told: heard.append(told))
    kernel = run_norm(8192)
    assert [(told["src"].name, told["metadata"]["num_warps"]) for told in heard] == [
        ("norm", kernel.metadata.num_warps)
    ]


@with_knob("runtime", "kernel_load_start_hook")
def test_the_load_hooks_get_the_kernel_and_its_files(monkeypatch):
    calls = []
    for name in ("kernel_load_start_hook", "kernel_load_end_hook"):
        monkeypatch.setattr(knobs.runtime, name, lambda *told: calls.append(told))
    kernel, _ = launch()
    assert [(function, name) for _, function, name, *_ in calls] == [
        (None, "plus_seven"),
        (kernel.function, "plus_seven"),
    ]
    assert "plus_seven.json" in calls[1][3]


@with_knob("runtime", "add_stages_inspection_hook")
def test_a_stage_that_the_inspection_hook_replaces_decides_what_runs(monkeypatch):
    from xpu_core._triton.passes import parse_module

    def hook(backend=None, stages=None, *others):
        if stages is None:
            return "nines", "nines"
        own = stages["ttir"]
        stages["ttir"] = lambda module, metadata: own(
            parse_module(str(module).replace("7.000000e+00", "9.000000e+00"), module.context), metadata
        )
        return None

    monkeypatch.setattr(knobs.runtime, "add_stages_inspection_hook", hook)
    assert launch()[1] == 9


@with_knob("compilation", "listener")
def test_a_hook_that_raises_is_not_blamed_on_a_policy(monkeypatch):
    monkeypatch.setattr(knobs.compilation, "listener", lambda **told: 1 / 0)
    with pytest.raises(xpu_core.BuildError, match="ZeroDivisionError"):
        launch()
