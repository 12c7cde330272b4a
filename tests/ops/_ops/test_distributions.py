"""linear_logprobs, linear_kl_div and linear_jsd, beyond what all ops promise."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import xpu_core
import xpu_core_kernels as ops
from ops.helpers import BF16, DEVICE, F16, F32, arguments, assert_identical, check, compare, labels, randn, results
from ops.spills import assert_lean, build
from xpu_core._model.chips import KNOWN_TARGETS
from xpu_core_kernels._lib.public import FORMULAS
from xpu_core_kernels._ops.losses import chunks
from xpu_core_kernels._ops.losses.distributions import passes
from xpu_core_kernels._ops.losses.distributions.operator import checked_model, score

every_distribution = pytest.mark.parametrize("op", ["linear_logprobs", "linear_kl_div", "linear_jsd"])
some_dtypes = pytest.mark.parametrize("dtype", [F32, *(pytest.param(d, marks=pytest.mark.slow) for d in (BF16, F16))])


@pytest.fixture
def small_chunks(monkeypatch):
    """Several chunks of tokens and of classes, of which some are borrowed, some kept and some computed again."""
    monkeypatch.setattr(passes, "WORKSPACE", 2048)
    monkeypatch.setattr(passes, "STEP", 16)


def only_logprobs(function):
    return lambda *args, **options: function(*args, **options).logprobs


def problem(op, dtype=F32, rows=70, classes=301):
    """Arguments with a bias and ignored tokens."""
    options = {"bias": randn(classes, dtype=dtype)}
    if op != "linear_logprobs":
        options |= {"teacher_bias": randn(classes, dtype=dtype, grad=False), "target": labels(rows, classes=classes)}
    return arguments(op, rows, classes, dtype), options


@every_distribution
@some_dtypes
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.usefixtures("small_chunks")
def test_chunks_with_a_bias_and_a_temperature(op, dtype, frozen):
    args, options = problem(op, dtype)
    args[1].requires_grad_(not frozen)
    options["bias"].requires_grad_(not frozen)
    check(op, *args, **options, temperature=0.7)
    if op == "linear_logprobs":
        compare(only_logprobs(ops.linear_logprobs), only_logprobs(FORMULAS[op]), args, options)
    else:
        check(op, *args, **options, reduction="none")


@pytest.mark.slow
@every_distribution
@some_dtypes
def test_caps(op, dtype):
    args, options = problem(op, dtype)
    check(op, *args, **options, softcap=1.5, temperature=2.0)
    if op != "linear_logprobs":
        check(op, *args, **options, teacher_softcap=2.0, reduction="none")


@some_dtypes
@pytest.mark.parametrize("beta", [0.0, 0.001, 0.3, 0.999, 1.0])
def test_every_mixture(beta, dtype):
    args, options = problem("linear_jsd", dtype)
    check("linear_jsd", *args, **options, beta=beta, reduction="none")
    check("linear_jsd", *args, **options, beta=beta, reduction="sum")


@every_distribution
def test_every_length_of_a_rows_padding(op):
    for classes in range(97, 104):
        check(op, *arguments(op, rows=19, width=classes))


def test_kl_div_is_pytorchs():
    x, weight, teacher_x, teacher_weight = arguments("linear_kl_div")
    student, teacher = (x @ weight.T).log_softmax(-1), (teacher_x @ teacher_weight.T).softmax(-1)
    expected = torch.nn.functional.kl_div(student, teacher, reduction="batchmean")
    torch.testing.assert_close(ops.linear_kl_div(x, weight, teacher_x, teacher_weight), expected)


def test_a_gradient_through_the_entropy_alone():
    pair = [lambda *args, f=f: f(*args).entropy for f in (ops.linear_logprobs, FORMULAS["linear_logprobs"])]
    compare(*pair, arguments("linear_logprobs", rows=37))


@pytest.mark.usefixtures("small_chunks")
def test_a_second_backward_pass_finds_the_borrowed_memory_gone():
    args = arguments("linear_logprobs", rows=70, width=301)
    loss = ops.linear_logprobs(*args).logprobs.square().sum()
    first = torch.autograd.grad(loss, args[:2], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, args[:2]), first)


@pytest.mark.parametrize(("op", "products"), [("linear_logprobs", 2), ("linear_jsd", 3)])
def test_a_frozen_head_takes_one_product_beyond_its_logits(op, products, monkeypatch):
    def counted(function):
        def call(*args):
            with FlopCounterMode(display=False) as counter:
                result = function(*args)
            flops.append(counter.get_total_flops())
            return result

        return call

    flops = []
    for module, name in ((passes, "forward"), (chunks, "head_gradients")):
        monkeypatch.setattr(module, name, counted(getattr(module, name)))
    x, weight = randn(40, 16), randn(64, 16, grad=False)
    if op == "linear_logprobs":
        ops.linear_logprobs(x, weight, labels(40, classes=64)).logprobs.sum().backward()
    else:
        ops.linear_jsd(x, weight, randn(40, 16), weight).backward()
    assert flops == [products * 2 * 40 * 16 * 64, 0]


@pytest.mark.parametrize("shape", [(), (2, 1, 5)])
def test_any_number_of_dimensions_and_an_ignored_class(shape):
    x, weight, target = randn(*shape, 16), randn(64, 16), torch.randint(3, shape, device=DEVICE, dtype=torch.int32)
    check("linear_logprobs", x, weight, target, ignore_index=1)
    assert ops.linear_jsd(x, weight, x, weight, target=target, reduction="none").shape == shape


def test_the_first_of_equal_logits_is_predicted():
    x, weight, bias = randn(3, 16), torch.zeros(9000, 16, device=DEVICE), torch.zeros(9000, device=DEVICE)
    bias[[4100, 4101, 8999]] = 1.0
    assert ops.linear_logprobs(x, weight, labels(3, classes=9, ignored=0), bias=bias).predicted.tolist() == [4100] * 3


@every_distribution
def test_classes_that_a_bias_rules_out(op):
    args, options = problem(op, classes=5000)
    for name in options.keys() - {"target"}:
        options[name].detach()[:4500] = -math.inf
    if op == "linear_logprobs":
        args[2] = args[2].clamp(min=4500)
    assert all(each.isfinite().all() for each in results(getattr(ops, op), args, options))
    check(op, *args, **options)


@every_distribution
def test_large_logits(op):
    args, options = problem(op)
    for tensor, scale in ((args[0], 300), (args[1], 1), (options["bias"], 1)):
        tensor.detach().mul_(32 * scale).round_().div_(32)  # Their products are then exact in any order.
    check(op, *args, **options)


def test_a_student_that_equals_its_teacher_has_no_loss_and_no_gradient():
    x, weight = randn(9, 16), randn(301, 16)
    for op in (ops.linear_kl_div, ops.linear_jsd):
        assert all(each.abs().max() < 1e-7 for each in results(lambda *head, op=op: op(*head, *head), [x, weight]))


def test_a_label_out_of_range_gives_nan_for_its_token_only():
    x, weight, _ = arguments("linear_logprobs", rows=4)
    logprobs, entropy, _ = ops.linear_logprobs(x, weight, torch.tensor([64, 3, -1, 2**40], device=DEVICE))
    logprobs.sum().backward()
    assert logprobs.isnan().tolist() == x.grad.isnan().any(1).tolist() == [True, False, True, True]
    assert entropy.isfinite().all()


def test_an_ignored_token_gets_zeros_whatever_its_logits_and_incoming_gradient():
    x, weight, _ = arguments("linear_logprobs", rows=2)
    x.detach()[1] = math.nan
    output = ops.linear_logprobs(x, weight, torch.tensor([3, -100], device=DEVICE))
    assert [each[1].item() for each in output] == [0, 0, -1]
    incoming = torch.tensor([1.0, math.nan], device=DEVICE)
    for count in (1, 2):
        (dx,) = torch.autograd.grad(output[:count], x, [incoming] * count, retain_graph=True)
        assert dx[0].abs().min() > 0
        assert_identical(dx[1], torch.zeros_like(dx[1]))


def test_the_mean_of_no_tokens_is_nan_with_zero_gradients():
    target = torch.full((6,), -100, device=DEVICE)
    loss, *grads = results(ops.linear_jsd, arguments("linear_jsd"), {"target": target})
    assert loss.isnan()
    assert not any(grad.any() for grad in grads)


@pytest.mark.slow
def test_a_scaled_loss_keeps_small_float16_gradients():
    args, incoming = arguments("linear_logprobs", rows=9, width=50000, dtype=F16), torch.full((9,), 1024.0)
    compare(only_logprobs(ops.linear_logprobs), only_logprobs(FORMULAS["linear_logprobs"]), args, grads=[incoming])


@pytest.mark.slow
def test_a_teacher_of_another_dtype():
    args = arguments("linear_jsd", rows=37)[:2] + arguments("linear_jsd", rows=37, dtype=BF16)[2:]
    check("linear_jsd", *args, reduction="none")


@pytest.mark.parametrize(
    ("op", "options", "error", "message"),
    [
        ("linear_logprobs", {"temperature": 0}, ops.InputError, "temperature is 0.0; pass a positive"),
        ("linear_logprobs", {"temperature": torch.ones(())}, ops.InputTypeError, "pass a Python number"),
        ("linear_logprobs", {"bias": randn(64, dtype=BF16)}, ops.InputTypeError, "bias is torch.bfloat16 but x is"),
        ("linear_kl_div", {"teacher_softcap": -1}, ops.InputError, "teacher_softcap is -1.0"),
        ("linear_kl_div", {"reduction": "batchmean"}, ops.InputError, '"mean", "sum" or "none"'),
        ("linear_kl_div", {"target": labels(5, classes=9)}, ops.InputError, r"pass one of shape \(6,\)"),
        ("linear_jsd", {"beta": 1.5}, ops.InputError, "beta is 1.5; pass a value from 0 to 1"),
    ],
)
def test_wrong_options(op, options, error, message):
    with pytest.raises(error, match=f"{op}: .*{message}"):
        getattr(ops, op)(*arguments(op), **options)


def test_a_teacher_with_another_vocabulary_is_refused():
    with pytest.raises(ops.InputError, match=r"\(6, 64\) and the teacher's \(6, 65\)"):
        ops.linear_jsd(*arguments("linear_jsd")[:2], *arguments("linear_jsd", width=65)[2:])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("target", KNOWN_TARGETS)
def test_no_option_spills_on_an_intel_gpu(target, dtype):
    with xpu_core.activate(device="cpu", target=target, build_only=True) as runtime:
        for softcap in (None, 30.0):
            build("linear_logprobs", 50257, dtype, softcap=softcap)
            x, weight, target = (each.detach().cpu() for each in arguments("linear_logprobs", dtype=dtype))
            model = checked_model("test", passes.Head(x.requires_grad_(), weight, None), 1.0, softcap)
            score(model, target, -100, moments=True).value.sum().backward()
            for beta in (0.0, 0.5, 1.0):
                build("linear_jsd", 50257, dtype, beta=beta, softcap=softcap, teacher_softcap=softcap)
        assert_lean(runtime.report().kernels)
