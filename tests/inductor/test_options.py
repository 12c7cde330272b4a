"""The options of torch.compile, and bad input."""

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing import assert_close

import xpu_core
from inductor.helpers import ours, wave


def test_options_carry_our_settings_beside_inductors(launches):
    options = {"target": "pvc", "kernels": {"triton_*": {"grf_mode": "large"}}, "triton.descriptive_names": "torch"}
    x = torch.randn(64)
    assert_close(ours(wave, options=options)(x), wave(x))
    (kernel,) = xpu_core.active().report().kernels
    assert (kernel.target, kernel.grf) == ("pvc", 256)
    assert xpu_core.active().target is None


def test_a_third_party_policy_decides_for_inductors_kernels(no_cpp):
    class Policy:
        @xpu_core.hookimpl
        def xpu_select_grf(self, kernel):
            return xpu_core.GrfChoice(mode="256", reason=f"from {kernel.origin}")

    with xpu_core.activate(device="cpu", target="pvc", plugins=[Policy()]) as runtime:
        ours(wave)(torch.randn(64))
    assert [(kernel.grf, kernel.reason) for kernel in runtime.report().kernels] == [(256, "from inductor")]


def test_the_measure_policy_waits_for_the_first_launch(launches):
    compiled, x = ours(wave, options={"policy": "measure"}), torch.randn(64)
    for _ in range(2):
        assert_close(compiled(x), wave(x))
    assert [kernel.decided_by for kernel in xpu_core.active().report().kernels] == ["measure"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"traget": "pvc"}}, "has an option traget. Did you mean target"),
        ({"options": {"max_autotun": True}}, "Did you mean max_autotune"),
        ({"options": {"policy": "best"}}, "policy"),
        ({"options": {"target": "pvx"}}, "Unknown target pvx"),
        ({"options": {"max_autotune": "yes"}}, "max_autotune"),
        ({"options": {"cpp_wrapper": True}}, "cpp_wrapper bypasses"),
        ({"mode": "fastest"}, "fastest"),
    ],
)
def test_wrong_options_are_named(arguments, message):
    with pytest.raises(BackendCompilerFailed, match=message) as raised:
        ours(wave, **arguments)(torch.randn(8))
    assert isinstance(raised.value.inner_exception, xpu_core.ConfigError)
    assert xpu_core.active() is None


def test_meta_tensors_are_refused_with_the_way_to_a_report():
    with pytest.raises(BackendCompilerFailed, match=r"to_empty.*build_only") as raised:
        ours(wave)(torch.empty(8, device="meta"))
    assert isinstance(raised.value.inner_exception, xpu_core.ArgumentError)


def test_flex_attention_is_refused_on_the_cpu_device():
    from torch.nn.attention.flex_attention import flex_attention

    with pytest.raises(BackendCompilerFailed, match="Use scaled_dot_product_attention"):
        ours(lambda x: flex_attention(x, x, x))(torch.randn(1, 2, 128, 16))


def test_a_plain_graph_that_launches_by_itself_is_left_to_inductor_with_a_note():
    x = torch.randn(8)
    with xpu_core.activate(device="cpu") as runtime:
        assert_close(torch.compile(wave, options={"cpp_wrapper": True})(x), wave(x))
    assert runtime.report().kernels == ()
    assert "cpp_wrapper" in runtime.report().notes[0]
