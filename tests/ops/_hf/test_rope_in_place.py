"""`patch` rotates heads in place where nothing else can see them or their gradients, and only there."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

from ops.helpers import DEVICE, randn
from ops.models import batch, build, gradients
from xpu_core_kernels import patch
from xpu_core_kernels._hf.proof import consumption
from xpu_core_kernels._ops.embeddings.rope import launch


@pytest.fixture(autouse=True)
def overwritten(monkeypatch):
    """The directions in which heads were overwritten."""
    seen, rotate = [], launch.rotate_in_place

    def noting(*args):
        seen.append("backward" if args[-1].inverse else "forward")
        return rotate(*args)

    monkeypatch.setattr(launch, "rotate_in_place", noting)
    monkeypatch.setattr(consumption, "_FEWEST_BYTES", 0)
    return seen


class Attention(nn.Module):
    """`before` sees the queries, and `after` gives the loss of the rotated ones."""

    def __init__(self, before=None, after=None):
        super().__init__()
        torch.manual_seed(0)
        self.q_proj, self.k_proj, self.kept = nn.Linear(8, 128), nn.Linear(8, 64, bias=False), []
        self.before, self.after = before or (lambda self, q: q), after or (lambda self, q: q.sin().sum())

    def heads(self, x):
        self.has_run = True  # With this effect it cannot be traced whole, as no real attention can.
        q, k = (layer(x).view(2, 5, -1, 64).transpose(1, 2) for layer in (self.q_proj, self.k_proj))
        return self.before(self, q), k

    def forward(self, x, cos, sin):
        q, k = self.heads(x)
        q, k = apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=1)
        return self.after(self, q) + k.cos().sum()


def assert_unnoticed(make, run=lambda model, *args: model(*args), context=contextlib.nullcontext):
    """The loss, the gradients and all that was kept are those of the unpatched module."""
    args, found = (randn(2, 5, 8), randn(1, 5, 16, grad=False), randn(1, 5, 16, grad=False)), []
    for is_patched in (True, False):
        model = make().to(DEVICE)
        assert not is_patched or patch(model).replaced[""] == "rope"
        with context():
            loss = run(model, *args)
        if loss.requires_grad:
            loss.backward()
        kept = [each() if callable(each) else each for each in model.kept]
        found.append([loss, [each.grad for each in model.parameters()], kept])
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_fresh_heads_and_gradients_are_overwritten(context, overwritten):
    assert_unnoticed(Attention, context=context)
    assert overwritten == ["forward", "backward"][: 1 + (context is contextlib.nullcontext)]


def keeping(select):
    return lambda self, q: (self.kept.append(select(q)), q)[1]


def through_storage(x):
    storage, (shape, strides, device) = x.untyped_storage(), (x.shape, x.stride(), x.device)
    return lambda: torch.empty(0, device=device).set_(storage, 0, shape, strides)


HOLDERS = {
    "itself": lambda x: x,
    "base": lambda x: x if x._base is None else x._base,
    "view": lambda x: x[0],
    "detached": lambda x: x.detach(),
    "data": lambda x: x.data,
    "storage": through_storage,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_heads_that_something_holds_are_not(holder, overwritten):
    assert_unnoticed(lambda: Attention(before=keeping(HOLDERS[holder])))
    assert not overwritten


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
def test_nor_what_a_hook_of_the_projection_kept(context, overwritten):
    def make():
        model = Attention()
        model.k_proj.register_forward_hook(lambda layer, args, output: model.kept.append(output))
        return model

    assert_unnoticed(make, context=context)
    assert not overwritten


def test_nor_what_autograd_saved(overwritten):
    assert_unnoticed(lambda: Attention(before=lambda self, q: q.tanh()))
    assert not overwritten


@pytest.mark.skipif(DEVICE != "cpu", reason="NumPy lends CPU memory")
def test_nor_memory_that_numpy_lent(overwritten):
    def lent(self, q):
        self.kept.append(q.detach().numpy().copy())
        return torch.from_numpy(self.kept[-1])

    assert_unnoticed(lambda: Attention(before=lent))
    assert not overwritten


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("before", [None, lambda self, q: q.tanh()], ids=["fresh", "saved"])
def test_a_checkpoint_may_overwrite_in_one_run_and_not_in_the_other(before, reentrant, overwritten):
    assert_unnoticed(lambda: Attention(before), lambda *args: checkpoint(*args, use_reentrant=reentrant))
    assert overwritten.count("forward") == (1 if before else 2)


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("holder", [*HOLDERS, None])
def test_a_gradient_is_overwritten_unless_a_hook_kept_it(holder, is_view, overwritten):
    def after(self, q):
        q.register_hook(lambda gradient: holder and self.kept.append(HOLDERS[holder](gradient)))
        return (q.transpose(1, 2) if is_view else q).sin().sum()

    assert_unnoticed(lambda: Attention(after=after))
    assert overwritten == ["forward", "backward"][: 1 + (holder is None)]


def test_nor_one_that_another_branch_still_needs(overwritten):
    def before(self, q):
        self.other = self.q_proj.bias.repeat(10).view(q.shape)  # made first, so its gradient is used last
        return q

    assert_unnoticed(lambda: Attention(before, lambda self, q: (q + self.other).sin().sum()))
    assert overwritten == ["forward"]


def test_nor_one_that_a_hook_of_the_node_will_see(overwritten):
    def after(self, q):
        q.grad_fn.register_hook(lambda inputs, outputs: self.kept.append(outputs[0].clone()))
        return q.sin().sum()

    assert_unnoticed(lambda: Attention(after=after))
    assert overwritten == ["forward"]


class ReadsThemAgain(Attention):
    def forward(self, x, cos, sin):
        q, k = self.heads(x)
        turned, k = apply_rotary_pos_emb(q, k, cos, sin)
        return (turned * q).sum() + k.cos().sum()


class HasAnotherName(Attention):
    def forward(self, x, cos, sin):
        q, k = self.heads(x)
        old = k
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return q.sin().sum() + (old * k).sum()


class CallsItTwice(Attention):
    def forward(self, x, cos, sin):
        q, k = self.heads(x)
        first = apply_rotary_pos_emb(q, k, cos, sin)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return (first[0] * q).sum() + k.cos().sum()


class HandlesErrors(Attention):
    def forward(self, x, cos, sin):
        q, k = self.heads(x)
        with contextlib.suppress(RuntimeError):
            q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return q.sin().sum() + k.cos().sum()


def rotate_and_add(q, k, cos, sin):
    turned, k = apply_rotary_pos_emb(q, k, cos, sin)
    return turned + q, k


class HelperReadsThemAgain(Attention):
    def forward(self, x, cos, sin):
        q, k = self.heads(x)
        q, k = rotate_and_add(q, k, cos, sin)
        return q.sin().sum() + k.cos().sum()


@pytest.mark.parametrize("make", [ReadsThemAgain, HasAnotherName, CallsItTwice, HandlesErrors, HelperReadsThemAgain])
def test_code_that_could_read_the_old_heads_gets_copies(make, overwritten):
    assert_unnoticed(make)
    assert not overwritten


@pytest.mark.parametrize(
    ("model_type", "settings", "is_overwritten"),
    [
        ("glm4", {"pad_token_id": 0}, True),
        ("qwen3_5_text", {"layer_types": ["full_attention"] * 2}, True),
        ("gpt_neox", {}, False),  # its values lie in the same tensor
        ("llama", {}, False),  # its heads turn whole
    ],
)
def test_models(model_type, settings, is_overwritten, overwritten):
    ours, original = (build(model_type, DEVICE, **settings) for _ in range(2))
    patch(ours, only=["rope"])
    torch.testing.assert_close(gradients(ours, **batch(DEVICE)), gradients(original, **batch(DEVICE)))
    assert overwritten == (["forward"] * 2 + ["backward"] * 2) * is_overwritten
