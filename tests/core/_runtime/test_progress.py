"""Signs of life under `activate()`."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import xpu_core
from support.kernels import run_add, run_norm
from support.stand_ins import StandInCompiler
from xpu_core._runtime import progress


def test_a_long_build_goes_on_showing_itself_after_another_has_ended(monkeypatch, capfd, tmp_path):
    monkeypatch.setattr(progress, "_REPEAT_S", 0.01)
    began, may_end = threading.Event(), threading.Event()

    def stalling_once(program, mode):
        if not began.is_set():
            began.set()
            may_end.wait(120)
        return 0

    def is_shown():
        time.sleep(0.02)
        return "xpu-core: still building add for pvc" in capfd.readouterr().err

    compiler = StandInCompiler(stalling_once)
    with xpu_core.activate(target="pvc", plugins=[compiler], cache_dir=tmp_path), ThreadPoolExecutor() as threads:
        stalled = threads.submit(run_add)
        began.wait(120)
        run_norm(64)
        capfd.readouterr()
        shown = any(is_shown() for _ in range(500))
        may_end.set()
        stalled.result()
    assert shown
