import pytest
import torch

from ops.helpers import BF16, DEVICE, F32, assert_accurate
from ops.models import batch, build
from xpu_core_kernels import patch


def _loss_curve(model, device, context):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for step in range(30):
        with context():
            loss = model(**batch(device, step)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.parametrize("model_type", ["llama", pytest.param("gemma", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("dtype", "autocast"), [(F32, False), (BF16, False), (F32, True)])
def test_training_follows_the_unpatched_loss_curve(model_type, dtype, autocast):
    def context():
        return torch.autocast(DEVICE, BF16, enabled=autocast)

    model = build(model_type, DEVICE, dtype)
    patch(model)
    ours = _loss_curve(model, DEVICE, context)
    original = _loss_curve(build(model_type, DEVICE, dtype), DEVICE, context)
    exact = _loss_curve(build(model_type, "cpu", dtype).double(), "cpu", torch.enable_grad)
    assert ours[-1] < 0.6 * ours[0]
    assert_accurate(ours, original, exact, "loss curve")
