"""The disk cache: what hits, what misses, and what damage does."""

import dataclasses
import errno
import os
import random
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from support.kernels import run_norm
from support.programs import BUILDER, python, start_python, write_program
from xpu_core._build.cache import Cache

REPORT_A_BUILD = """
    import hashlib
    class Observer:
        @xpu_core.hookimpl
        def xpu_launch(self, build):
            print(hashlib.sha256(build.binary).hexdigest())
    with xpu_core.activate(target="pvc", plugins=[Observer()]) as runtime:
        input()
        build(8192)
    (record,) = runtime.report().kernels
    print(record.grf, record.builds + record.device_builds)
"""


def entries(folder):
    return sorted(path for path in folder.glob("*/*") if path.name != "lock")


def test_eight_processes_on_a_cold_cache_build_once_between_them(tmp_path):
    program = write_program(tmp_path / "p.py", BUILDER, REPORT_A_BUILD)
    processes = [start_python(program, XPU_CORE_CACHE_DIR=tmp_path) for _ in range(8)]
    for process in processes:
        process.stdin.write("\n")
        process.stdin.flush()
    outputs = [process.communicate() for process in processes]
    assert [errors for _, errors in outputs] == [""] * 8
    digests, modes, builds = zip(*(output.split() for output, _ in outputs), strict=True)
    assert (len(set(digests)), set(modes), sum(map(int, builds))) == (1, {"256"}, 3)
    late = start_python(program, XPU_CORE_CACHE_DIR=tmp_path).communicate("\n")[0]
    assert late.split() == [digests[0], "256", "0"]


def test_eight_threads_on_a_cold_cache_build_once(tmp_path):
    with xpu_core.activate(target="pvc", cache_dir=tmp_path) as runtime, ThreadPoolExecutor(8) as pool:
        list(pool.map(run_norm, [4096] * 8))
    assert [(record.builds, record.device_builds) for record in runtime.report().kernels] == [(2, 1)]


def test_the_row_count_causes_no_rebuild(tmp_path):
    with xpu_core.activate(target="pvc", cache_dir=tmp_path) as runtime:
        for rows in (7, 8, 9):
            run_norm(1024, rows)
    assert [record.builds for record in runtime.report().kernels] == [1]


class NewerCompiler:
    @xpu_core.hookimpl(wrapper=True)
    def xpu_target(self):
        target = yield
        return dataclasses.replace(target, compiler=f"{target.compiler} upgraded")


def test_each_change_misses_and_going_back_hits(decide, tmp_path, monkeypatch):
    def builds(options=None, **settings):
        return decide(1024, options, cache_dir=tmp_path, **settings).builds

    assert (builds(), builds()) == (1, 0)
    assert builds(plugins=[NewerCompiler()]) == 1
    assert builds(target="dg2") == 1
    assert builds({"grf_mode": 256}) == 1
    assert builds({"num_warps": 8}) == 1
    assert builds(l0={"builder": "ocloc"}) == 1
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_DISABLE_LINE_INFO", "1")
        assert builds() == 1
    assert builds() == 0


def test_a_decision_serves_only_its_own_policy_and_settings(decide):
    def choice(**settings):
        record = decide(4096, **settings)
        return record.grf, record.num_warps > 4

    assert choice() == (256, False)
    assert choice(policy="fit") == (128, True)
    assert choice(spill_threshold_bytes=1 << 20) == (128, False)
    assert choice(disable_plugins="spill") == (128, False)
    assert choice() == (256, False)


@triton.jit
def store_either(out, FIRST: tl.constexpr, second):
    tl.store(out, FIRST * 10 + second + OFFSET)


OFFSET = tl.constexpr(0)


def test_a_changed_global_misses(monkeypatch):
    def value():
        out = torch.zeros(1)
        with xpu_core.activate():
            triton.jit(store_either.fn)[(1,)](out, 2, 3)
        return out.item()

    assert value() == 23
    monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(100))
    assert value() == 123


