"""`generate` of a patched model, against the same model unpatched."""

import copy
import gc
import io
import sys
import threading
import warnings
import weakref

import peft
import pytest
import torch
import transformers
import triton
import triton.language as tl

import xpu_core
from ops import zoo
from ops.helpers import DEVICE
from ops.models import VOCABULARY, build
from xpu_core_kernels import patch, unpatch
from xpu_core_kernels._hf.generation import decoder, step

pytestmark = pytest.mark.filterwarnings("error:patch")
REPLAYED = "replayed its step"


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def pair(model_type="llama", dtype=torch.float32, *, prepare=lambda model: model, options=None, **settings):
    """A patched model, its unpatched twin and the report. Large weights make each token depend on all before it."""
    settings = {"initializer_range": 0.2, "num_hidden_layers": 1, "eos_token_id": None, "pad_token_id": 0} | settings
    ours, theirs = (prepare(build(model_type, DEVICE, dtype, **settings)).eval() for _ in range(2))
    return ours, theirs, patch(ours, **options or {})


def prompts(length=6, padding=(0, 2)):
    tokens = torch.randint(4, VOCABULARY, (len(padding), length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) >= torch.tensor(padding)[:, None]
    return {"input_ids": (tokens * mask).to(DEVICE), "attention_mask": mask.long().to(DEVICE)}


def generated(model, inputs=None, **options):
    torch.manual_seed(1)
    options = {"max_new_tokens": 7, "return_dict_in_generate": True, "output_logits": True} | options
    return model.generate(**inputs or prompts(), **options)


def assert_same_text(ours, theirs, inputs=None, **options):
    mine, expected = generated(ours, inputs, **options), generated(theirs, inputs, **options)
    assert torch.equal(mine.sequences, expected.sequences)
    torch.testing.assert_close(mine.logits, expected.logits, atol=1e-4, rtol=1e-4)
    return mine, expected


def how(report):
    (phrase,) = report.generation.values()
    return phrase


def cache_of(output):
    return output.get("cache") or output["past_key_values"]


@pytest.fixture
def graphs(monkeypatch):
    """The names of the calls in each step that is recorded."""
    seen, fused = [], step.fused

    def noting(graph):
        graph = fused(graph)
        seen.append([node.name for node in graph.nodes])
        return graph

    monkeypatch.setattr(step, "fused", noting)
    return seen


def our_calls(names):
    ours = ("project", "project_gated", "_rotate_and_write", "write", "attention", "rms_norm", "linear", "lora_linear")
    return [name for name in names if name in (*ours, "linear_4bit", "rope_both", "gated_unit")]


FUSED_LAYER = ["project", "_rotate_and_write", "attention", "project", "project_gated", "project"]


@pytest.mark.parametrize("model_type", ["llama", slow("qwen3")])
def test_a_padded_batch_gets_the_same_tokens_from_six_calls_a_layer(model_type, graphs):
    ours, theirs, report = pair(model_type)
    assert_same_text(ours, theirs)
    assert {"generate", "attention"} <= set(report.also[""])
    assert how(report) == f"{REPLAYED}, with our attention in 1 of 1 layers"
    assert our_calls(graphs[0]) == [*FUSED_LAYER, "rms_norm", "project"]


def test_the_models_python_does_not_run_for_each_token(monkeypatch):
    ours, _, _ = pair()
    generated(ours)
    steps, forward = [], step.RecordedStep._forward
    monkeypatch.setattr(step.RecordedStep, "_forward", lambda self: steps.append(1) or forward(self))
    assert generated(ours, max_new_tokens=12).sequences.shape == (2, 18)
    assert len(steps) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 0, "min_p": 0.05, "repetition_penalty": 1.3, "output_scores": True},
        {"no_repeat_ngram_size": 1, "min_new_tokens": 5, "eos_token_id": list(range(4, 64))},
    ],
)
def test_a_seed_gives_the_samples_and_the_generator_state_of_transformers(options):
    ours, theirs, report = pair()
    states = []
    for model in (ours, theirs):
        generated(model, **options)
        states.append(torch.rand(3, device=DEVICE))
    mine, expected = assert_same_text(ours, theirs, **options)
    torch.testing.assert_close(mine.scores, expected.scores, atol=1e-3, rtol=1e-4)
    assert how(report).startswith(REPLAYED)
    assert DEVICE != "cpu" or torch.equal(*states)  # On a GPU, Transformers itself may sample once too often.


