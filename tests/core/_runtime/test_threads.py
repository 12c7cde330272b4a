"""Threads that activate, and forks while a thread builds."""

import threading
from concurrent.futures import ThreadPoolExecutor

import triton

import xpu_core
from support.kernels import run_add
from support.programs import BUILDER, python, write_program


def test_each_thread_is_served_by_its_own_activation_whichever_closes_first():
    stock, both, first_has_closed = triton.compile, threading.Barrier(2, timeout=60), threading.Event()
    turns, order = threading.Semaphore(1), []

    def work(target):
        turns.acquire()
        with xpu_core.activate(device="cpu", target=target) as runtime:
            order.append(target)
            turns.release()
            both.wait()
            for _ in range(3):
                run_add()
            both.wait()
            if order[0] != target:
                assert first_has_closed.wait(60)
                run_add(BLOCK=64)
            assert xpu_core.active() is runtime
        first_has_closed.set()
        return [kernel.target for kernel in runtime.report().kernels]

    with ThreadPoolExecutor() as threads:
        seen = dict(zip(("pvc", "dg2"), threads.map(work, ("pvc", "dg2")), strict=True))
    assert seen == {order[0]: [order[0]], order[1]: [order[1]] * 2}
    assert (xpu_core.active(), triton.compile) == (None, stock)


def test_a_thread_with_no_activation_of_its_own_is_served_and_one_with_its_own_reports_outwards():
    def nested():
        with xpu_core.activate(policy="fit"):
            run_add(BLOCK=64)

    with xpu_core.activate(device="cpu", target="pvc") as runtime, ThreadPoolExecutor() as threads:
        threads.submit(run_add).result()
        threads.submit(nested).result()
    assert [(kernel.target, kernel.decided_by) for kernel in runtime.report().kernels] == [
        ("pvc", "spill"),
        ("pvc", "fit"),
    ]


def test_a_child_that_is_forked_while_a_thread_builds_builds_the_same_kernel(tmp_path):
    program = """
        import os, signal, threading, time

        xpu_core.activate(target="pvc", policy="fit", build_only=True)
        for turn in range(8):
            builder = threading.Thread(target=build, args=[32 << turn])
            builder.start()
            time.sleep(0.002 * 2**turn)
            if not os.fork():
                signal.alarm(120)
                with xpu_core.active() if turn % 2 else xpu_core.activate():
                    build(32 << turn)
                os._exit(0)
            builder.join()
            assert not os.wait()[1]
    """
    python(write_program(tmp_path / "forks.py", BUILDER, program), XPU_CORE_CACHE_DIR=tmp_path)
