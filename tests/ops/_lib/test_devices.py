"""What the ops make of the device that their tensors are on."""

import contextlib
import dataclasses

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import xpu_core
import xpu_core_kernels
from ops.helpers import BF16, arguments, results
from ops.models import batch, build
from xpu_core_kernels._lib.device import Device
from xpu_core_kernels._ops.losses.chunks import accumulate_product


class Cards:
    """A stand-in for a driver with two different GPUs."""

    @xpu_core.hookimpl
    def xpu_devices(self):
        targets = [dataclasses.replace(xpu_core.describe_target(name), compiler="none") for name in ("bmg", "dg2")]
        card = {"driver": "cards", "description": "a card", "torch_type": "xpu", "compute_units": 1}
        return [xpu_core.Device(**card, index=index, target=target) for index, target in enumerate(targets)]


def test_each_card_gets_the_tiles_of_its_own_chip_whichever_is_current(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(torch.xpu, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.xpu, "device", device)
    with xpu_core.activate(device="gpu", plugins=[Cards()], disable_plugins=["l0", "triton"]):
        found = [Device(torch.device("xpu", index)) for index in (0, 1)]
    assert [(each.target.name, each.cores) for each in found] == [("bmg", 20), ("dg2", 32)]


def test_a_gradient_on_xpu_is_summed_in_float32_by_the_product_itself():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "prim":
                return operator(*args)
            seen.append(operator)
            return args[0]

    seen = []
    with FakeTensorMode():
        total, a = torch.empty(4, 4, device="xpu:0"), torch.empty(4, 4, dtype=BF16, device="xpu:0")
        with Seen():
            accumulate_product(total, a, a)
    assert seen == [torch.ops.aten.addmm.dtype_out]


def test_where_pytorch_lacks_that_product_the_gradient_is_the_same_as_on_the_cpu(monkeypatch):
    def older_addmm(*args, out_dtype=None, **options):
        if out_dtype:
            raise NotImplementedError
        return addmm(*args, **options)

    addmm = torch.addmm
    monkeypatch.setattr(torch, "addmm", older_addmm)
    args = [each.detach().cpu() for each in arguments("linear_cross_entropy", 8, 64, BF16)]
    found = []
    for place in ("cpu", "xpu"):
        with xpu_core.activate(device="cpu", target="bmg", emulate_xpu=place == "xpu"):
            x, *others = (each.to(place) for each in args)
            found.append(
                [each.cpu() for each in results(xpu_core_kernels.linear_cross_entropy, [x.requires_grad_(), *others])]
            )
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize(("target", "fused"), [("dg2", False), ("arl-h", False), ("mtl", True), ("bmg", True)])
def test_experts_keep_pytorchs_products_where_only_those_use_the_matrix_engine(target, fused):
    with xpu_core.activate(device="cpu", target=target):
        report = xpu_core_kernels.patch(build("mixtral", "cpu"))
    assert ("moe" in report.replaced.values(), "matrix engine" in str(report.skipped)) == (fused, not fused)


def test_so_do_experts_that_move_there_after_the_patch():
    model = build("mixtral", "cpu")
    expected = model(**batch("cpu")).loss
    assert "moe" in xpu_core_kernels.patch(model, only=["moe"]).replaced.values()
    with xpu_core.activate(device="cpu", target="dg2") as runtime:
        with pytest.warns(UserWarning, match="matrix engine"):
            assert model(**batch("cpu")).loss == expected
        torch.compile(model, backend="eager", fullgraph=True)(**batch("cpu"))
    assert runtime.report().kernels == ()