@pytest.mark.slow
def test_samples_have_the_distribution_of_transformers_with_other_seeds():
    ours, theirs, report = pair(initializer_range=0.1)
    options = {"do_sample": True, "top_k": 4, "temperature": 0.5, "num_return_sequences": 200, "max_new_tokens": 5}
    options["suppress_tokens"] = list(range(8, VOCABULARY))

    def counts(model, seed, **other):
        torch.manual_seed(seed)
        return model.generate(**prompts(3, [0]), **options | other)[:, -1].bincount(minlength=8).cpu()

    def p_value(*samples):
        """Of the chi-squared test that two samples of one size have the same distribution."""
        table = torch.stack(samples)
        table = table[:, table.sum(0) > 0].double()
        statistic = ((table - table.mean(0)).square() / table.mean(0)).sum()
        return torch.special.gammaincc(torch.tensor((table.shape[1] - 1) / 2), statistic / 2)

    mine = counts(ours, 0)
    assert how(report).startswith(REPLAYED)
    assert p_value(mine, counts(theirs, 1)) > 0.01 > p_value(mine, counts(theirs, 1, temperature=5.0, top_k=8))


class Collecting(transformers.generation.BaseStreamer):
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


def test_end_tokens_pad_one_sequence_and_stop_all_without_streaming_more():
    ours, theirs, report = pair()
    text = generated(theirs, max_new_tokens=12).sequences
    ends = [text[0, 8].item(), text[1, 11].item()]
    streamers = Collecting(), Collecting()
    for model, streamer in zip((ours, theirs), streamers, strict=True):
        generated(model, max_new_tokens=12, eos_token_id=ends, streamer=streamer)
    assert streamers[0].seen == streamers[1].seen
    mine, expected = assert_same_text(ours, theirs, max_new_tokens=12, eos_token_id=ends)
    assert mine.sequences.shape[1] <= 12
    assert cache_of(mine).get_seq_length() == cache_of(expected).get_seq_length()
    assert how(report).startswith(REPLAYED)


@pytest.mark.slow
def test_a_pipeline_with_stop_strings():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = [*"abcdef", *(chr(0x4E00 + index) for index in range(VOCABULARY - 6))]
    letters = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="a")
    ours, theirs, report = pair()

    def answer(model, **options):
        pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=DEVICE)
        (result,) = pipeline("feed", max_new_tokens=10, do_sample=False, return_full_text=False, **options)
        return result["generated_text"]

    whole = answer(theirs)
    stopping = {"stop_strings": [whole[4:6]], "tokenizer": tokenizer}
    assert answer(ours, **stopping) == answer(theirs, **stopping) == whole[:6]
    assert how(report).startswith(REPLAYED)


@pytest.mark.parametrize("length", [3, 11])
def test_a_sliding_window_with_a_soft_cap_and_a_cache_that_is_used_again(length):
    settings = {"sliding_window": 8, "num_hidden_layers": 2, "attn_logit_softcapping": 2.0}
    ours, theirs, report = pair("gemma2", attn_implementation="eager", **settings)
    inputs = prompts(length)
    first = assert_same_text(ours, theirs, inputs, max_new_tokens=9)
    assert how(report) == f"{REPLAYED}, with our attention in 2 of 2 layers"
    assert type(cache_of(first[0]).layers[0]) is type(cache_of(first[1]).layers[0])
    tokens = torch.cat([first[0].sequences, inputs["input_ids"][:, -2:]], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 11), value=1)
    mine, expected = (
        generated(model, {"input_ids": tokens, "attention_mask": mask}, past_key_values=cache_of(output))
        for model, output in zip((ours, theirs), first, strict=True)
    )
    torch.testing.assert_close(mine.logits, expected.logits, atol=1e-4, rtol=1e-4)


