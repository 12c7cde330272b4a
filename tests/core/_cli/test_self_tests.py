"""`xpu-core doctor --ops`."""

import json

import pytest
import torch

import xpu_core
from support.programs import write_program
from support.programs import xpu_core as command
from xpu_core._cli.self_tests import comparison
from xpu_core_kernels._lib.public import FORMULAS

PLUGIN = """
    import ctypes, time, torch, xpu_core

    def spoil(x):
        torch.sin = torch.cos
        raise RuntimeError("the device is lost")

    @xpu_core.hookimpl
    def xpu_self_tests():
        ours = {"crash": lambda x: ctypes.string_at(8), "spoil": spoil, "after": lambda x: torch.sin(x)}
        ours |= {"hang": lambda x: time.sleep(600)} if HANGS else {}
        arguments = lambda large: [torch.randn(8, requires_grad=True)]
        tests = {name: xpu_core.SelfTest(each, torch.Tensor.sin, arguments) for name, each in ours.items()}
        return tests | {"missing": xpu_core.Unavailable("missing", "It is away", "Fetch it")}
"""


def install(folder, *, hangs):
    (info := folder / "faulty-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[xpu_core]\nfaulty = faulty\n")
    write_program(folder / "faulty.py", PLUGIN, f"HANGS = {hangs}")


def test_every_op_a_graph_a_stream_and_a_model_pass_whatever_becomes_of_other_tests(tmp_path):
    install(tmp_path, hangs=False)
    done = command("doctor", "--ops", "--json", cwd=tmp_path, check=False, XPU_CORE_DEVICE="cpu", TRITON_KEY="secret")
    found = json.loads(done.stdout)
    checks = {check["check"]: check for check in found["checks"]}
    assert (done.returncode, found["format"], found["ok"]) == (1, 1, False)
    assert {name: check["detail"] for name, check in checks.items() if check["status"] == "broken"} == {
        "crash": "its process ended with signal 11, Segmentation fault",
        "spoil": "RuntimeError: the device is lost",
    }
    for name in (*FORMULAS, "compiled graph", "stream", "patched model"):
        assert (checks[name]["status"], len(checks[name]["error_of_allowed"])) == ("ok", 2)
        assert len(checks[name]["kernels"]) >= 2
    assert [checks[name]["status"] for name in ("cpu:0", "after", "missing")] == ["ok", "ok", "absent"]
    assert "faulty.py" in checks["crash"]["log"]
    assert checks["machine"]["packages"]["torch"] == torch.__version__
    assert "secret" not in done.stdout


@pytest.mark.slow
def test_a_hang_ends_one_test_and_without_the_ops_nothing_is_proved(tmp_path):
    install(tmp_path, hangs=True)
    variables = {"XPU_CORE_DISABLE_PLUGINS": "kernels,inductor", "XPU_CORE_BUILD_TIMEOUT_S": 30}
    shown = " ".join(command("doctor", "--ops", cwd=tmp_path, check=False, **variables).stdout.split())
    assert "broken hang it had not ended after 30 s" in shown
    assert "broken machine There are no fused ops to test" in shown
    assert "ok after equals PyTorch" in shown


@pytest.mark.parametrize(
    ("ours", "message"),
    [
        (lambda x: x.sin() * 1.00001, "result 0 in float32 is off"),
        (lambda x: x.sin() + (x - x.detach()) / 1000, "the gradient of argument 0 in float32 is off"),
        (lambda x: x.sin().index_fill(0, torch.tensor(3), torch.nan), "off by nan"),
        (lambda x: x.sin()[None], r"is torch.float32 of .*\[1, 64\]"),
    ],
)
def test_what_differs_from_pytorch_is_named(ours, message):
    test = xpu_core.SelfTest(ours, torch.sin, lambda large: [torch.randn(64, requires_grad=True)])
    with pytest.raises(xpu_core.XpuCoreError, match=message):
        comparison.compare(test, torch.device("cpu"), torch.float32)


@pytest.mark.gpu
def test_the_stream_test_sees_a_launch_on_another_stream(monkeypatch):
    import xpu_core_kernels
    from xpu_core_kernels._self_tests import self_tests

    device, stock = torch.accelerator.current_accelerator(), xpu_core_kernels.rms_norm
    module = torch.get_device_module(device)
    first = module.current_stream()

    def astray(*arguments):
        with module.stream(first):
            return stock(*arguments)

    assert comparison.compare(self_tests()["stream"], device, torch.float32) <= 1
    monkeypatch.setattr(xpu_core_kernels, "rms_norm", astray)
    with pytest.raises(xpu_core.XpuCoreError, match="result 0"):
        comparison.compare(self_tests()["stream"], device, torch.float32)
