"""`mode="reduce-overhead"`: inference graphs are replayed, and give what the plain mode gives."""

import gc
import weakref

import pytest
import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from inductor.helpers import ours

pytestmark = pytest.mark.filterwarnings("error:.*without replay")


@pytest.fixture
def python_launches(monkeypatch):
    """The launches that Inductor's Python has made."""
    seen, run = [], CachingAutotuner.run
    monkeypatch.setattr(CachingAutotuner, "run", lambda *args, **kwargs: seen.append(1) or run(*args, **kwargs))
    return seen


@torch.no_grad()
def test_albert_is_replayed_and_follows_its_inputs_and_weights(launches, python_launches):
    from transformers import AlbertConfig, AlbertForMaskedLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "embedding_size": 32, "vocab_size": 64}
    model = AlbertForMaskedLM(AlbertConfig(**sizes, num_attention_heads=2, num_hidden_layers=1)).eval()
    compiled = torch.compile(model, mode="reduce-overhead")
    batches = [torch.randint(64, (2, 8)) for _ in range(4)]
    outputs = [compiled(batch).logits for batch in batches[:2]]
    assert python_launches
    python_launches.clear()
    launches.counts.clear()
    outputs += [compiled(batch).logits for batch in batches[2:]]
    assert not python_launches
    assert launches.counts
    torch.testing.assert_close(outputs, [model(batch).logits for batch in batches])  # none was overwritten
    model.predictions.dense.weight.mul_(2)
    torch.testing.assert_close(compiled(batches[0]).logits, model(batches[0]).logits)
    model.predictions.dense.weight.data = torch.randn(32, 32)
    for _ in range(3):
        torch.testing.assert_close(compiled(batches[0]).logits, model(batches[0]).logits)


def accumulate(total, x):
    total.add_(x.sum(0))
    y = x.cos() + total
    return y, y[1:], x[1:]


def test_mutations_views_and_changing_shapes(python_launches):
    compiled, totals = ours(accumulate, mode="reduce-overhead", dynamic=True), (torch.zeros(8), torch.zeros(8))
    for turn, rows in enumerate((3, 3, 5, 5, 3, 5, 3)):
        python_launches.clear()
        x = torch.randn(rows + 1, 8)[1:]
        with torch.inference_mode(False):
            results = compiled(totals[0], x)
        torch.testing.assert_close((results, totals[0]), (accumulate(totals[1], x), totals[1]))
        assert (results[1].data_ptr(), results[2].data_ptr()) == (results[0][1:].data_ptr(), x[1:].data_ptr())
        assert bool(python_launches) == (turn < 4)


def test_training_is_not_replayed_and_a_deleted_model_is_freed(launches):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()), torch.randn(4, 8)
    compiled = torch.compile(model, mode="reduce-overhead")
    for _ in range(3):
        found = torch.autograd.grad(compiled(x).sum(), model[0].weight)
        torch.testing.assert_close(found, torch.autograd.grad(model(x).sum(), model[0].weight))
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), model(x))
    memory = weakref.ref(model[0].weight.untyped_storage())
    del model, compiled
    gc.collect()
    assert memory() is None
