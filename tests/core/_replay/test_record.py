"""`record` on the CPU device, and on a real GPU where there is one."""

import gc
import itertools
import threading
import warnings

import pytest
import torch
import triton
import triton.language as tl

import xpu_core


@triton.jit
def scale(x, out, factor):
    at = tl.arange(0, 16)
    tl.store(out + at, tl.load(x + at) * factor)


def scaled(x, factor):
    scale[(1,)](x, out := torch.empty_like(x), factor)
    return out


@torch.library.custom_op("replay_test::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    halved.calls += 1
    return scaled(x.clone(), 0.5)


halved.calls = 0


@pytest.fixture(params=["cpu", *(pytest.param(kind, marks=pytest.mark.gpu(kind)) for kind in ("cuda", "xpu"))])
def device(request):
    with xpu_core.activate(device={"xpu": "gpu"}.get(request.param, request.param)), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without replay")
        yield request.param


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_takes_the_steps_that_python_would_and_runs_none(device, mode):
    def run(wrap):
        torch.manual_seed(1)
        x, weight = torch.randn(16, device=device), torch.randn(16, 16, device=device)
        total, calls = torch.zeros(16, device=device), []

        def step():
            calls.append(1)
            y = halved(scaled(weight.t().contiguous() @ x, 2.0)) + torch.rand(16, device=device)
            total.add_(y.softmax(0))
            return {"y": y.unsqueeze_(0), "best": total.argmax()}

        take, results = wrap(step, [total]), []
        calls.clear()
        halved.calls = 0
        for _ in range(3):
            results.append({name: value.clone() for name, value in take().items()})
            x.mul_(-0.5)
        return [results, total], len(calls) + halved.calls

    with mode():
        (replayed, python_calls), (plain, _) = run(xpu_core.record), run(lambda step, state: step)
    torch.testing.assert_close(replayed, plain, rtol=0, atol=0)
    assert python_calls == 0


def test_scalars_and_addresses_stay_as_recorded(device):
    given = {"x": torch.ones(16, device=device), "factor": 2.0}
    replay = xpu_core.record(lambda: scaled(given["x"] + given["factor"], given["factor"]))
    old = given["x"].data
    given["x"].data, given["factor"] = torch.zeros(16, device=device), 5.0
    assert replay().unique().tolist() == [6]
    old.fill_(2)
    assert replay().unique().tolist() == [8]


@pytest.mark.parametrize(
    ("compute", "why"),
    [
        (lambda x: x * x.sum().item(), "value to the host"),
        (lambda x: x * x.tolist()[0], "the host"),
        (lambda x: x[x > 0], "mask"),
        (lambda x: x.relu().nonzero(), "size depends on the data"),
        (lambda x, counter=itertools.count(): x + next(counter), "differ"),  # noqa: B008
    ],
)
def test_a_step_that_cannot_be_replayed_runs_plainly_with_one_warning(device, compute, why):
    x, steps = torch.ones(16, device=device), torch.zeros((), device=device)
    with pytest.warns(RuntimeWarning, match=f"without replay.*{why}") as caught:
        replay = xpu_core.record(lambda: (steps.add_(1), compute(x)), [steps])
    assert len(caught) == 1
    assert why in replay.problem
    assert why in xpu_core.active().report().notes[-1]
    first = replay()[1].clone()
    x.fill_(-2)
    assert not torch.equal(replay()[1], first)
    assert steps.item() == 2
    assert xpu_core.record(lambda: torch.rand(2, device=device)).problem is None


def test_a_replay_inside_a_recording_is_recorded_too(device):
    x = torch.ones(16, device=device)
    inner = xpu_core.record(lambda: scaled(x, 2.0))
    outer = xpu_core.record(lambda: inner() + xpu_core.record(lambda: x + 1)())
    x.fill_(3)
    assert outer().unique().tolist() == [10]


def test_another_threads_work_is_neither_recorded_nor_refused(device):
    x, other, seen = torch.ones(16, device=device), torch.ones(16), []

    def step():
        thread = threading.Thread(target=lambda: seen.append(other.add_(1).tolist()[0]))
        thread.start()
        thread.join()
        return x + 1

    xpu_core.record(step)()
    assert seen[-1] == other[0]


def test_without_verification_the_step_runs_once_and_the_state_is_kept(device):
    x, calls = torch.zeros(2, device=device), []
    replay = xpu_core.record(lambda: calls.append(1) or x.add_(1), [x], verify=False)
    assert (calls, replay().tolist()) == ([1], [1, 1])


@pytest.mark.gpu
def test_recordings_that_follow_each_other_reserve_no_more_memory():
    device = torch.accelerator.current_accelerator()
    x, reserved = torch.ones(1 << 20, device=device), []
    for _ in range(4):
        with xpu_core.record(lambda: (x * 2).sum()) as replay:
            assert replay() == 1 << 21
        reserved.append(torch.accelerator.memory_reserved())
    assert reserved[-1] == reserved[1]


def test_a_closed_replay_refuses(device):
    with xpu_core.record(lambda: torch.ones(2, device=device)) as replay:
        pass
    with pytest.raises(xpu_core.LaunchError, match="Record the step again"):
        replay()


def test_replayed_launches_are_checked():
    @triton.jit
    def pick(x, index, out):
        tl.store(out, tl.load(x + tl.load(index)))

    x, index, out = torch.ones(4), torch.zeros(1, dtype=torch.int32), torch.zeros(1)
    with xpu_core.activate(device="cpu", check="bounds"):
        replay = xpu_core.record(lambda: pick[(1,)](x, index, out), [out])
        assert replay.problem is None
        index.fill_(4)
        with pytest.raises(xpu_core.CheckError, match=r"x\[4\]"):
            replay()


def test_a_plugins_recording_that_does_nothing_is_found_out():
    class Idle:
        @xpu_core.hookimpl
        def xpu_record(self, step):
            self.output, self.replay, self.close = step(), lambda: None, lambda: None
            return self

    x = torch.zeros(2)
    with xpu_core.activate(device="cpu", plugins=[Idle()]), pytest.warns(RuntimeWarning, match="differ"):
        replay = xpu_core.record(lambda: x.add_(1), [x])
    assert replay().tolist() == [1, 1]


@pytest.mark.gpu("cuda")
def test_a_capture_that_the_driver_gives_up_leaves_the_gpu_usable():
    x = torch.ones(1 << 24, device="cuda")

    def step():
        y = x + torch.rand_like(x)
        torch.cuda.synchronize()
        return y

    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    with pytest.warns(RuntimeWarning, match="its capture failed"):
        replay = xpu_core.record(step)
    assert replay().min() >= 1
    with xpu_core.record(lambda: x + torch.rand_like(x)) as replay:
        assert replay.problem is None
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved + 2 * x.nbytes
