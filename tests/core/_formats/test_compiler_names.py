"""A compiler is named by its versions, and is still known in files that name it by its libraries."""

import json

import pytest

import xpu_core
from l0.harness.machine import current_stack
from support.kernels import run_norm
from xpu_core._formats.compiler_names import compiler_name
from xpu_core._report.gates import Gate
from xpu_core._report.model import compilers, merge_reports
from xpu_core_l0._build import stack


def stored_name(runtime, compiler):
    return f"{runtime.name}, {compiler.name} ({compiler.stat().st_size} bytes)"


@pytest.mark.parametrize(
    ("runtime", "compiler", "name"),
    [
        ("libze_intel_gpu.so.1.15.39122", "libigc.so.2.40.14+0", "IGC 2.40.14, Level Zero driver 1.15.39122"),
        ("libze_intel_gpu.so.1.3.24595", "libigc.so.1.0.1", "IGC 1 (build ff), Level Zero driver 1.3.24595"),
        ("libocloc.so", "libigc.so.2.11.7+1750000000", "IGC 2.11.7, ocloc"),
        ("ocloc-25.1", "libigc.so.2", "IGC 2 (build ff), ocloc"),
    ],
)
def test_the_driver_and_stored_files_give_one_name(tmp_path, runtime, compiler, name):
    (tmp_path / compiler).write_bytes(bytes(255))
    files = tmp_path / runtime, tmp_path / compiler
    assert stack.version(*files) == compiler_name(stored_name(*files)) == compiler_name(name) == name


def test_a_baseline_and_a_tuning_file_with_the_stored_name_serve(decide, tmp_path):
    with xpu_core.activate(target="pvc", policy="fit") as runtime:
        run_norm(4096)
    now, path = runtime.report(), tmp_path / "t.json"
    name = stored_name(current_stack().library(stack.DRIVER), current_stack().compiler)
    old = now.model_copy(update={"kernels": (now.kernels[0].model_copy(update={"compiler": name}),)})
    old.save(tmp_path / "old.json"), old.save_tuning(path)
    assert Gate(None, tmp_path / "old.json").warnings(now) == []
    assert (len(merge_reports([old, now]).kernels), compilers(old)) == (1, compilers(now))
    assert decide(4096, tuning_file=path).decided_by == "tuning file"
    now.save_tuning(path)
    assert [entry["compiler"] for entry in json.loads(path.read_text())["kernels"]] == [runtime.target.compiler_version]
