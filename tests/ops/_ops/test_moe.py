"""The experts of a mixture: results, and the promises that test_every_op.py checks for the other ops."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from ops.helpers import BF16, DEVICE, F16, F32, assert_identical, check, compare, every_dtype, randn, results
from ops.mixtures import mixture, transposed
from xpu_core_kernels import InputError, InputTypeError, UnsupportedError, moe
from xpu_core_kernels._lib.device import device_of
from xpu_core_kernels._lib.public import FORMULAS

slow = pytest.mark.slow
#: On a GPU, 32 and 16 bits take different paths.
both_sizes = pytest.mark.parametrize("dtype", [F32, BF16], ids=["fp32", "bf16"])


@pytest.mark.parametrize("dtype", [F32, BF16, pytest.param(F16, marks=slow)], ids=str)
def test_matches_the_formula(dtype):
    check("moe", *mixture(dtype=dtype))


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=slow), pytest.param(F16, marks=slow)], ids=str)
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_activations(activation, dtype):
    check("moe", *mixture(dtype=dtype), activation=activation)


@pytest.mark.parametrize(("activation", "name"), [("silu",) * 2, ("gelu",) * 2, ("gelu_tanh", "gelu_pytorch_tanh")])
def test_the_formula_is_the_loop_of_transformers(activation, name):
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    # On the CPU, which adds in a fixed order. Not every Transformers takes the id of no expert, so that gets zeros.
    x, gate_up, down, experts, weights = (each.cpu() for each in mixture(dtype=BF16))
    experts[::3, 0] = len(down)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_local_experts": len(down) + 1}
    module = MixtralExperts(MixtralConfig(**sizes, hidden_act=name, experts_implementation="eager"))
    module.gate_up_proj, module.down_proj = (torch.nn.Parameter(torch.cat([w, 0 * w[:1]])) for w in (gate_up, down))
    expected = module(x, experts, weights)
    assert_identical(FORMULAS["moe"](x, gate_up, down, experts, weights, activation=activation), expected)


@slow
@both_sizes
@pytest.mark.parametrize(
    ("hidden", "inner"), [(41, 19), (1, 1), (257, 255), (72, 40), (1040, 264), (20001, 5), (5, 20001)]
)
def test_ragged_sizes(hidden, inner, dtype):
    check("moe", *mixture(hidden=hidden, inner=inner, dtype=dtype))


@both_sizes
@pytest.mark.parametrize(("tokens", "count", "k"), [(1, 4, 1), (2, 70, 3), (300, 70, 5), (2500, 1, 2), (3000, 3, 3)])
def test_any_number_of_tokens_experts_and_choices(tokens, count, k, dtype):
    check("moe", *mixture(tokens, count=count, k=k, dtype=dtype))


@both_sizes
def test_groups_that_end_around_a_tiles_edge(dtype):
    heights = torch.tensor([0, 1, 15, 16, 17, 0, 63, 64, 65, 127, 128, 129, 0], device=DEVICE)
    args = mixture(int(heights.sum()), count=len(heights), k=1, dtype=dtype)
    args[3] = torch.repeat_interleave(heights)[torch.randperm(len(args[0]))].unsqueeze(1)
    check("moe", *args)


@both_sizes
@pytest.mark.parametrize("chosen", [0, 2, 3])
def test_one_expert_gets_every_token_twice(chosen, dtype):
    args = mixture(300, dtype=dtype)
    args[3].fill_(chosen)
    check("moe", *args)
    for gradient in results(moe, args)[2:4]:
        assert gradient.flatten(1).any(1).tolist() == [expert == chosen for expert in range(4)]


@pytest.mark.parametrize("size", ["tokens", "hidden", "inner", "k"])
def test_nothing_to_compute(size):
    check("moe", *mixture(**{size: 0}))


def test_no_experts():
    x, gate_up, down, experts, weights = mixture()
    y, dx, *_, dweights = results(moe, [x, gate_up[:0], down[:0], torch.zeros_like(experts), weights])
    assert_identical([y, dx, dweights], [torch.zeros_like(each) for each in (x, x, weights)])


@both_sizes
@pytest.mark.parametrize("step", [1, 3])
def test_an_id_of_the_expert_count_adds_nothing(step, dtype):
    args = mixture(dtype=dtype)
    args[3].view(-1)[::step] = 4
    args[4].detach().view(-1)[::step] = torch.nan
    with pytest.warns(UserWarning, match="Anomaly"), torch.autograd.detect_anomaly():
        results(moe, args)
    check("moe", *args)


@both_sizes
@pytest.mark.parametrize("wrong", [-1, 5, 2**32, -(2**63)])
def test_an_id_out_of_range_spoils_only_its_token(wrong, dtype):
    args = mixture(dtype=dtype)
    args[3][7, 1] = 4
    y, dx, dgate_up, ddown, dweights = (each.detach() for each in results(moe, args))
    y[7] = dx[7] = dweights[7, 1] = torch.nan
    args[3][7, 1] = wrong
    assert_identical(results(moe, args), [y, dx, dgate_up, ddown, dweights])


@both_sizes
def test_a_nan_reaches_only_its_token_and_its_experts(dtype):
    args = mixture(dtype=dtype)
    args[3][5] = 1
    args[0].detach()[5, 3] = torch.nan
    y, _, dgate_up, ddown, _ = results(moe, args)
    assert y.isnan().any(1).nonzero().tolist() == [[5]]
    assert [each.isnan().flatten(1).any(1).tolist() for each in (dgate_up, ddown)] == [[False, True, False, False]] * 2


@pytest.mark.parametrize("dtype", [torch.int32, pytest.param(torch.uint8, marks=slow)], ids=str)
def test_narrower_ids(dtype):
    args = mixture()
    assert_identical(results(moe, [*args[:3], args[3].to(dtype), args[4]]), results(moe, args))


@both_sizes
def test_transposed_weights_are_not_copied_and_get_gradients_of_their_layout(dtype):
    args = mixture(dtype=dtype)
    args[1:3] = map(transposed, args[1:3])
    check("moe", *args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        moe(*args).backward(torch.ones_like(args[0]))
    assert not {"aten::clone", "aten::copy_"} & {event.name for event in profiler.events()}
    assert [each.grad.stride() for each in args[1:3]] == [each.stride() for each in args[1:3]]


_VIEWS = {
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "padded rows": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "unaligned": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "first dimension last": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "first two dimensions swapped": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "expanded": lambda x: x[:1].expand(x.shape),
}


@both_sizes
@pytest.mark.parametrize("view", [pytest.param(name, marks=slow if name == "unaligned" else ()) for name in _VIEWS])
def test_any_strides(view, dtype):
    args = [_VIEWS[view](each.detach()).requires_grad_(each.requires_grad) for each in mixture(dtype=dtype)]
    check("moe", *args, grads=[_VIEWS[view](randn(*args[0].shape, dtype=dtype, grad=False))])


@pytest.mark.parametrize("mix", list(itertools.product([False, True], repeat=4)), ids=str)
def test_any_mix_of_requires_grad_skips_what_is_frozen(mix, monkeypatch):
    x, gate_up, down, _, weights = args = mixture()
    for tensor, wanted in zip((x, gate_up, down, weights), mix, strict=True):
        tensor.requires_grad_(wanted)
    device, names = device_of(x), []
    launch = device.launch
    monkeypatch.setattr(device, "launch", lambda kernel, *rest: (names.append(kernel.__name__), launch(kernel, *rest)))
    check("moe", *args)
    assert names.count("moe_weight_gradient") == gate_up.requires_grad + down.requires_grad
    through_down = x.requires_grad or gate_up.requires_grad or weights.requires_grad
    assert names.count("moe_matmul") == 2 + x.requires_grad + through_down


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_autocast_gives_the_dtype_of_x(dtype):
    args = mixture()
    args[0] = args[0].detach().to(dtype).requires_grad_()
    check("moe", *args, context=lambda: torch.autocast(DEVICE, BF16))


@slow
def test_weights_in_the_dtype_of_x():
    *args, weights = mixture(dtype=BF16)
    check("moe", *args, weights.detach().to(BF16).requires_grad_())


@both_sizes
def test_results_repeat_exactly_however_they_are_reached(dtype):
    args = mixture(700, dtype=dtype)
    expected = results(moe, args)
    assert_identical(results(moe, args), expected)
    assert_identical(results(lambda *a: checkpoint(moe, *a, use_reentrant=False), args), expected)
    with torch.inference_mode():
        assert_identical(moe(*args), expected[0])


def test_backward_twice_gives_double():
    args = mixture()
    loss = moe(*args).square().sum()
    loss.backward(retain_graph=True)
    once = [each.grad.clone() for each in args if each.requires_grad]
    loss.backward()
    assert_identical([each.grad for each in args if each.requires_grad], [2 * each for each in once])


def test_only_the_first_projection_is_saved():
    args, saved = mixture(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        moe(*args)
    given = {each.data_ptr() for each in args}
    assert [x.shape for x in saved if x.is_floating_point() and x.data_ptr() not in given] == [(37 * 2, 2 * 32)]


def test_meta_tensors_give_shapes():
    args = mixture()
    meta = [each.detach().to("meta").requires_grad_(each.requires_grad) for each in args]
    for shaped, real in zip(results(moe, meta), results(moe, args), strict=True):
        assert (shaped.shape, shaped.dtype, shaped.is_meta) == (real.shape, real.dtype, True)


def test_no_value_is_read_on_the_host():
    args = mixture()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        results(moe, args)
    called = {event.name for event in profiler.events()}
    assert "aten::empty" in called
    assert not called & {"aten::item", "aten::_local_scalar_dense", "aten::nonzero"}


@pytest.mark.gpu
@both_sizes
def test_a_captured_step_follows_new_routing(dtype):
    gpu, args = torch.get_device_module(DEVICE), mixture(300, dtype=dtype)
    fresh, grads = [each.detach().requires_grad_(each.requires_grad) for each in args], [torch.randn_like(args[0])]
    results(moe, args, grads=grads)
    graph = gpu.CUDAGraph() if DEVICE == "cuda" else gpu.XPUGraph()
    with gpu.graph(graph):
        captured = results(moe, fresh, grads=grads)
    args[3].random_(2, 5)
    graph.replay()
    assert_identical(captured, results(moe, args, grads=grads))


@pytest.mark.gpu
@every_dtype
def test_more_tiles_than_cores_with_skewed_routing(dtype):
    args = mixture(4000, hidden=1024, inner=768, count=16, k=4, dtype=dtype)
    args[3] = (torch.rand(args[3].shape, device=DEVICE) ** 4 * 15).long()
    check("moe", *args)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "xpu_core_kernels":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@slow
@pytest.mark.parametrize("unusual", [False, True])
def test_opcheck_passes_for_every_operator(unusual):
    args = mixture()
    if unusual:
        args[1], args[0], args[2] = transposed(args[1]), args[0].detach(), args[2].detach()
    with _Recorder() as recorder:
        results(moe, args)
    assert len(recorder.calls) == 5
    for operator, given in recorder.calls:
        differentiable = "backward" not in str(operator)
        leaves = [
            each.detach().requires_grad_(differentiable and each.requires_grad) if torch.is_tensor(each) else each
            for each in given
        ]
        assert set(torch.library.opcheck(operator, leaves).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=slow)])
def test_compiles_to_one_graph_for_all_token_counts(backend):
    torch.compiler.reset()
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (6, 9):
            args = mixture(tokens)
            args[2] = transposed(args[2])
            assert_identical(results(compiled, args), results(moe, args))


@slow
def test_compiles_under_autocast():
    torch.compiler.reset()
    compiled = torch.compile(moe, fullgraph=True, backend="aot_eager")
    compare(compiled, FORMULAS["moe"], mixture(), context=lambda: torch.autocast(DEVICE, BF16))


@pytest.mark.parametrize(
    ("index", "spoil", "error", "message"),
    [
        (0, lambda x: x[None], InputError, r"reshape it to \(tokens, hidden\)"),
        (0, lambda x: x.double(), InputTypeError, "x is torch.float64"),
        (0, lambda x: x.half(), InputTypeError, "one dtype, or use autocast"),
        (1, lambda x: x[:, 1:], InputError, r"pass \(experts, 2 \* inner, 64\)"),
        (1, lambda x: x.to("meta"), InputError, "gate_up is on meta"),
        (2, lambda x: x.mT, InputError, "Transposed views"),
        (2, lambda x: x[1:], InputError, "gate_up and down have shapes"),
        (3, lambda x: x.float(), InputTypeError, "ids as int64"),
        (3, lambda x: x.tolist(), InputTypeError, "experts is a list"),
        (3, lambda x: x[1:], InputError, r"pass both as \(37, k\)"),
        (4, lambda x: x[:, :1], InputError, r"pass both as \(37, k\)"),
    ],
)
def test_bad_arguments_are_named(index, spoil, error, message):
    args = mixture()
    args[index] = spoil(args[index])
    with pytest.raises(error, match=message):
        moe(*args)


def test_other_refusals():
    args = mixture()
    with pytest.raises(InputError, match="one of silu, gelu, gelu_tanh"):
        moe(*args, activation="relu")
    with pytest.raises(UnsupportedError, match="first derivatives only"):
        torch.autograd.grad(moe(*args).sum(), args[0], create_graph=True)
    with pytest.raises(InputError, match="split the tokens"):
        moe(*args[:3], *(each[:, :1].expand(-1, 2**26) for each in args[3:]))


@pytest.mark.parametrize(
    ("tokens", "hidden", "inner", "dtype", "activation"),
    [(1, 264, 40, BF16, "silu"), (2, 41, 19, F32, "gelu"), (37, 64, 32, F32, "silu")],
    ids=str,
)
def test_without_gradients_few_tokens_take_kernels_of_their_own(tokens, hidden, inner, dtype, activation):
    args = [each.detach() for each in mixture(tokens, hidden, inner, dtype=dtype)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        moe(*args, activation=activation)
    assert ("aten::sum" in {event.name for event in profiler.events()}) == (tokens < 37)
    check("moe", *args, activation=activation)


def test_for_few_tokens_too_the_id_past_the_experts_adds_nothing_and_others_out_of_range_give_nan():
    x, gate_up, down, experts, weights = (each.detach() for each in mixture(4, 264, 40, count=8, dtype=BF16))
    experts[:3, 0], weights[0, 0] = torch.tensor([8, -1, 2**40]), torch.nan
    assert moe(x, gate_up, down, experts, weights).isnan().any(1).tolist() == [False, True, True, False]
    check("moe", x[:1], gate_up, down, experts[:1], weights[:1])
