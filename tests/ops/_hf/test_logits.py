"""Logits that a fused loss did not need are made when they are read."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from accelerate.utils import convert_to_fp32, send_to_device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ops.helpers import BF16, DEVICE
from ops.models import VOCABULARY, batch, build, has_made_logits
from xpu_core_kernels import UnsupportedError, patch

pytestmark = pytest.mark.filterwarnings("error:patch")
HEAD = "linear_cross_entropy"


def pair(model_type="llama", **settings):
    ours, original = (build(model_type, DEVICE, use_cache=False, **settings) for _ in range(2))
    patch(ours, only=HEAD)
    return ours, original


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + x)
    backward = staticmethod(lambda ctx, dy: 2 * dy)


def peeked(output):
    with torch.inference_mode():
        output[1].argmax(-1)
    return output[1]


READERS = {
    "attribute": (True, lambda output: output.logits),
    "key": (True, lambda output: output["logits"]),
    "slice": (True, lambda output: output[:2][1]),
    "values": (True, lambda output: list(output.values())[1]),
    "widened": (True, lambda output: convert_to_fp32(output).logits),
    "tuple": (False, lambda output: output[1]),
    "converted": (False, lambda output: output[1].to(BF16).float()),
    "autograd function": (False, lambda output: Doubled.apply(output[1])),
    "in place": (False, lambda output: output[1].mul_(3)),
    "first without gradients": (False, peeked),
    "compiled": (False, lambda output: torch.compile(lambda x: x.sin(), backend="aot_eager")(output[1])),
}


def z_loss_step(model, read, call=None, **options):
    model.zero_grad()
    output = (call or model)(**batch(DEVICE), **options)
    logits = read(output)
    (output[0] + logits.logsumexp(-1).square().mean()).backward()
    return logits, {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
@pytest.mark.parametrize("reader", READERS)
def test_they_are_the_same_however_they_are_read(reader, model_type):
    is_dict, read = READERS[reader]
    ours, original = (z_loss_step(model, read, return_dict=is_dict) for model in pair(model_type))
    assert type(ours[0]) is torch.Tensor
    torch.testing.assert_close(ours, original)


def test_an_encoder_decoders_output_keeps_its_positions():
    sizes = {"d_model": 64, "d_ff": 128, "d_kv": 32, "num_layers": 1, "num_heads": 2, "vocab_size": VOCABULARY}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, use_cache=False, dropout_rate=0)
    model = transformers.T5ForConditionalGeneration(config).to(DEVICE)
    expected = model(**batch(DEVICE))
    assert patch(model).replaced[""] == HEAD
    output = model(**batch(DEVICE))
    assert isinstance(output, type(expected))
    assert (list(output), has_made_logits(output)) == (list(expected), False)
    torch.testing.assert_close(output[:], expected[:])


def test_an_output_may_be_pickled_and_changed():
    output, expected = (model(**batch(DEVICE)) for model in pair())
    loaded = pickle.loads(pickle.dumps(output))
    assert type(loaded) is type(expected)
    torch.testing.assert_close(loaded, expected)
    output.logits = None
    assert output.logits is None


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [each for each in tree_leaves(result) if torch.is_tensor(each) and each.shape[-1:] == (4096,)]
        if "xpu_core_kernels" not in str(function):
            self.size = max([self.size, *(each.untyped_storage().nbytes() for each in tensors if each.ndim > 2)])
        return result


def test_unread_they_take_no_memory_and_hold_no_copy_of_the_head():
    model, _ = pair(vocab_size=4096)
    with Largest() as largest, torch.autocast(DEVICE, BF16):
        output = send_to_device(convert_to_fp32(model(**batch(DEVICE))), DEVICE)
    output["loss"].backward()
    unread = dict(output.items())["logits"]
    assert (unread.shape, unread.dtype, unread.requires_grad) == ((4, 16, 4096), torch.float32, True)
    assert largest.size <= 4
    assert not [
        each
        for each in gc.get_objects()
        if type(each) is torch.Tensor and each.shape == (4096, 64) and each.dtype == BF16
    ]
    loss, hidden = output.loss, weakref.ref(unread._form.x)
    del output, unread
    assert (hidden(), loss.requires_grad) == (None, True)


def merge(model):
    model.lm_head.weight.data += 1e-3 * torch.randn(VOCABULARY, 1, device=DEVICE) * torch.randn(64, device=DEVICE)


CHANGES = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=1e-3).step(),
    "fused adam": lambda model: torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True).step(),
    "through data": merge,
    "one element": lambda model: model.lm_head.weight.data[5, 7].add_(0.01),
    "to": lambda model: model.to(BF16),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_the_weights_have_changed_they_are_an_error_unless_they_were_read(change):
    model, original = pair()
    early, late = model(**batch(DEVICE)), model(**batch(DEVICE))
    logits = early.logits
    late.loss.backward()
    CHANGES[change](model)
    with pytest.raises(UnsupportedError, match="have changed since the forward pass"):
        _ = late.logits
    torch.testing.assert_close(logits, original(**batch(DEVICE)).logits)


def test_they_may_be_read_after_the_backward_pass():
    ours, original = pair()
    output = ours(**batch(DEVICE))
    output.loss.backward()
    torch.testing.assert_close(output.logits, original(**batch(DEVICE)).logits)


@pytest.mark.parametrize("watch", [torch.Tensor.retain_grad, lambda logits: logits.register_hook(torch.neg)])
def test_the_fused_losss_gradient_for_them_is_refused_and_not_left_out(watch):
    model, _ = pair()
    loss, logits = model(**batch(DEVICE), return_dict=False)
    watch(logits)
    with pytest.raises(UnsupportedError, match="skip_logits=False"):
        loss.backward()


def test_so_is_a_gradient_that_ends_at_them():
    model, _ = pair()
    loss, logits = model(**batch(DEVICE), return_dict=False)
    total = loss + logits.square().mean()
    torch.autograd.grad(total, model.lm_head.weight, retain_graph=True)
    with pytest.raises(UnsupportedError, match="skip_logits=False"):
        torch.autograd.grad(total, logits)


TOTALS = {
    "loss": lambda loss, logits: 2 * loss,
    "both": lambda loss, logits: loss + logits.square().mean(),
    "sum": lambda loss, logits: loss + logits.sum() / logits.numel(),  # whose gradient is one expanded element
}


def total_and_tensors(model, total, is_dict):
    """A total, the logits, and tensors that come before them."""
    output = model(**batch(DEVICE), output_hidden_states=True, return_dict=is_dict)
    return total(output[0], output[1]), output[1], [output[2][0], model.lm_head.weight]


@pytest.mark.parametrize("is_dict", [False, True])
@pytest.mark.parametrize("earlier", [slice(0), slice(1), slice(1, 2)], ids=["alone", "hidden", "weight"])
@pytest.mark.parametrize("total", TOTALS)
def test_so_is_one_for_them_beside_earlier_tensors(total, earlier, is_dict):
    total, logits, tensors = total_and_tensors(pair()[0], TOTALS[total], is_dict)
    with pytest.raises(UnsupportedError, match="skip_logits=False"):
        torch.autograd.grad(total, [logits, *tensors[earlier]], allow_unused=True)


@pytest.mark.parametrize("total", TOTALS)
def test_the_earlier_tensors_alone_get_their_whole_gradient(total):
    found = [total_and_tensors(model, TOTALS[total], True) for model in pair()]
    torch.testing.assert_close(*(torch.autograd.grad(total, tensors) for total, _, tensors in found))


def test_so_do_the_logits_where_the_fused_loss_plays_no_part():
    found = [total_and_tensors(model, lambda loss, logits: logits.square().mean(), True) for model in pair()]
    torch.testing.assert_close(*(torch.autograd.grad(total, [logits, *tensors]) for total, logits, tensors in found))


def test_a_second_backward_pass_needs_the_graph_retained():
    model, _ = pair()
    output = model(**batch(DEVICE))
    output.loss.backward(retain_graph=True)
    output.logits.sum().backward(retain_graph=True)
    output.loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        output.logits.sum().backward()


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("reader", ["widened", pytest.param("tuple", marks=pytest.mark.slow)])
def test_a_compiled_model_gives_them_too_from_one_graph(reader, is_inside):
    torch.compiler.reset()
    (ours, original), (is_dict, read) = pair("gemma2", num_hidden_layers=1), READERS[reader]
    expected = z_loss_step(original, read)

    def call(**inputs):
        output = ours(**inputs)
        return (output[0], read(output) * 1) if is_inside else convert_to_fp32(output)

    call = torch.compile(call, fullgraph=True, backend="aot_eager")
    actual = z_loss_step(ours, lambda output: output[1] * 1, call, return_dict=is_dict)
    torch.testing.assert_close(actual, expected)
    if is_dict and not is_inside:
        output = call(**batch(DEVICE), return_dict=is_dict)
        assert not has_made_logits(output)
        merge(ours)
        with pytest.raises(UnsupportedError, match="have changed"):
            copy.copy(output)
