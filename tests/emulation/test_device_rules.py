"""One table of what a GPU accepts and refuses, for the emulated GPU and for a real one."""

import copy
import io
import pickle

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

# `g` is on the GPU and `h` on the host: a 4 x 4 matrix, with `0` a number, with `i` indices, and with `w` a weight.
REFUSED = """
g + h
h + g
g0 + h
h0.add_(g0)
h.mul_(g)
g.mul_(h)
g + torch.ones(1)
g == h
g @ h
torch.add(g, g, out=h)
torch.add(h, h, out=g)
torch.cat([g.sin(), 2 * h])
torch.cat([torch.tensor([]), g[0]])
torch.stack([g0, h0])
torch.where(h > 0, g, g)
torch.equal(g, h)
torch.allclose(g, h)
torch.einsum("ij,jk", g, h)
torch.isin(gi, hi)
torch.searchsorted(g[0], h[0])
torch.bucketize(g, h[0])
torch.lerp(g, h, 0.5)
torch._foreach_add([g], [h])
g.masked_fill(h > 0, 0)
g.masked_select(h > 0)
g.index_select(0, hi)
g.index_add(0, hi, g)
g.gather(0, hi[None])
g.scatter(0, hi[None], 1.0)
g.clamp(h)
g.repeat_interleave(hi, 0)
h[gi]
h[g > 0]
g.__setitem__(gi, h)
g + torch.from_numpy(numpy.ones(4, "float32"))
g + torch.tensor([g0, g0, g0, g0])
g + torch.arange(4)
g + g.cpu()
g + g.type(torch.FloatTensor)
g + h.pin_memory()
copy.deepcopy(g) + h
reloaded(g) + h
reloaded(g, map_location="cpu") + g
gradient_of(gw, gw * g) + h
gradient_of(hw, hw.to(gpu) * g) + g
nn.Linear(4, 4)(g)
nn.Linear(4, 4).to(gpu)(h)
nn.Embedding(4, 4).to(gpu)(hi)
nn.Embedding(4, 4)(gi)
nn.LayerNorm(4)(g)
nn.BatchNorm1d(4)(g)
nn.Conv1d(4, 4, 1)(g)
nn.LSTM(4, 4).to(gpu)(g, (h[:1], h[:1]))
functional.cross_entropy(g, hi)
functional.cross_entropy(g, gi, weight=h[0])
functional.mse_loss(g, h)
functional.scaled_dot_product_attention(*[g[None, None]] * 3, h > 0)
setattr(gw, "grad", h)
torch.inference_mode()(functional.linear)(g, h)
g.numpy()
g0.numpy()
gw.detach()[1:].numpy()
numpy.asarray(g)
numpy.array([g0, g0])
numpy.sum([g0])
g.pin_memory()
torch.ones(2, device=gpu, pin_memory=True)
torch.randn(2, device=gpu, generator=torch.Generator())
torch.randn(2, generator=torch.Generator(gpu))
torch.randperm(4, device=gpu, generator=torch.default_generator)
g.normal_(generator=torch.Generator())
g.multinomial(1, generator=torch.Generator())
nn.init.uniform_(gw, generator=torch.Generator())
next(iter(torch.utils.data.RandomSampler(range(4), generator=torch.Generator(gpu))))
rnn.pack_padded_sequence(g, 4 - gi)
torch.autocast(gpu.type)(functional.binary_cross_entropy)(g, g)
"""
# Each with the device of its result.
ACCEPTED = """
gpu: g * h0
gpu: h0 * g
gpu: g0 + h0
gpu: g.mul_(h0)
gpu: g * h0.double()
gpu: g > h0
gpu: g ** h0
gpu: torch.where(g > 0, g, h0)
gpu: torch.maximum(g, h0)
gpu: g.masked_fill(g > 0, h0)
gpu: g.fill_(h0)
cpu: h.fill_(g0)
gpu: g.copy_(h)
cpu: h.copy_(g)
gpu: g[hi]
gpu: g[h > 0]
gpu: g[[0, 1]]
gpu: g[numpy.arange(2)]
gpu: g[gi, hi]
cpu: h[gi[1]]
gpu: g.__setitem__(hi, 1.0) or g
cpu: h.__setitem__(gi, 1.0) or h
gpu: g.__setitem__(h > 0, h0) or g
gpu: g.__setitem__(0, h[0]) or g
cpu: h.__setitem__(0, g[0]) or h
gpu: g.view_as(h)
gpu: g0.expand_as(h)
gpu: g.reshape_as(h)
gpu: h.type_as(g)
cpu: g.type_as(h)
gpu: h.type(g.type())
gpu: g.new_tensor([1, 2])
gpu: g.new([1, 2])
gpu: g.new_ones(2)
cpu: g.new_ones(2, device="cpu")
cpu: torch.ones_like(g, device="cpu")
gpu: torch.rand_like(h, device=gpu)
gpu: torch.tensor([1.0], device=gpu, requires_grad=True)
cpu: torch.tensor([g0, g0])
gpu: torch.as_tensor(g)
gpu: torch.as_tensor(numpy.ones(2, "float32"), device=gpu)
gpu: torch.asarray(h, device=gpu)
gpu: torch.arange(gi[2], device=gpu)
cpu: torch.arange(gi[2])
cpu: torch.zeros(gi[2])
cpu: torch.full((2,), g0)
gpu: torch.tensor_split(g, hi)[1]
gpu: torch.ones(2, device=gpu, pin_memory=False)
gpu: h.pin_memory().to(gpu, non_blocking=True)
cpu: torch.from_numpy(g.numpy(force=True))
gpu: torch._foreach_mul([g], h0)[0]
cpu: torch._foreach_add([g, h], [g, h])[1]
gpu: functional.one_hot(gi)
gpu: functional.pad(g, (1, 1))
gpu: g.nonzero()
gpu: g.unique()
gpu: g.to_sparse()
gpu: g.to_sparse_csr() @ g
gpu: torch.sparse_coo_tensor(hi[None], h[0], device=gpu).to_dense()
gpu: torch.vmap(lambda row: row + torch.ones(4, device=row.device))(g)
gpu: torch.func.grad(lambda x: (x * g).sum())(g)
gpu: torch.inference_mode()(lambda: nn.Linear(4, 4).to(gpu)(h.to(gpu)))()
gpu: torch.distributions.Normal(g, 1.0).sample()
gpu: torch.randn(2, device=gpu, generator=torch.Generator(gpu).manual_seed(1))
gpu: torch.randn(2, device=gpu, generator=copy.deepcopy(torch.Generator(gpu)))
gpu: nn.LSTM(4, 4).to(gpu)(g)[0]
gpu: rnn.pad_packed_sequence(nn.GRU(1, 2).to(gpu)(rnn.pack_padded_sequence(g[..., None], hi + 1, False, False))[0])[0]
cpu: rnn.pack_padded_sequence(g, 4 - hi).batch_sizes
gpu: nn.TransformerEncoderLayer(4, 2, 8).to(gpu)(g[None])
gpu: torch.no_grad()(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).to(gpu).eval())(g[None])
gpu: functional.ctc_loss(g[:, None], gi[None, 1:2], hi[3:], hi[1:2])
gpu: reloaded(g)
gpu: reloaded(h, map_location=gpu)
gpu: pickle.loads(pickle.dumps(g))
gpu: copy.deepcopy(nn.Linear(4, 4).to(gpu)).weight
gpu: gradient_of(gw, gw[1:].cumsum(0)[:, hi])
gpu: gradient_of(gw, gw.cpu() * h)
cpu: gradient_of(hw, (hw * h).to(gpu) * g)
cpu: gradient_of(hw, g.copy_(hw))
cpu: gradient_of(h0.requires_grad_(), h0 * g)
gpu: trained(torch.optim.AdamW, gw)
gpu: trained(torch.optim.AdamW, gw, fused=True)
gpu: trained(torch.optim.SGD, gw, hw, momentum=0.9, foreach=True)
cpu: trained(torch.optim.Adam, hw, gw)
"""
# Each with the dtype of its result under autocast to float16. `n` is `g` in float16.
AUTOCAST = """
float16: g @ g
float16: functional.linear(g, gw, g[0])
float16: functional.conv1d(g, g[..., None])
float16: torch.einsum("ij,jk", g, g)
float16: functional.scaled_dot_product_attention(*[g[None, None]] * 3)
float16: torch.cat([n, n])
float16: n.mean()
float16: functional.gelu(n)
float16: n.sum(dtype=torch.float16)
float16: n.softmax(0, torch.float16)
float16: torch.addcmul(n, n, n)
float16: functional.avg_pool3d(n[None, None], 1)
float32: torch.addcmul(n, n, g)
float32: n.softmax(0)
float32: n.sum()
float32: n.cumsum(0)
float32: n.norm()
float32: n.exp()
float32: n**2
float32: functional.layer_norm(n, [4])
float32: functional.cross_entropy(n, gi)
float32: functional.mse_loss(n, n)
float32: functional.interpolate(n[None], 8)
float32: h @ h
float32: torch.autocast(gpu.type, enabled=False)(torch.mm)(g, g)
bfloat16: torch.autocast(gpu.type, torch.bfloat16)(torch.mm)(g, g)
float64: g.double() @ g.double()
int64: gi.sum()
"""


