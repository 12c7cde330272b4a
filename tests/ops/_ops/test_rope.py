import pytest
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from ops.helpers import BF16, arguments, check, compare, randn
from xpu_core_kernels import rope


def test_matches_hugging_face():
    compare(rope, apply_rotary_pos_emb, arguments("rope"))


@pytest.mark.parametrize(("q_heads", "k_heads"), [(1, 1), (33, 5), (2, 9)])
def test_any_head_counts_with_tables_per_batch(q_heads, k_heads):
    check("rope", randn(2, q_heads, 5, 64), randn(2, k_heads, 5, 64), randn(2, 5, 64), randn(2, 5, 64))


def test_float32_tables_promote_the_result():
    q, k, *_ = arguments("rope", dtype=BF16)
    check("rope", q, k, randn(1, 6, 64, grad=False), randn(1, 6, 64, grad=False))


@pytest.mark.parametrize(
    ("k_shape", "cos_shape", "sin_shape"),
    [
        ((2, 1, 5, 64), (1, 1, 64), (1, 1, 64)),
        ((1, 1, 5, 64), (1, 5, 64), (1, 5, 64)),
        ((2, 1, 1, 64), (2, 5, 64), (1, 5, 1)),
    ],
)
def test_everything_broadcasts(k_shape, cos_shape, sin_shape):
    check("rope", randn(2, 3, 5, 64), randn(*k_shape), randn(*cos_shape), randn(*sin_shape))


def test_results_keep_the_layout_of_the_projections():
    q, k, cos, sin = arguments("rope")
    assert rope(q, k, cos, sin)[0].stride() == q.stride()
    assert rope(q.contiguous(), k, cos, sin)[0].is_contiguous()
