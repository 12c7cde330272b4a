"""cross_entropy and linear_cross_entropy."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xpu_core_kernels
from ops.helpers import (
    BF16,
    DEVICE,
    F16,
    F32,
    arguments,
    assert_identical,
    check,
    compare,
    labels,
    randn,
    results,
)
from xpu_core_kernels import cross_entropy, linear_cross_entropy
from xpu_core_kernels._lib.public import FORMULAS
from xpu_core_kernels._ops.losses import chunks as chunking

both_losses = pytest.mark.parametrize("op", ["cross_entropy", "linear_cross_entropy"])
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
EVERYTHING = {"label_smoothing": 0.1, "softcap": 2.0, "z_loss": 0.01}


def class_weights(op, classes, dtype=F32):
    return {"weight" if op == "cross_entropy" else "class_weight": (torch.rand(classes) + 0.5).to(DEVICE, dtype)}


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of 16 classes, and room to keep two of them for 37 tokens, so that all three kinds of chunk occur."""
    monkeypatch.setattr(chunking, "CHUNK_CLASSES", 16)
    monkeypatch.setattr(chunking, "KEPT_BYTES", 2 * 37 * 16 * 4 + 100)


@both_losses
@every_reduction
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"z_loss": 0.01}, EVERYTHING], ids=str)
@pytest.mark.usefixtures("small_chunks")
def test_options(op, reduction, weighted, options):
    weights = class_weights(op, 128) if weighted else {}
    check(op, *arguments(op, rows=37, width=128), reduction=reduction, **options, **weights)


@pytest.mark.parametrize("softcap", [2.0, 50.0])
def test_every_option_on_a_wide_bfloat16_vocabulary(softcap):
    logits, target = randn(9, 32000, dtype=BF16, scale=3.0), labels(9, classes=32000)
    options = {**EVERYTHING, "softcap": softcap, **class_weights("cross_entropy", 32000, BF16)}
    check("cross_entropy", logits, target, **options)


@pytest.mark.parametrize("shape", [(64,), (5, 64, 7), (3, 64, 2, 5)])
@every_reduction
def test_the_classes_are_the_second_dimension(shape, reduction):
    target = labels(*shape[:1], *shape[2:], classes=64) if len(shape) > 1 else torch.tensor(3, device=DEVICE)
    check("cross_entropy", randn(*shape, dtype=BF16), target, reduction=reduction)


@every_reduction
@pytest.mark.parametrize("shape", [(37, 128), (5, 128, 7)])
@pytest.mark.parametrize("everything", [False, True])
def test_class_probabilities_as_the_target(reduction, shape, everything):
    options = EVERYTHING | class_weights("cross_entropy", 128) if everything else {}
    target = randn(*shape, grad=False).softmax(1).requires_grad_()
    check("cross_entropy", randn(*shape), target, reduction=reduction, **options)


@both_losses
def test_a_class_as_ignore_index(op):
    *floats, target = arguments(op, rows=37)
    check(op, *floats, target.clamp(min=0), ignore_index=0)


def test_narrow_labels():
    logits, target = arguments("cross_entropy")
    target = target.clamp(min=0)
    assert_identical(cross_entropy(logits, target.to(torch.uint8)), cross_entropy(logits, target))


@both_losses
@every_reduction
def test_every_label_ignored(op, reduction):
    *floats, target = arguments(op, rows=4)
    args = [*floats, torch.full_like(target, -100)]
    check(op, *args, reduction=reduction)
    assert not any(grad.any() for grad in results(getattr(xpu_core_kernels, op), args, {"reduction": reduction})[1:])


@both_losses
@pytest.mark.parametrize("label", [64, -1, 2**32 + 3, -(2**62)])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_label_out_of_range_makes_its_loss_and_gradient_nan(op, label, weighted):
    args, function = arguments(op), getattr(xpu_core_kernels, op)
    options = class_weights(op, 64) if weighted else {}
    args[-1][2] = label
    losses, grad, *_ = results(function, args, {"reduction": "none", **options})
    assert losses.isnan().tolist() == grad.isnan().all(1).tolist() == [row == 2 for row in range(6)]
    assert function(*args, **options).isnan()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_large_logits_keep_their_digits(smoothing):
    logits, target = randn(37, 128, mean=1e4), labels(37, classes=128)
    check("cross_entropy", logits, target, reduction="none", label_smoothing=smoothing)


@pytest.mark.parametrize("width", [64, 70000])
def test_masked_classes_and_special_rows(width):
    logits = randn(8, width, grad=False)
    logits[0, : width - 3] = logits[1] = logits[2, -1] = float("-inf")
    logits[3, 5] = float("inf")
    logits[4, 7] = float("nan")
    check("cross_entropy", logits.requires_grad_(), torch.full((8,), width - 1, device=DEVICE), reduction="none")


