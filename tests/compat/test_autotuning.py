"""`@triton.autotune` under a runtime, on any Triton. The device only records launches, and times come from a table."""

import json
import math
import threading
import uuid

import pytest
import torch
import triton
import triton.language as tl
from rich.console import Console

import xpu_core
from xpu_core._report.table import render_table

X = torch.zeros(64)


@triton.jit
def fill(x, n, step, BLOCK: tl.constexpr, UNUSED: tl.constexpr = 0):
    tl.static_assert(BLOCK > 1)
    tl.store(x + tl.arange(0, BLOCK) * step, n)


class Clock:
    """A `do_bench` that launches once, and takes the time of the config from a table by its BLOCK."""

    def __init__(self, **times):
        self.times, self.timed, self.block = times, [], None

    def grid(self, meta):
        self.block = meta["BLOCK"]
        return (64 // meta["BLOCK"],)

    def __call__(self, launch, quantiles):
        launch()
        self.timed.append(self.block)
        return [self.times.get(f"b{self.block}", 9.0)] * 3


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size, "step": 2}, **options) for size in sizes]


def tune(configs, clock, kernel=fill, **options):
    tuned = triton.autotune(configs, ["n"], do_bench=clock, **options)(kernel)
    tuned[clock.grid](X, 3)
    return tuned


@pytest.fixture
def runs(recorder, monkeypatch):
    """Activates on a recording device. Its runtimes share their caches, as processes with installed plugins do."""
    token = uuid.uuid4().hex
    monkeypatch.setattr("xpu_core._plugins.manager.unique_key", lambda: token)
    return lambda *plugins, **settings: xpu_core.activate(plugins=plugins, **settings)


def test_configs_are_built_at_once_and_timed_as_they_arrive(runs):
    second_began, first_timed, clock = threading.Event(), threading.Event(), Clock(b8=1.0)

    class Waits:
        """The first build can end only once the second has begun, and the second only after a config is timed."""

        calls = iter([lambda: second_began.wait(60), lambda: second_began.set() or first_timed.wait(60)])

        @xpu_core.hookimpl
        def xpu_compile(self):
            assert next(self.calls)()

    def do_bench(launch, quantiles):
        first_timed.set()
        return clock(launch, quantiles)

    # The modes differ, since the stand-in for Intel's backend makes the same code of any block size.
    configs = [*blocks(4), triton.Config({"BLOCK": 8, "step": 2, "grf_mode": "256"})]
    with runs(Waits(), workers=2):
        tuned = triton.autotune(configs, ["n"], do_bench=do_bench)(fill)
        tuned[clock.grid](X, 3)
    assert (tuned.best_config.kwargs["BLOCK"], sorted(clock.timed)) == (8, [4, 8])


def test_equal_code_is_built_and_timed_once_unless_its_arguments_differ(runs):
    configs = [triton.Config({"BLOCK": 4, "step": 2, "UNUSED": unused}) for unused in (0, 1)]
    configs += [*blocks(4, num_stages=5), triton.Config({"BLOCK": 4, "step": 3}), *blocks(1)]
    clock = Clock()
    with runs() as runtime:
        tuned = tune(configs, clock)
    (table,) = runtime.report().autotuned
    assert (clock.timed, sum(kernel.builds for kernel in runtime.report().kernels)) == ([4, 4], 1)
    assert [timing[0] for timing in tuned.configs_timings.values()] == [9.0] * 4 + [math.inf]
    assert tuned.best_config is configs[0]
    assert sum(row.same_as is not None for row in table.configs) == 2
    assert table.configs[-1].error


def test_a_later_process_neither_builds_nor_times_the_losers(runs):
    for times, settings in ((2, {}), (0, {}), (2, {"retune": True})):
        clock = Clock(b8=1.0)
        with runs(**settings) as runtime:
            tuned = tune(blocks(4, 8), clock)
        assert (len(clock.timed), len(runtime.report().kernels), clock.block) == (times, times or 1, 8)
        assert runtime.report().autotuned[0].cached == (not times)
    with runs():  # another list of configs, another key, and a cleared autotuner are each timed
        tuned = tune(blocks(8, 4), clock := Clock())
        tuned[clock.grid](X, 5)
        tuned.cache.clear()
        tuned[clock.grid](X, 5)
    assert len(clock.timed) == 6


def test_a_tuning_file_carries_the_winner_to_an_empty_cache(runs, tmp_path):
    path = tmp_path / "tuning.json"
    with runs() as runtime:
        tune(blocks(4, 8), Clock(b8=1.0))
    runtime.report().save_tuning(path)
    with runs(autotune="best") as runtime:
        tune(blocks(4, 8), Clock())
    runtime.report().save_tuning(path)
    assert [entry["timed"] for entry in json.loads(path.read_text())["autotuned"]] == [False, True]

    with runs(tuning_file=path, retune=True) as runtime:
        tune(blocks(4, 8), clock := Clock(b4=1.0))
    assert (clock.timed, clock.block, runtime.report().autotuned[0].decided_by) == ([], 8, "tuning file")
    with runs(tuning_file=path) as runtime:
        tune(blocks(4, 8, 16), clock := Clock(b4=1.0))
    assert (len(clock.timed), clock.block) == (3, 4)
    assert "list of configs has changed" in runtime.report().notes[0]


