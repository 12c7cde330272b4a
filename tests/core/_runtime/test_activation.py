"""Activation nested, repeated and left, and in child processes."""

import json
import os
import signal

import pytest
import torch
import triton
import triton.testing
from triton.backends import backends

import xpu_core
from support.kernels import add, run_add, run_norm
from support.processes import wait_until_gone, workers_of
from support.programs import BUILDER, python, start_python, write_program


def tritons_state():
    modules = (triton, triton.compiler, triton.compiler.compiler)
    return (
        [module.compile for module in modules],
        triton.JITFunction.run,
        dict(backends),
        dict(vars(triton.runtime.driver)),
        getattr(triton.testing, "Event", None),
        {name: id(value) for name, value in vars(add).items() if "cache" in name or "xpu" in name},
        dict(os.environ),
    )


def test_leaving_restores_triton_also_after_an_error():
    before = tritons_state()
    with pytest.raises(ZeroDivisionError), xpu_core.activate(target="pvc"):  # noqa: PT012
        run_add()
        assert tritons_state() != before
        raise ZeroDivisionError
    assert tritons_state() == before
    with pytest.raises(RuntimeError, match="0 active drivers"):
        run_add()


def test_a_nested_runtime_inherits_has_its_own_kernels_and_reports_outwards():
    with xpu_core.activate(target="pvc") as outer:
        first = run_norm(4096)
        with xpu_core.activate(policy="fit") as inner:
            assert xpu_core.active() is inner
            assert run_norm(4096).n_regs == 128
        assert xpu_core.active() is outer
        assert run_norm(4096) is first
    assert [kernel.decided_by for kernel in outer.report().kernels] == ["spill", "fit"]
    assert [kernel.decided_by for kernel in inner.report().kernels] == ["fit"]


def test_repeated_activation_and_closing_in_any_order():
    before = tritons_state()
    runtimes = [xpu_core.activate(target=target) for target in ("pvc", "dg2", None)]
    assert run_add().n_regs == 0
    for runtime in runtimes * 2:
        runtime.close()
        assert xpu_core.active() is None
    assert tritons_state() == before


def test_a_compiled_kernel_outlives_its_runtime():
    with xpu_core.activate():
        kernel = run_add()
    x = torch.ones(100)
    kernel[(1,)](x, x, x, 100, 128)
    assert x.tolist() == [2] * 100


def test_ensure_active_activates_once_and_refuses_another_device():
    with xpu_core.ensure_active("cpu") as runtime:
        assert xpu_core.ensure_active("cpu") is runtime
        with pytest.raises(xpu_core.ArgumentError, match="on xpu, but xpu-core is active on cpu"):
            xpu_core.ensure_active("xpu")


def test_with_no_gpu_asking_for_one_gives_the_reason():
    if torch.xpu.is_available():
        pytest.skip("this machine has one")
    with pytest.raises(xpu_core.MissingComponentError, match=r"No gpu device can be used\.\n  Intel GPU: "):
        xpu_core.activate(device="gpu")


def test_importing_changes_nothing(tmp_path):
    program = """
        import os, sys, threading
        before = dict(os.environ), list(sys.meta_path), threading.active_count()
        import xpu_core, xpu_core_cpu._plugin, xpu_core_l0._plugin
        [getattr(xpu_core, name) for name in xpu_core.__all__]
        assert (dict(os.environ), sys.meta_path, threading.active_count()) == before
        assert xpu_core.active() is None and "torch" not in sys.modules
    """
    assert python(write_program(tmp_path / "p.py", program), XPU_CORE_CACHE_DIR=tmp_path / "cache").stderr == ""
    assert not (tmp_path / "cache").exists()


def test_in_a_notebook(tmp_path):
    """Cells have no files, and get run again after an edit."""
    cell = "@triton.jit\ndef fill(x):\n    tl.store(x, {})\nx = torch.zeros(1); fill[(1,)](x); print(x.item())"
    start = "import torch, triton, triton.language as tl, xpu_core; xpu_core.activate(target='pvc')"
    cells = [start, cell.format(1.0), start, cell.format(2.0), "print(len(xpu_core.active().report().kernels))"]
    program = f"""
        from IPython.core.interactiveshell import InteractiveShell
        for cell in {cells!r}:
            InteractiveShell.instance().run_cell(cell + ";", store_history=True).raise_error()
    """
    done = python(write_program(tmp_path / "p.py", program), IPYTHONDIR=tmp_path)
    assert done.stdout.split() == ["1.0", "2.0", "1"]


def test_data_loader_workers_that_are_forked_or_spawned(tmp_path):
    program = """
        import torch, xpu_core
        from torch.utils.data import DataLoader
        from support.kernels import run_add

        def launch(batch):
            xpu_core.ensure_active("cpu")
            return run_add(BLOCK=256 * batch[0]).name

        def load(how, collate):
            print(*DataLoader([1, 2], num_workers=2, multiprocessing_context=how, collate_fn=collate))

        if __name__ == "__main__":
            xpu_core.activate(target="pvc")
            with xpu_core.activate(build_only=True):
                from support.kernels import add
                add.warmup(torch.float32, torch.float32, torch.float32, 5, 16, grid=(1,))  # starts workers
            load("fork", launch)
            run_add()
            load("fork", sum)
            load("fork", launch)
            load("spawn", launch)
            print(run_add(BLOCK=2048).name)
    """
    done = python(write_program(tmp_path / "p.py", program), XPU_CORE_CACHE_DIR=tmp_path)
    assert done.stdout.splitlines() == ["add add", "1 2", "add add", "add add", "add"]


def test_two_ranks_build_each_kernel_once_between_them(tmp_path):
    program = """
        import os, sys, torch.distributed, xpu_core
        from support.kernels import run_add, run_norm
        torch.distributed.init_process_group("gloo")
        with xpu_core.activate(target="pvc") as runtime:
            torch.distributed.barrier()
            run_norm(4096), run_add()
        runtime.report().save(f"{sys.argv[1]}/{os.environ['RANK']}.json")
        torch.distributed.destroy_process_group()
    """
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    program = write_program(tmp_path / "p.py", program)
    python(
        *torchrun,
        "--rdzv-endpoint=127.0.0.1:0",
        program,
        tmp_path,
        XPU_CORE_CACHE_DIR=tmp_path,
        GLOO_SOCKET_IFNAME="lo",
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text())["kernels"] for rank in (0, 1))
    assert [a["builds"] + b["builds"] for a, b in zip(first, second, strict=True)] == [2, 1]
    assert [a["device_builds"] + b["device_builds"] for a, b in zip(first, second, strict=True)] == [1, 1]


SEARCH = """
    class Announce:
        @xpu_core.hookimpl
        def xpu_compile(self, program):
            if len(program.spirv) > 100_000:
                print("building", flush=True)
    runtime = xpu_core.activate(target="pvc", policy="fit", plugins=[Announce()], build_only=True)
    build(128)
    try:
        build(65536)
    except KeyboardInterrupt:
        build(256)
        print([kernel.signature.count("WIDTH=65536") for kernel in runtime.report().kernels])
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill"])
def test_an_interrupted_search_leaves_no_worker_behind(tmp_path, number):
    reset = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = start_python(write_program(tmp_path / "p.py", reset, BUILDER, SEARCH), XPU_CORE_CACHE_DIR=tmp_path)
    assert process.stdout.readline() == "building\n"
    workers = workers_of(process.pid)
    process.send_signal(number)
    output, errors = process.communicate()
    assert workers
    assert wait_until_gone(workers) == []
    assert errors == ""
    if number == signal.SIGINT:
        assert output.splitlines()[-1] == "[0, 0]"