def flip(content):
    at = random.Random(len(content)).randrange(len(content))
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def test_damaged_entries_are_built_again(decide, tmp_path):
    decide(1024, cache_dir=tmp_path)
    for damage in (lambda content: b"", lambda content: content[: len(content) // 2], flip):
        for path in entries(tmp_path):
            path.write_bytes(damage(path.read_bytes()))
        record = decide(1024, cache_dir=tmp_path)
        assert (record.builds, record.device_builds) == (1, 1)
    assert decide(1024, cache_dir=tmp_path).builds == 0


def test_an_entry_under_anothers_name_or_writable_by_others_is_not_used(tmp_path):
    cache = Cache(tmp_path, 1 << 20)
    cache.put("native", "a", (1, b"code"))
    assert cache.get("native", "a") == (1, b"code")
    (cache.root / "b.native").write_bytes((cache.root / "a.native").read_bytes())
    (cache.root / "a.native").chmod(0o666)
    assert cache.get("native", "a") is cache.get("native", "b") is None


def test_it_is_private_to_its_user(decide, tmp_path, monkeypatch):
    (tmp_path / "xpu-core-1").mkdir()
    (tmp_path / "xpu-core-1").chmod(0o777)
    decide(1024, cache_dir=tmp_path)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(xpu_core.CacheError, match="belongs to another user"):
        xpu_core.activate(cache_dir=tmp_path)


def test_a_read_only_cache_serves_what_it_has_and_the_rest_is_computed(tmp_path):
    program = """
        import ctypes, os, pathlib
        cache = pathlib.Path(sys.argv[1])
        with xpu_core.activate(target="pvc", cache_dir=cache):
            build(1024)
        for path in cache.rglob("*"):
            path.chmod(0o500)
        # Give up every capability, so that permissions bind root too.
        assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
        with xpu_core.activate(target="pvc", cache_dir=cache) as runtime:
            build(1024), build(512)
        print([kernel.builds for kernel in runtime.report().kernels], *runtime.report().notes)
    """
    done = python(write_program(tmp_path / "p.py", BUILDER, program), tmp_path / "cache")
    assert done.stdout.startswith("[0, 1] The cache")
    assert "Permission denied" in done.stdout


def test_a_full_disk_costs_only_time(tmp_path, monkeypatch):
    real_open = os.open

    def open_on_a_full_disk(path, flags, *args, **kwargs):
        file = real_open(path, flags, *args, **kwargs)
        if str(path).endswith(".draft"):  # the kernel's own full device takes the writes
            os.close(file)
            file = real_open("/dev/full", os.O_WRONLY)
        return file

    monkeypatch.setattr(os, "open", open_on_a_full_disk)
    with xpu_core.activate(target="pvc", cache_dir=tmp_path) as runtime:
        run_norm(1024)
    assert os.strerror(errno.ENOSPC) in runtime.report().notes[0]
    assert {path.suffix for path in entries(tmp_path)} == {".library", ".stage"}  # a worker's, whose disk is not full


def test_a_process_killed_while_it_writes_leaves_no_damage_and_no_lock(tmp_path):
    dying = """
        import os, signal
        replace = os.replace
        def die_half_way(draft, path):
            if str(path).endswith(".native"):
                os.truncate(draft, os.path.getsize(draft) // 2)
                os.kill(os.getpid(), signal.SIGKILL)
            replace(draft, path)
        if sys.argv[1:]:
            os.replace = die_half_way
    """
    program = write_program(tmp_path / "p.py", BUILDER, dying, REPORT_A_BUILD)
    killed = start_python(program, "die", XPU_CORE_CACHE_DIR=tmp_path)
    killed.communicate("\n")
    assert killed.returncode == -signal.SIGKILL
    assert list(tmp_path.glob("*/*.draft"))
    assert start_python(program, XPU_CORE_CACHE_DIR=tmp_path).communicate("\n")[0].split()[1:] == ["256", "3"]


def test_the_size_is_bounded_and_the_least_recently_used_go_first(tmp_path):
    cache = Cache(tmp_path, 100_000)
    for number in range(300):
        cache.put("native", str(number), (number, bytes(2000)))
        os.utime(cache.root / f"{number}.native", (number, number))
        assert cache.get("native", "0")
        assert sum(status.st_size for _, status in cache.files()) <= 100_000
    assert cache.get("native", "299")
    assert cache.get("native", "1") is None