def test_the_cache_grows_with_the_text_and_its_memory_is_given_back(monkeypatch):
    ours, theirs, report = pair()
    capacities, buffers, reserve = [], [], decoder.FixedCache.reserve

    def noting(cache, capacity, longest):
        reserve(cache, capacity, longest)
        capacities.append(capacity)
        buffers.append(weakref.ref(cache.layers[0].keys.untyped_storage()))

    monkeypatch.setattr(decoder.FixedCache, "reserve", noting)
    monkeypatch.setattr(decoder, "_FEWEST_SPARE_TOKENS", 4)
    monkeypatch.setattr(decoder, "_SPARE_MEMORY", 0)
    stop = [lambda tokens, scores, **_: torch.full([2], tokens.shape[1] >= 36, device=DEVICE)]
    options = {"max_new_tokens": 2000, "stopping_criteria": stop}
    gc.disable()
    try:
        assert_same_text(ours, theirs, **options)
        assert [each() for each in buffers] == [None] * 3
    finally:
        gc.enable()
    assert capacities == [16, 32, 48]
    assert how(report).startswith(REPLAYED)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", slow("qwen3_moe"), slow("gpt_oss")])
def test_hybrids_experts_and_sinks(model_type):
    theirs = zoo.build(model_type, "causal").to(DEVICE).eval()
    ours = copy.deepcopy(theirs)
    report = patch(ours)
    text = assert_same_text(ours, theirs, eos_token_id=None)[1].sequences
    assert how(report).startswith(REPLAYED)
    caches = map(cache_of, assert_same_text(ours, theirs, eos_token_id=text[:, 9].tolist(), pad_token_id=0))
    for mine, expected in zip(*(cache.layers for cache in caches), strict=True):
        for name in ("keys", "values", "conv_states", "recurrent_states"):
            torch.testing.assert_close(getattr(mine, name, 0), getattr(expected, name, 0), atol=1e-4, rtol=1e-4)


def with_lora(model):
    torch.manual_seed(2)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def test_changes_between_calls_are_followed(graphs):
    ours, theirs, report = pair(prepare=with_lora)

    def each_model(change):
        for model in (ours, theirs):
            change(model, model.get_base_model().model.layers[0])
        assert_same_text(ours, theirs)
        assert how(report).startswith(REPLAYED)

    each_model(lambda model, layer: None)
    assert our_calls(graphs[0])[:6] == FUSED_LAYER
    each_model(lambda model, layer: layer.mlp.up_proj.lora_B.default.weight.data.mul_(2))
    each_model(lambda model, layer: layer.mlp.up_proj.scaling.update(default=0.5))
    each_model(lambda model, layer: setattr(layer.self_attn, "scaling", 0.5))
    each_model(lambda model, layer: setattr(model.lm_head.weight, "data", model.lm_head.weight.flip(0)))
    with ours.disable_adapter(), theirs.disable_adapter():
        assert_same_text(ours, theirs)
    each_model(lambda model, layer: model.merge_adapter())


def quantized(model, folder):
    model.save_pretrained(folder)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4, device_map=DEVICE)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # On such a CPU, bitsandbytes would repack and round to bfloat16.
    return model


@pytest.mark.slow
def test_4_bit_layers_with_lora(graphs, tmp_path):
    ours, theirs, report = pair(prepare=lambda model: with_lora(quantized(model, tmp_path)))
    assert_same_text(ours, theirs)
    assert list(report.replaced.values()).count("linear_4bit") == 7
    assert our_calls(graphs[0])[:6] == FUSED_LAYER


