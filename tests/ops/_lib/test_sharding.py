from pathlib import Path

import pytest
import torch

from ops.helpers import OPS
from ops.ranks import on_two_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(Path(__file__).with_name("sharded_rank.py"), tmp_path_factory.mktemp("ranks"))


def test_every_op_gives_the_formulas_results_and_gradients(ranks):
    assert len(ranks[0]) > 4 * len(OPS)
    torch.testing.assert_close(
        *({name: case[key] for name, case in ranks[0].items()} for key in ("actual", "expected"))
    )


def test_placements_are_pytorchs(ranks):
    ours, theirs = ranks
    assert {name: ours[name]["placements"][0] for name in theirs} == theirs


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "swiglu", "softmax", "linear_logprobs"])
def test_sharded_rows_stay_where_they_are(ranks, op):
    case = ranks[0][f"{op}, Shard(dim=0)"]
    assert (set(case["placements"]), case["redistributions"], case["sent"]) == ({"Shard(dim=0)"}, 0, 0)


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("cross_entropy, Shard(dim=1)", 3),
        ("linear_cross_entropy, vocabulary, Replicate()", 3),
        ("linear_logprobs, vocabulary, Replicate()", 8),
        ("linear_jsd, vocabulary, Replicate()", 18),
    ],
)
def test_a_sharded_vocabulary_costs_a_few_numbers_for_each_token(ranks, name, numbers):
    case = ranks[0][name]
    assert (set(case["placements"]), case["redistributions"], case["sent"]) == ({"Replicate()"}, 0, 7 * numbers)