def test_other_users_of_the_logits_see_them_unchanged():
    target, other = labels(37, classes=64), labels(37, classes=64)

    def two_losses(loss):
        def run(z):
            p = z.softmax(-1)
            return loss(p, target.to(z.device)) + loss(p, other.to(z.device)), p

        return run

    compare(two_losses(cross_entropy), two_losses(FORMULAS["cross_entropy"]), [randn(37, 64)])


def test_in_place_puts_the_gradient_where_the_logits_were():
    logits, target = arguments("cross_entropy")
    expected = results(cross_entropy, [logits, target])
    copy = logits.clone()
    actual = results(cross_entropy, [copy, target], {"in_place": True})
    assert_identical(actual, expected)
    assert actual[1].data_ptr() == copy.data_ptr()


def test_in_place_fails_aloud_if_the_logits_were_still_needed():
    z, target = arguments("cross_entropy")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        cross_entropy(z.softmax(-1), target, in_place=True).backward()


@settings(max_examples=25)
@given(
    tokens=st.integers(1, 50),
    hidden=st.integers(1, 50),
    classes=st.sampled_from([16, 48, 120, 128]),
    kept=st.integers(0, 5000),
    trained=st.tuples(st.booleans(), st.booleans(), st.booleans()).filter(any),
)
def test_where_the_logits_wait_changes_nothing(tokens, hidden, classes, kept, trained):
    shapes = [(tokens, hidden), (classes, hidden), (classes,)]
    x, weight, bias = (randn(*shape, dtype=BF16, grad=grad) for shape, grad in zip(shapes, trained, strict=True))
    args = [x, weight, labels(tokens, classes=classes)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunking, "CHUNK_CLASSES", 16)
        all_kept = results(linear_cross_entropy, args, {"bias": bias})
        patch.setattr(chunking, "KEPT_BYTES", kept)
        assert_identical(results(linear_cross_entropy, args, {"bias": bias}), all_kept)
        assert_identical(results(linear_cross_entropy, args, {"bias": bias, "low_memory": True}), all_kept)


@pytest.mark.usefixtures("small_chunks")
def test_a_second_backward_pass_after_the_first_used_up_the_logits():
    args = arguments("linear_cross_entropy", rows=37, width=128)
    loss = linear_cross_entropy(*args)
    first = torch.autograd.grad(loss, args[:2], retain_graph=True)
    assert_identical(torch.autograd.grad(loss, args[:2]), first)


@pytest.mark.usefixtures("small_chunks")
def test_batches_of_sequences_with_a_bias():
    args = randn(3, 12, 16), randn(120, 16, scale=0.25), labels(3, 12, classes=120)
    check("linear_cross_entropy", *args, bias=randn(120), reduction="none")


def test_error_does_not_grow_with_the_number_of_chunks(monkeypatch):
    args = [randn(1024, 32, dtype=BF16), randn(256, 32, dtype=BF16, scale=0.2), labels(1024, classes=256)]
    for classes_per_chunk in (256, 1):
        monkeypatch.setattr(chunking, "CHUNK_CLASSES", classes_per_chunk)
        compare(functools.partial(linear_cross_entropy, low_memory=True), FORMULAS["linear_cross_entropy"], args)


def test_a_loss_scale_protects_small_float16_gradients():
    x, weight = randn(2048, 16, dtype=F16), randn(128, 16, dtype=F16, scale=0.25)
    scale = torch.tensor(2.0**14, dtype=F16, device=DEVICE)
    check("linear_cross_entropy", x, weight, labels(2048, classes=128), grads=[scale])


def test_ignored_labels_under_torch_compile():
    torch.compiler.reset()
    args = [randn(256, 32), randn(4096, 32, scale=0.2), labels(256, classes=4096)]
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager")
    assert_identical(results(compiled, args), results(linear_cross_entropy, args))
    check("linear_cross_entropy", *args)


def test_a_small_head_keeps_few_logits():
    x, weight, saved = randn(512, 16), randn(16384, 16, grad=False), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.nbytes) or each, lambda each: each):
        linear_cross_entropy(x, weight, labels(512, classes=16384))
    assert max(saved) <= 1.5 * weight.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize(("low_memory", "gib"), [(False, 2.0), (True, 1.2)])
def test_memory_for_a_llama_head(low_memory, gib):
    gpu = torch.get_device_module(DEVICE)
    x, weight = (torch.randn(rows, 4096, device=DEVICE, dtype=BF16, requires_grad=True) for rows in (8192, 128256))
    args = [x, weight, labels(8192, classes=128256)]
    results(linear_cross_entropy, args)
    gpu.reset_peak_memory_stats()
    before = gpu.memory_allocated()
    results(linear_cross_entropy, args, {"low_memory": low_memory})
    assert gpu.max_memory_allocated() - before <= gib * 2**30