@pytest.mark.slow
@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast(DEVICE, torch.bfloat16)])
def test_bfloat16_is_as_close_to_float32_as_transformers(context):
    ours, theirs, report = pair(dtype=torch.bfloat16)
    with context():
        mine = generated(ours)
        mask = torch.nn.functional.pad(prompts()["attention_mask"], (0, 6), value=1)
        inputs = {"input_ids": mine.sequences[:, :-1], "attention_mask": mask, "position_ids": mask.cumsum(1) - 1}
        rounded = theirs(**inputs).logits[:, 5:]
    with torch.inference_mode():
        exact = theirs.float()(**inputs).logits[:, 5:]
    assert (torch.stack(mine.logits, 1) - exact).abs().max() <= 2 * (rounded - exact).abs().max()
    assert how(report).startswith(REPLAYED)


def test_without_our_attention_the_models_own_reads_the_fixed_cache():
    ours, theirs, report = pair(options={"skip": ["attention"]})
    assert_same_text(ours, theirs)
    assert how(report) == f"{REPLAYED}, with our attention in 0 of 1 layers"


def gpt_pair(model_type, **settings):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.2, pad_token_id=0, **sizes, **settings)
    theirs = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    ours = copy.deepcopy(theirs)
    return ours, theirs, patch(ours, only=["generate", "attention"])


def test_a_parallel_block_keeps_both_of_its_residuals():
    ours, theirs, report = gpt_pair("gpt_neox", intermediate_size=128, attention_bias=False)
    assert_same_text(ours, theirs)
    assert how(report).startswith(REPLAYED)


def test_a_window_that_is_counted_from_the_number_of_keys_is_not_replayed():
    ours, theirs, report = gpt_pair("gpt_neo", attention_types=[[["local"], 1]], window_size=16)
    assert_same_text(ours, theirs)
    assert_same_text(ours, theirs, max_new_tokens=20)
    assert "attention of its own" in how(report)


def test_a_text_may_end_just_past_the_last_position():
    ours, theirs, report = gpt_pair("gpt2", n_positions=10)
    stop = [lambda tokens, scores, **_: torch.full([2], tokens.shape[1] == 11, device=DEVICE)]
    assert_same_text(ours, theirs, max_new_tokens=20, stopping_criteria=stop)
    assert how(report).startswith(REPLAYED)


def test_embeddings_as_the_prompt_a_prompt_of_one_token_and_a_prompt_in_chunks():
    ours, theirs, report = pair()
    inputs = prompts()
    embedded = {
        "inputs_embeds": theirs.model.embed_tokens(inputs["input_ids"]),
        "attention_mask": inputs["attention_mask"],
    }
    for given, options in ((embedded, {}), (prompts(1, (0, 0)), {}), (inputs, {"prefill_chunk_size": 3})):
        assert_same_text(ours, theirs, given, **options)
        assert how(report).startswith(REPLAYED)


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def with_hook(model):
    calls = []
    model.model.norm.register_forward_hook(lambda module, args, x: calls.append(1) or x + len(calls))


def with_counter(model):
    model.model.layers[0].mlp.act_fn = Counting()


def with_dropout(model):
    model.model.norm = torch.nn.Dropout(0.5)


