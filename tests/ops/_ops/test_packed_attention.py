"""Attention over a flat list of tokens, on each of its three paths."""

import math

import pytest
import torch

import xpu_core
from ops.helpers import BF16, DEVICE, F16, F32, compare, randn, results
from xpu_core_kernels._hf.packing import layout
from xpu_core_kernels._ops.attention import packed
from xpu_core_kernels._ops.attention.packed.visibility import Visibility


def documents(*lengths):
    return layout.in_rows(torch.arange(sum(lengths)).split(lengths), None)


def padded():
    columns = torch.arange(45)
    return layout.in_rows(layout.documents(2, 45, None), torch.stack([columns >= 7, columns < 30]))


def replies():
    ids = torch.stack([torch.arange(50).where(torch.arange(50) < shared, 99 + shared) for shared in (20, 20, 33, 50)])
    ids[1, 20:], everything = 77, torch.ones(4, 50, dtype=torch.bool)
    rows, positions = layout.documents(4, 50, None), torch.arange(50).expand(4, 50)
    return layout.pack(rows, ids, positions, everything, everything, math.inf).layout


LAYOUTS = {
    "documents": documents(70, 1, 9, 33),
    "window": documents(70, 40).within(20),
    "padded": padded(),
    "replies": replies(),
}


def attend(tokens, softcap):
    """Ours, and what an unpatched model runs under a mask: PyTorch's attention where it serves, or the formula."""
    visibility = Visibility(*tokens[:2], torch.device(DEVICE))

    def ours(q, k, v, sinks=None):
        return packed.packed_attention(q, k, v, visibility, softcap=softcap, sinks=sinks)

    def formula(q, k, v, sinks=None):
        index = torch.arange(len(q), device=q.device)
        seen = (index <= index[:, None]) & (index[:, None] < tokens.ends.to(q.device))
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1).transpose(0, 1) for each in (k, v))
        if softcap is None and sinks is None:
            return torch.nn.functional.scaled_dot_product_attention(q.transpose(0, 1)[None], k[None], v[None], seen)[
                0
            ].transpose(0, 1)
        scores = q.transpose(0, 1) @ k.mT / math.sqrt(q.shape[-1])
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        scores = scores.to(torch.promote_types(q.dtype, F32)).masked_fill(~seen, -1e30)
        if sinks is not None:
            scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(-1, len(q), 1)], -1)
        return ((scores.softmax(-1)[..., : len(q)] * seen).to(v.dtype) @ v).transpose(0, 1)

    return ours, formula


def operands(tokens, dtype, size=32, sinks=False):
    count = len(tokens.ends)
    return [randn(count, heads, size, dtype=dtype) for heads in (4, 2, 2)] + [randn(4, dtype=dtype)] * sinks


@pytest.mark.parametrize("dtype", [F32, BF16, pytest.param(F16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_plain", [True, False])
@pytest.mark.parametrize("name", LAYOUTS)
def test_it_matches_the_formula(name, is_plain, dtype, monkeypatch):
    monkeypatch.setattr(packed, "_CHUNK_SCORES", 1024)
    tokens = LAYOUTS[name]
    compare(*attend(tokens, None if is_plain else 2.0), operands(tokens, dtype, sinks=not is_plain))


def test_documents_never_see_each_other():
    tokens = LAYOUTS["documents"]
    for dtype, softcap in ((F32, None), (F32, 2.0), (BF16, 2.0)):
        (q, k, v), (ours, _) = operands(tokens, dtype), attend(tokens, softcap)
        gradients = torch.autograd.grad(ours(q, k, v)[71:80].square().sum(), (q, k, v))
        assert all(each[71:80].any() and not each[:71].any() and not each[80:].any() for each in gradients)


@pytest.mark.slow
@pytest.mark.parametrize("size", [24, 64, 80, 128, 256])
def test_head_sizes(size):
    tokens = LAYOUTS["window"]
    compare(*attend(tokens, 30.0), operands(tokens, BF16, size, sinks=True))


@pytest.mark.skipif(DEVICE != "cpu", reason="checks run on the CPU device")
@pytest.mark.parametrize(
    ("target", "size", "check"),
    [
        ("bmg", 64, "bounds,uninit,races,block_io"),
        *(pytest.param(*case, "all", marks=pytest.mark.slow) for case in [("bmg", 128), ("pvc", 128), ("lnl", 96)]),
    ],
)
def test_the_gpus_builds_are_right_clean_and_spill_nothing(target, size, check):
    tokens = padded()
    given = operands(tokens, BF16, size, sinks=True)
    with xpu_core.activate(device="cpu", target=target, check=check) as runtime:
        compare(*attend(tokens, 2.0), given)
        results(attend(tokens, None)[0], given[:3])
    assert [(each.name, each.spill_bytes) for each in runtime.report().kernels if each.spill_bytes] == []
    assert len({each.name for each in runtime.report().kernels}) == 3
