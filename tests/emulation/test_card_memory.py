"""The card's size, running out of it, and the peak in the report."""

import json

import pytest
import torch

import xpu_core
from support.programs import xpu_core as command

MIB, GIB = 1 << 20, 1 << 30


def allocate(size_bytes):
    return torch.empty(size_bytes, dtype=torch.uint8, device="xpu")


@pytest.mark.parametrize(
    ("target", "name", "gib"),
    [("bmg", "B580", 12), ("Arc Pro B60", "Pro B60", 24), ("a750,bmg", "A750", 8), ("Max 1100", "Max 1100", 48)],
)
def test_the_card_is_the_one_that_was_named(target, name, gib):
    with xpu_core.activate(target=target, emulate_xpu=True):
        assert name in torch.xpu.get_device_name()
        assert torch.xpu.mem_get_info()[1] == torch.xpu.get_device_properties().total_memory == gib * GIB
        with xpu_core.activate(target="cri"):
            assert torch.xpu.mem_get_info()[1] == 160 * GIB


def test_an_unknown_card_is_refused():
    with pytest.raises(xpu_core.ConfigError, match="card_memory_bytes"):
        xpu_core.activate(target="bmg", emulate_xpu=True, card="B61")


def test_free_memory_follows_what_is_reserved():
    with xpu_core.activate(target="lnl", emulate_xpu=True, card_memory_bytes="1 GiB"):
        free, total = torch.xpu.mem_get_info()
        allocate(100 * MIB)
        assert (torch.xpu.mem_get_info()[0], total) == (pytest.approx(free - 100 * MIB, abs=2 * MIB), GIB)
        assert torch.accelerator.max_memory_allocated() == torch.xpu.memory.max_memory_allocated() >= 100 * MIB
        torch.xpu.empty_cache()
        assert torch.xpu.mem_get_info()[0] >= free


@pytest.mark.parametrize(
    "use",
    [
        lambda: [allocate(7 * GIB) for _ in range(2)],
        lambda: torch.zeros(1 << 40, device="xpu"),
        lambda: torch.ones(1 << 20, 1, device="xpu") @ torch.ones(1, 1 << 20, device="xpu"),
        lambda: torch.ones(1 << 20, 1, device="xpu") + torch.ones(1 << 20, device="xpu"),
        lambda: torch.ones(1 << 20, device="xpu").repeat(1 << 20),
        lambda: torch.ones(1).expand(1 << 40).to("xpu"),
    ],
)
def test_what_does_not_fit_is_refused_before_the_host_is_asked_for_it(use):
    with xpu_core.activate(target="bmg", emulate_xpu=True) as runtime:
        with pytest.raises(torch.OutOfMemoryError, match=r"XPU out of memory.*B580 Graphics has 12\.00 GiB"):
            use()
        assert torch.ones(4, device="xpu").sum() == 4
    (memory,) = runtime.report().memory
    assert (memory.out_of_memory, memory.total_bytes) == (True, 12 * GIB)
    assert memory.peak_bytes < 8 * GIB


def test_a_backward_pass_may_run_out_of_the_allowed_share():
    with xpu_core.activate(target="bmg", emulate_xpu=True):
        torch.xpu.set_per_process_memory_fraction((torch.xpu.memory_allocated() + 2.5 * MIB) / (12 * GIB))
        loss = torch.ones(MIB // 4, device="xpu", requires_grad=True).exp().sum()
        with pytest.raises(torch.OutOfMemoryError, match="this process may use"):
            loss.backward()


PROGRAM = """
import multiprocessing, torch

def work(mib):
    torch.empty(mib << 20, dtype=torch.uint8, device="xpu")
    torch.xpu.reset_peak_memory_stats()

if __name__ == "__main__":
    work(1024)
    child = multiprocessing.get_context("spawn").Process(target=work, args=(6144,))
    child.start()
    child.join()
"""


def test_a_run_reports_the_highest_peak_of_its_processes(tmp_path):
    (tmp_path / "main.py").write_text(PROGRAM)
    reports = ("--report", "r.json", "--report", "r.html")
    result = command("run", "--target", "Arc Pro B60", "--emulate-xpu", *reports, "main.py", cwd=tmp_path)
    card, report = "Intel(R) Arc(TM) Pro B60 Graphics", json.loads((tmp_path / "r.json").read_text())
    memory = {"card": card, "total_bytes": 24 * GIB, "peak_bytes": 6 * GIB, "out_of_memory": False}
    assert (report["format"], report["memory"]) == (1, [memory])
    line = "Peak memory: 6.00 GiB of 24.00 GiB (25%) on the emulated"
    assert line in result.stdout + result.stderr
    assert line in (tmp_path / "r.html").read_text()