def test_hooks_pruning_and_heuristics_see_what_they_would_in_triton(runs):
    def story():
        seen, clock = [], Clock(b8=1.0)
        configs = [triton.Config({"BLOCK": size}, pre_hook=lambda args: seen.append("own")) for size in (4, 8, 16)]
        tune(
            configs,
            clock,
            triton.heuristics({"step": lambda args: args["BLOCK"] + 1})(fill),
            pre_hook=lambda args, reset_only=False: seen.append(f"pre {args['BLOCK']} {args['n']} {reset_only}"),
            post_hook=lambda args, exception: seen.append(f"post {args['BLOCK']} {exception}"),
            prune_configs_by={"early_config_prune": lambda configs, *args, **kw: seen.append("prune") or configs[:2]},
        )
        return sorted(seen[:-2]), seen[-2:]

    with runs(), pytest.MonkeyPatch.context() as patch:
        ours = story()
        for name in ("_bench", "prune_configs"):
            patch.setattr(triton.runtime.Autotuner, name, getattr(triton.runtime.Autotuner, name).__wrapped__)
        assert ours == story()


def test_a_subclass_that_prunes_further_never_has_its_rejects_launched(runs):
    class Picky(triton.runtime.Autotuner):
        def prune_configs(self, kwargs):
            return super().prune_configs(kwargs)[:2]

    clock = Clock(b16=1.0)
    with runs():
        Picky(fill, fill.arg_names, blocks(4, 8, 16), ["n"], None, None, do_bench=clock)[clock.grid](X, 3)
    assert sorted(clock.timed) == [4, 8]


class Largest:
    @xpu_core.hookimpl
    def xpu_rank_configs(self, candidates):
        order = sorted(candidates, key=lambda each: -each.values["BLOCK"])
        return [xpu_core.Rank(each, "<b>[red]large") for each in order[:-1]]


def test_a_plugin_ranks_and_best_runs_only_its_first_that_builds(runs, tmp_path):
    clock = Clock()
    with runs(Largest(), autotune="best") as runtime:
        tuned = tune([*blocks(4, 8), *blocks(16, num_warps=128)], clock)
    report = runtime.report()
    assert (clock.timed, clock.block, [kernel.builds for kernel in report.kernels], tuned.cache) == ([], 8, [1], {})
    assert [(row.rank, row.time_ms, bool(row.error)) for row in report.autotuned[0].configs] == [
        (1, None, True),
        (2, None, False),
        (3, None, False),
    ]
    report.save(tmp_path / "page.html")
    assert "&lt;b&gt;[red]large" in (tmp_path / "page.html").read_text()
    console = Console(width=200, record=True)
    console.print(render_table(report))
    assert "<b>[red]large" in console.export_text()


def test_an_answer_that_is_no_ranking_names_its_plugin(runs):
    class Wrong:
        @xpu_core.hookimpl
        def xpu_rank_configs(self):
            return [0, 1]

    with runs(Wrong()), pytest.raises(xpu_core.PluginError, match="Wrong must answer xpu_rank_configs"):
        tune(blocks(4, 8), Clock())


@triton.jit
def product(a, b, out, depth, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr):
    rows, columns, steps = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :], tl.arange(0, STEP)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in range(tl.cdiv(depth, STEP)):
        at = turn * STEP + steps
        total = tl.dot(tl.load(a + rows * depth + at[None, :]), tl.load(b + at[:, None] * COLUMNS + columns), total)
    tl.store(out + tl.arange(0, ROWS), tl.sum(total, 1))


def test_a_workload_has_the_counts_of_the_launchs_own_sizes(runs):
    class Reads:
        @xpu_core.hookimpl
        def xpu_rank_configs(self, candidates):
            raise LookupError(candidates[0].workload, candidates[0].programs)

    configs = [triton.Config({"ROWS": 32, "COLUMNS": 64, "STEP": step}) for step in (16, 32)]
    with runs(Reads()), pytest.raises(xpu_core.PluginError) as caught:
        triton.autotune(configs, [])(product)[2, 3](X.half(), X.half(), X, 100)
    workload, programs = caught.value.__cause__.args
    assert (programs, workload.turns, workload.live_bytes) == (6, 7, 32 * 64 * 4 + (32 + 64) * 16 * 2)
    assert workload.products == (xpu_core.Product(32, 64, 16, 2, True, 7),)
    assert workload.reductions == (xpu_core.Reduction(32, 64, 1),)
    assert [(each.size_bytes, each.times) for each in workload.accesses] == [(1024, 7), (2048, 7), (128, 1)]