def reloaded(tensor, **options):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def gradient_of(leaf, result):
    result.sum().backward()
    return leaf.grad


def trained(optimizer, *weights, **options):
    for weight in weights:
        gradient_of(weight, weight.square())
    nn.utils.clip_grad_norm_(weights, 1.0)
    (optimizer := optimizer(weights, **options)).step()
    return list(optimizer.state[weights[0]].values())[-1]


def evaluate(expression, gpu):
    host = {"": torch.linspace(0.1, 0.9, 16).view(4, 4), "0": torch.tensor(2.0), "i": torch.arange(4)}
    host["w"] = host[""].clone()
    names = {f"h{kind}": each for kind, each in host.items()} | {
        f"g{kind}": each.to(gpu) for kind, each in host.items()
    }
    names["gw"].requires_grad_(), names["hw"].requires_grad_()
    modules = {"copy": copy, "pickle": pickle, "numpy": numpy, "functional": functional, "rnn": rnn}
    return eval(expression, globals() | modules | names | {"gpu": gpu, "n": names["g"].half()})


def rows(table):
    return [line.split(": ", 1) for line in table.strip().splitlines()]


@pytest.mark.parametrize("expression", REFUSED.strip().splitlines())
def test_refused(gpu, expression):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=r"(?i)device|cpu|cuda|autocast"):
        evaluate(expression, gpu)


@pytest.mark.parametrize(("device", "expression"), rows(ACCEPTED))
def test_accepted(gpu, device, expression):
    assert evaluate(expression, gpu).device == (gpu if device == "gpu" else torch.device("cpu"))


@pytest.mark.parametrize(("dtype", "expression"), rows(AUTOCAST))
def test_autocast(gpu, dtype, expression):
    with torch.autocast(gpu.type, torch.float16):
        assert evaluate(expression, gpu).dtype == getattr(torch, dtype)
