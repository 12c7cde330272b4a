"""What only a physical Intel GPU can show: that the launches compute."""

import pytest
import torch

import xpu_core
from l0.harness import kernels
from xpu_core_l0 import Buffer, CommandList

pytestmark = pytest.mark.gpu("xpu")


@pytest.mark.parametrize(("launcher", "driver"), [("auto", "l0"), ("triton", "triton")])
def test_a_spilling_kernel_is_right_on_every_device(launcher, driver):
    with xpu_core.activate(device="gpu", launcher=launcher) as runtime:
        assert runtime.device.driver == driver
        for index in range(torch.xpu.device_count()):
            with torch.xpu.device(index):
                x, weight = torch.randn(3, 4001, device="xpu"), torch.randn(4001, device="xpu")
                out = torch.empty_like(x)
                kernels.norm[(3,)](x, weight, out, 4001, 4001, 1e-6, 4096)
                torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, (4001,), weight, 1e-6))


def test_launches_and_pytorchs_operators_stay_in_order():
    with xpu_core.activate(device="gpu"), torch.xpu.stream(torch.xpu.Stream()):
        x = torch.ones(1 << 22, device="xpu")
        for _ in range(200):
            kernels.add[(len(x) // 1024,)](x, x, x, len(x), 1024)
            x.mul_(0.5).add_(1)
        assert x.unique().tolist() == [201]


def test_a_command_list_copies_computes_and_times():
    source, result = torch.arange(64.0), torch.zeros(64)
    with xpu_core.activate(device="gpu"), Buffer(256, torch.float32) as x, CommandList() as commands:
        launch = xpu_core.bind(kernels.add, x, x, x, 64, BLOCK=64)
        commands.copy(x, source)
        commands.mark()
        launch((1,), x, x, x, 64, stream=commands.stream)
        commands.mark()
        commands.copy(result, x)
        (seconds,) = commands.run()
    assert torch.equal(result, 2 * source)
    assert 0 < seconds < 1
