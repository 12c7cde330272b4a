import contextlib
import functools

import pytest
import torch
from transformers.models.cohere import modeling_cohere
from transformers.models.gpt_neox import modeling_gpt_neox
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import xpu_core
from ops.helpers import BF16, DEVICE, F32, arguments, assert_identical, check, compare, every_dtype, randn, results
from xpu_core_kernels import InputError, InputTypeError, rope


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


def heads(size, rotated, counts=(3, 1), dtype=F32, planes=(), learnt=False):
    """q and k as projections give them, and tables for each sequence of the batch."""
    q, k = (randn(2, 5, count, size, dtype=dtype, grad=False).transpose(1, 2).requires_grad_() for count in counts)
    return [q, k, *(randn(*planes, 2, 5, rotated, dtype=dtype, grad=learnt) for _ in range(2))]


both_pairings = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


@both_pairings
@pytest.mark.parametrize("learnt", [False, True])
@pytest.mark.parametrize(("size", "rotated"), [(64, 64), (64, 16), (80, 32), (64, 24), (37, 10)])
def test_narrow_tables_rotate_the_first_elements(size, rotated, learnt, interleaved):
    check("rope", *heads(size, rotated, learnt=learnt), interleaved=interleaved)


@both_pairings
def test_what_is_not_rotated_stays_apart_from_its_neighbours(interleaved):
    q, k, cos, sin = heads(64, 16)
    q.detach()[..., 16::3] = torch.inf
    assert_identical(rope(q, k, cos, sin, interleaved=interleaved)[0][..., 16:], q[..., 16:])


@pytest.mark.parametrize("size", [59, 66, 72, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize("counts", [(16, 8), (8, 0)])
def test_unaligned_heads_side_by_side(size, counts):
    check("rope", *heads(size, size, counts))
    check("rope", *heads(size, 7, counts))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3, 6, 33, 36, 43, 243, 483])
def test_other_unaligned_heads(size):
    check("rope", *heads(size, size, (16, 8), BF16))


def test_unaligned_heads_keep_what_is_not_finite_to_itself():
    q, k, cos, sin = heads(59, 7, (8, 8))
    q.detach()[..., 7:] = q.detach()[:, 3] = torch.nan
    finite = rope(q, k, cos, sin)[0].isfinite()
    assert_identical(finite, q.isfinite())


@pytest.mark.parametrize("learnt", [False, True])
@pytest.mark.parametrize(("size", "sections"), [(128, [16, 24, 24]), (128, (8, 12, 12)), (20, (3, 0, 4))])
def test_each_section_takes_its_own_plane(size, sections, learnt):
    check("rope", *heads(size, 2 * sum(sections), planes=[3], learnt=learnt), sections=sections)


@pytest.mark.slow
@both_pairings
@every_dtype
@pytest.mark.parametrize("target", [None, "pvc"])
@pytest.mark.parametrize(("size", "sections"), [(128, (16, 24, 24)), (256, (11, 11, 10)), (66, (9, 8, 16))])
def test_all_options_together(size, sections, target, dtype, interleaved):
    args = heads(size, 2 * sum(sections), (40, 8), dtype, [3])
    with xpu_core.activate(target=target) if target and DEVICE == "cpu" else contextlib.nullcontext():
        check("rope", *args, sections=sections, interleaved=interleaved)


@both_pairings
@pytest.mark.parametrize(("size", "rotated"), [(64, 16), pytest.param(37, 10, marks=pytest.mark.slow), (512, 512)])
def test_in_place_gives_the_same_in_the_memory_of_its_inputs(size, rotated, interleaved):
    def overwriting(q, k, cos, sin):
        q, k = q.clone(), k.clone()
        outputs = rope(q, k, cos, sin, interleaved=interleaved, in_place=True)
        assert (outputs[0].data_ptr() == q.data_ptr()) == (rotated < 512)
        return outputs

    args = heads(size, rotated)
    assert_identical(results(overwriting, args), results(functools.partial(rope, interleaved=interleaved), args))


def test_in_place_spares_memory_that_is_used_twice():
    def summed(q, k, cos, sin, **options):
        """One gradient comes in for both results."""
        return torch.add(*rope(q.clone(), k.clone(), cos, sin, **options))

    q, k, cos, sin = args = heads(64, 16, (2, 2))
    assert_identical(results(summed, args, {"in_place": True}), results(summed, args))
    for pair in ((q, q), (q, k[:1].expand_as(k))):
        assert_identical(rope(*pair, cos, sin, in_place=True), rope(*pair, cos, sin))


def test_in_place_stops_a_backward_pass_that_needs_what_it_overwrote():
    q, k, cos, sin = heads(64, 16)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        rope(q.exp(), k.clone(), cos, sin, in_place=True)[0].sum().backward()


def test_partial_rotation_matches_gpt_neox():
    compare(rope, modeling_gpt_neox.apply_rotary_pos_emb, heads(64, 16))


def test_interleaved_pairs_match_cohere():
    compare(functools.partial(rope, interleaved=True), modeling_cohere.apply_rotary_pos_emb, heads(64, 64))


def test_slices_of_wider_heads_and_no_keys():
    q, k, cos, sin = heads(192, 64)
    check("rope", q[..., 128:], k[..., 64:128], cos, sin)
    check("rope", q[..., 128:], q.detach()[:, :0, :, 128:], cos, sin, interleaved=True)


def test_narrow_tables_broadcast():
    q, k, cos, sin = heads(64, 16)
    check("rope", q, k[:1], cos[:, :1], sin[:1])


def test_options_compile_to_one_graph():
    function, args = functools.partial(rope, interleaved=True, sections=[8, 12, 12]), heads(128, 64, planes=[3])
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_identical(results(compiled, args), results(function, args))


@pytest.mark.parametrize(
    ("rotated", "planes", "options", "error", "message"),
    [
        (66, (), {}, InputError, "no wider than a head"),
        (7, (), {"interleaved": True}, InputError, "an even number"),
        (64, (), {"sections": (8, 12, 12)}, InputError, "a dimension of 3"),
        (64, (2,), {"sections": (8, 12, 12)}, InputError, r"\(3, batch or 1, sequence, 64\)"),
        (64, (3,), {"sections": (8, 8, 8)}, InputError, r"\(3, batch or 1, sequence, 48\)"),
        (64, (3,), {"sections": (16, 16)}, InputError, "three lengths"),
        (64, (3,), {"sections": (40, -8, 0)}, InputError, "not negative"),
        (64, (3,), {"sections": 32}, InputTypeError, "three ints"),
    ],
)
def test_refusals(rotated, planes, options, error, message):
    with pytest.raises(error, match=message):
        rope(*heads(64, rotated, planes=planes), **options)
