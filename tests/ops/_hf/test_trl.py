import re
from types import SimpleNamespace

import pytest
import torch
import trl

from ops.helpers import DEVICE
from ops.models import batch, fused_ops_in, has_made_logits
from ops.trainers import KINDS, model_for, trainer_for
from xpu_core_kernels import InputError, patch, unpatch

pytestmark = pytest.mark.filterwarnings("error:patch")


def outcome(trainer):
    """What it logs but times, how its weights change, and our ops behind its losses."""
    before = {name: each.detach().clone() for name, each in trainer.model.named_parameters()}
    ran, backward = set(), trainer.accelerator.backward

    def watching(loss, **options):
        ran.update(fused_ops_in(loss))
        backward(loss, **options)

    trainer.accelerator.backward = watching
    torch.manual_seed(0)
    trainer.train()
    logs = [
        {name: float(value) for name, value in entry.items() if "time" not in name and "second" not in name}
        for entry in trainer.state.log_history
    ]
    updates = {name: each.detach() - before[name] for name, each in trainer.model.named_parameters()}
    assert any(update.any() for update in updates.values())
    return logs, updates, ran


def assert_same_training(ours, theirs):
    (logs, updates, ran), (their_logs, their_updates, _) = outcome(ours), outcome(theirs)
    assert "entropy" in logs[0]
    torch.testing.assert_close(logs, their_logs, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(updates, their_updates, rtol=1e-4, atol=1e-6)
    return ran


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_one_line_gives_the_same_metrics_and_weights(kind, lora, tmp_path):
    ours, theirs = (trainer_for(kind, tmp_path, lora=lora) for _ in range(2))
    report = patch(ours)
    assert not report.skipped
    assert ("linear_jsd" if kind == "Distillation" else "linear_logprobs") in report.replaced.values()
    ran = assert_same_training(ours, theirs)
    assert ran >= {"LinearDistribution", "RmsNorm", *(["_AfterAttention"] if lora else ["Rope", "_Recomputing"])}


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_a_shared_prompt_is_computed_once_and_rollouts_are_replayed(kind, tmp_path):
    settings = {"lora": True, "prompt_length": 20} | ({"max_completion_length": 8} if kind == "GRPO" else {})
    ours, theirs = (trainer_for(kind, tmp_path, **settings) for _ in range(2))
    report = patch(ours)
    assert_same_training(ours, theirs)
    ((kept, whole),) = (map(int, re.findall(r"\d+", how)) for how in report.packing.values())
    assert kept < 0.7 * whole
    assert [how.startswith("replayed") for how in report.generation.values()] == [True] * (kind == "GRPO")


def test_scaled_logits_and_every_statistic_that_trl_asks_for(tmp_path):
    models = (model_for("granite", logits_scaling=4.0) for _ in range(2))
    ours, theirs = (trainer_for("DPO", tmp_path, model, use_weighting=True) for model in models)
    patch(ours)
    assert "LinearDistribution" in assert_same_training(ours, theirs)


@pytest.mark.parametrize(
    ("kind", "model_type", "model_settings", "settings"),
    [
        ("SFT", "gemma2", {}, {"loss_type": "dft", "gradient_accumulation_steps": 2}),
        pytest.param("SFT", "mixtral", {"output_router_logits": True}, {}, marks=pytest.mark.slow),
        pytest.param("GRPO", "llama", {}, {"entropy_coef": 0.5}, marks=pytest.mark.slow),
    ],
)
def test_a_model_that_was_patched_before_its_trainer(kind, model_type, model_settings, settings, tmp_path):
    model, original = (model_for(model_type, **model_settings) for _ in range(2))
    patch(model, low_memory=True)
    ours, theirs = (trainer_for(kind, tmp_path, each, **settings) for each in (model, original))
    assert "LinearDistribution" in assert_same_training(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DPO", "Distillation"])
def test_mixed_precision_reaches_the_models_behind_accelerates_wrappers(kind, tmp_path):
    ours, theirs = (trainer_for(kind, tmp_path, bf16=True, max_steps=1) for _ in range(2))
    report = patch(ours)
    assert not report.skipped
    assert kind != "DPO" or report.replaced["ref_model"] == "linear_logprobs"
    (logs, _, ran), (their_logs, _, _) = outcome(ours), outcome(theirs)
    assert "LinearDistribution" in ran
    assert logs[0]["entropy"] == pytest.approx(their_logs[0]["entropy"], rel=torch.finfo(torch.bfloat16).eps)
    unpatch(ours)
    assert patch(theirs) == report
    assert "LinearDistribution" in outcome(theirs)[2] - outcome(ours)[2]


@pytest.mark.parametrize("kind", ["SFT", "Distillation"])
def test_unpatch_gives_trls_own_back(kind, tmp_path):
    model = model_for()
    patch(model)
    trainer = trainer_for(kind, tmp_path, model, max_steps=1)
    assert patch(trainer) == patch(trainer)
    unpatch(trainer)
    assert has_made_logits(model(**batch(DEVICE)))
    assert outcome(trainer)[2] <= {"ChunkedLogProbFunction", "ChunkedDivergenceFunction"}


def test_a_label_out_of_range_is_named(tmp_path):
    trainer = trainer_for("SFT", tmp_path)
    patch(trainer)
    tokens = batch(DEVICE)["input_ids"]
    with pytest.raises(InputError, match="has the label 500"):  # noqa: PT012
        trainer.model(tokens, labels=torch.full_like(tokens, 500), fused_lm_head=True)
        trainer.model.state_dict()


def test_a_set_of_tokens_goes_trls_way_with_a_warning(tmp_path):
    trainer, inputs = trainer_for("SFT", tmp_path), batch(DEVICE)
    inputs |= {"score_ids": inputs["input_ids"][..., None], "fused_lm_head": True}
    expected = trainer.model(**inputs).score_log_probs
    patch(trainer)
    with pytest.warns(UserWarning, match="asks for a set of tokens"):
        torch.testing.assert_close(trainer.model(**inputs).score_log_probs, expected)


@pytest.mark.parametrize("change", ["another argument", "another meaning"])
def test_a_trl_that_is_not_understood_is_left_alone(change, tmp_path, monkeypatch):
    stock = trl.trainer.utils._ChunkedLogProbFunction

    class Changed(stock):
        """A stand-in for a later release."""

        if change == "another argument":

            @staticmethod
            def forward(ctx, *args, new=None):
                return stock.forward(ctx, *args)
        else:

            @staticmethod
            def apply(hidden, *rest):
                return stock.apply(2 * hidden, *rest)

    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", Changed)
    trainer = trainer_for("SFT", tmp_path, max_steps=1)
    with pytest.warns(UserWarning, match="keeps TRL's own log-probabilities, because this release of TRL"):
        assert "xpu-core does not know" in patch(trainer).skipped["model"]
    assert outcome(trainer)[2] - {"Changed", stock.__name__} == {"RmsNorm", "Rope", "_Recomputing"}


def test_trls_own_functions_stay_as_they_are_and_may_be_exchanged(tmp_path, monkeypatch):
    trainer, inputs = trainer_for("SFT", tmp_path), batch(DEVICE) | {"fused_lm_head": True}
    added, names = trainer.model.forward.__func__, set(vars(trl.trainer.utils))
    code, expected = added.__code__, trainer.model(**inputs).loss
    patch(trainer)
    assert (added.__code__, set(vars(trl.trainer.utils))) == (code, names)
    stock = trl.trainer.utils._ChunkedLogProbFunction
    sharper = SimpleNamespace(apply=lambda hidden, *rest: stock.apply(2 * hidden, *rest))
    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", sharper)
    with pytest.warns(UserWarning, match="has been exchanged"):
        loss = trainer.model(**inputs).loss
    torch.testing.assert_close(loss, added(trainer.model, **inputs).loss)
    assert not torch.allclose(loss, expected)


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_a_trainer_that_reads_logits_keeps_them(tmp_path):
    from trl.experimental import orpo

    trainer = trainer_for("ORPO", tmp_path, module=orpo, max_steps=1)
    with pytest.warns(UserWarning, match="ORPOTrainer keeps its own loss"):
        assert "" in patch(trainer).skipped
    assert outcome(trainer)[2] - {"_LogProbEntropyFunction"} == {"RmsNorm", "Rope", "_Recomputing"}