def changed_by(change):
    return lambda model: change(model) or model


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        ({}, {"num_beams": 2}, "the call uses beams"),
        ({}, {"prompt_lookup_num_tokens": 2, "inputs": prompts(6, [0])}, "the call uses assisted decoding"),
        ({}, {"use_cache": False}, "it uses no cache"),
        ({}, {"cache_implementation": "static", "disable_compile": True}, "its cache is a StaticCache"),
        ({}, {"output_hidden_states": True}, "the call returns attentions or hidden states"),
        ({"prepare": changed_by(with_hook)}, {}, "model.norm has a hook"),
        ({"prepare": changed_by(with_counter)}, {}, "act_fn has a forward method that may have side effects"),
        (
            {
                "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
                "max_position_embeddings": 9,
            },
            {},
            "reads a tensor's value on the host",
        ),
    ],
)
def test_what_cannot_be_replayed_gets_the_results_of_transformers_and_a_reason(settings, options, reason):
    ours, theirs, report = pair(**settings)
    assert_same_text(ours, theirs, **options)
    assert how(report).startswith("ran Transformers' loop, because ")
    assert reason in how(report)
    assert reason in str(report)
    if runtime := xpu_core.active():
        assert any(reason in note for note in runtime.report().notes)


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "sdpa"])
def test_a_function_that_a_program_has_replaced_runs_for_every_token(name, monkeypatch):
    ours, _, report = pair()
    is_attention, calls = name == "sdpa", []
    table = (
        transformers.AttentionInterface._global_mapping if is_attention else vars(sys.modules[type(ours).__module__])
    )
    stock = table[name]
    monkeypatch.setitem(table, name, lambda *args, **kwargs: calls.append(1) or stock(*args, **kwargs))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "patch.*has been exchanged")
        generated(ours)
    assert len(calls) == 7
    assert "may have side effects" in how(report)


def test_dropout_draws_the_same_random_numbers():
    ours, theirs, report = pair(prepare=changed_by(with_dropout))
    assert_same_text(ours.train(), theirs.train())
    assert "draws random numbers" in how(report)


def as_remote_code(forward):
    """Remote code is trusted to have no side effects, so only the trace and the first comparison can stop it."""
    scope = {"__name__": "transformers_modules.example", "torch": torch, "kept": []}
    exec(f"class Layer(torch.nn.Module):\n count = 0\n def forward(self, x, attention_mask, **_): {forward}", scope)

    def prepare(model):
        model.model.layers[1] = scope["Layer"]()
        return model

    return prepare


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("self.count += 1; return x + self.count", "assigns the attribute count"),
        ("kept.append(x[:, -1:] * 2); return x + kept[-1]", "keeps a tensor"),
        ("return x + (attention_mask.shape[-1] if x.shape[1] == 1 else 0)", "logits differ from Transformers'"),
        ("return x + x[x > 0].sum() / 100", "could not be recorded"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*runs without replay")
def test_a_step_that_only_seems_to_repeat_is_found_out(forward, reason):
    ours, theirs, report = pair(prepare=as_remote_code(forward), num_hidden_layers=2)
    mine, expected = generated(ours), generated(theirs)
    assert reason in how(report)
    assert torch.equal(mine.sequences, expected.sequences)


@triton.jit
def _add_one(x, y):
    offsets = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(y + offsets, tl.load(x + offsets) + 1)


def add_one(x):
    _add_one[(x.numel() // 64,)](x, y := torch.empty_like(x))
    return y


def test_a_kernel_that_the_trace_cannot_see_is_still_replayed():
    ours, theirs, report = pair(prepare=as_remote_code("return self.add_one(x.contiguous())"), num_hidden_layers=2)
    for model in (ours, theirs):
        model.model.layers[1].add_one = add_one
    assert_same_text(ours, theirs)
    assert how(report).startswith(REPLAYED)
    assert "unfused" in how(report)


@pytest.mark.slow
def test_two_threads_generate_with_one_model():
    ours, theirs, _ = pair()
    results = {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: ours.generate(**prompts(n), max_new_tokens=6)}))
        for n in (5, 6)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for n in (5, 6):
        assert torch.equal(results[n], theirs.generate(**prompts(n), max_new_tokens=6))


def test_copies_replay_and_skip_and_unpatch_do_not(graphs):
    ours, _, _ = pair()
    torch.save(ours, file := io.BytesIO())
    generated(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert len(graphs) == 1
    unpatch(ours)
    generated(ours)
    report = patch(ours, skip=["generate"])
    generated(ours)
    assert (len(graphs), report.generation) == (1, {})


def test_a_missing_method_of_generate_is_named(monkeypatch):
    monkeypatch.delattr(transformers.GenerationMixin, "_prefill")
    assert "has another _prefill" in pair()[2].skipped[""]
