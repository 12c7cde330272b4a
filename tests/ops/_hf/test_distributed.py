from pathlib import Path

import pytest
import torch

from ops.ranks import on_two_ranks


@pytest.fixture(scope="module")
def gradients(tmp_path_factory):
    return on_two_ranks(Path(__file__).with_name("train_rank.py"), tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    "strategy",
    ["ddp", "ddp that finds unused parameters", "fsdp2", "tensor and sequence", "sharded logits", "transformers' plan"],
)
def test_two_ranks_give_one_ranks_gradients(gradients, strategy):
    actual, expected = gradients[strategy]
    assert all(grad.any() for grad in expected.values())
    torch.testing.assert_close(actual, expected)
