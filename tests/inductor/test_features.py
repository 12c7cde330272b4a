"""What torch.compile can do, on the CPU device. The `launches` fixture proves that Triton kernels did it."""

import pytest
import torch
from torch.testing import assert_close

import xpu_core
from inductor.helpers import Launches, norm, ours, wave


def test_each_call_launches_the_fused_kernel(launches):
    x, compiled = torch.randn(1000), ours(wave, fullgraph=True)
    for _ in range(3):
        assert_close(compiled(x), wave(x))
    assert launches.named("triton_poi") == 3
    (kernel,) = xpu_core.active().report().kernels
    assert (kernel.origin, kernel.name[:10]) == ("inductor", "triton_poi")


def test_dynamic_shapes_need_no_further_kernel(launches):
    compiled, kernels = ours(norm, dynamic=True, fullgraph=True), []
    for rows, width in [(5, 70), (9, 33), (2, 300)]:
        x, weight = torch.randn(rows, width), torch.randn(width)
        assert_close(compiled(x, weight), norm(x, weight))
        kernels.append(len(xpu_core.active().report().kernels))
    assert len(set(kernels)) == 1


def test_backward_pass(launches):
    inputs = [torch.randn(37, 100, requires_grad=True), torch.randn(100, requires_grad=True)]
    output, seed = ours(norm)(*inputs), torch.randn(37, 100)
    forward = launches.named("triton")
    assert_close(torch.autograd.grad(output, inputs, seed), torch.autograd.grad(norm(*inputs), inputs, seed))
    assert launches.named("triton") > forward


def test_bf16_autocast_is_as_accurate_as_eager(launches):
    layers = [torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.LayerNorm(96), torch.nn.Linear(96, 8)]
    model, x = torch.nn.Sequential(*layers), torch.randn(16, 64)

    def results(run, autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            output = run(x)
        return [output, *torch.autograd.grad(output.float().square().sum(), [*model.parameters()])]

    got, eager, exact = results(ours(model), True), results(model, True), results(model, False)
    assert got[0].dtype == torch.bfloat16
    for mine, theirs, right in zip(got, eager, exact, strict=True):
        assert (mine - right).norm() <= 2 * (theirs - right).norm()


def test_dropout_follows_the_seed_and_masks_its_gradient(launches):
    compiled = ours(lambda x: torch.nn.functional.dropout(x, 0.25))
    x = torch.ones(40_000, requires_grad=True)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first)
    assert not torch.equal(first, second)
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_both_sides_of_a_graph_break(launches):
    def broken(x):
        y = x.cos() + 1
        torch._dynamo.graph_break()
        return y.exp().sum(-1)

    x = torch.randn(8, 50)
    assert_close(ours(broken)(x), broken(x))
    assert (launches.named("triton_poi"), launches.named("triton_red")) == (1, 1)


def test_kinds_of_kernel(launches):
    def several(x, index):
        scattered = torch.zeros(7, 45).index_add(0, index, x)
        return x.cumsum(1), x.sort(1).values, x.argmax(0), x.sum(), x.t().contiguous() + 1, x.softmax(0), scattered

    x, index = torch.randn(33, 45), torch.randint(7, (33,))
    assert_close(ours(several, fullgraph=True)(x, index), several(x, index))


def test_optimizer_step(launches):
    def train(wrap):
        parameters = [torch.nn.Parameter(torch.linspace(-1, 1, size)) for size in (10, 2000)]
        optimizer = torch.optim.SGD(parameters, lr=0.1, weight_decay=0.1, foreach=True)
        for parameter in parameters:
            parameter.grad = parameter.detach().cos()
        wrap(lambda: optimizer.step())()
        return parameters

    assert_close(train(ours), train(lambda step: step))


def test_max_autotune_times_variants_in_silence(launches, capfd):
    def layer(x, weight):
        return (x @ weight).relu().sum(-1)

    x, weight = torch.randn(4, 16), torch.randn(16, 16)
    compiled = ours(layer, mode="max-autotune")
    assert_close(compiled(x, weight), layer(x, weight))
    assert len(xpu_core.active().report().kernels) > 1
    compiled(x, weight)  # this mode records the graph at its second call
    launches.counts.clear()
    assert_close(compiled(x, weight), layer(x, weight))
    assert launches.named("triton") == 1
    assert capfd.readouterr() == ("", "")


def test_matmul_template(launches, capfd):
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON", "test_configs.max_mm_configs": 2}
    x, weight = torch.randn(20, 32), torch.randn(32, 24)
    assert_close(ours(lambda x, weight: (x @ weight).relu(), options=options)(x, weight), (x @ weight).relu())
    assert launches.named("triton_tem")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("target", [None, "bmg"])
def test_index_out_of_range_raises(target, no_cpp):
    with xpu_core.activate(device="cpu", target=target):
        compiled, table = ours(lambda table, index: table[index] + 1), torch.randn(10, 8)
        with pytest.raises(xpu_core.DeviceAssertError, match="index out of bounds"):
            compiled(table, torch.tensor([3, 10**9, 1]))
        assert_close(compiled(table, torch.tensor([3, -1, 0])), table[[3, -1, 0]] + 1)


def test_old_launch_convention(launches, monkeypatch):
    """Inductor passes 14 leading arguments in place of 9 to a Triton whose kernels have no `launch_metadata`."""
    from triton.compiler import CompiledKernel

    counts, compile_ = [], xpu_core.Runtime.compile

    def spying(*args, **kwargs):
        kernel = compile_(*args, **kwargs)
        run = kernel.run
        kernel.run = lambda *values: (counts.append(len(values)), run(*values))
        return kernel

    monkeypatch.setattr(xpu_core.Runtime, "compile", spying)
    x = torch.randn(100)
    assert_close(ours(wave)(x), wave(x))
    torch.compiler.reset()
    monkeypatch.delattr(CompiledKernel, "launch_metadata")
    assert_close(ours(wave)(x), wave(x))
    assert counts[-1] - counts[0] == 14 - 9


def test_backward_after_the_runtime_has_closed(no_cpp):
    seen, x = Launches(), torch.randn(77, requires_grad=True)
    with xpu_core.activate(device="cpu", target="pvc", plugins=[seen]) as runtime:
        output = torch.compile(wave)(x)
    output.sum().backward()
    assert_close(x.grad, 2 * x.cos())
    assert seen.named("triton") == 2
    assert [kernel.target for kernel in runtime.report().kernels] == ["pvc", "pvc"]
    assert xpu_core.active() is None


def test_bf16_indexing_accumulates_as_in_eager(launches):
    def work(x, index):
        picked = x[index] + torch.nn.functional.embedding(index, x) + x.gather(0, index[:, None].expand(-1, 8))
        return x.index_put((index,), picked * 2, accumulate=True).index_add(0, index, picked)

    x = torch.randint(4, (5, 8)).bfloat16().requires_grad_()  # whole numbers, so that no order of adding rounds
    outputs = [run(x, torch.tensor([0, 3, 3])) for run in (ours(work, fullgraph=True), work)]
    assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in outputs], rtol=0, atol=0)
