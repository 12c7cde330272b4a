"""What one contender does in its own process. Each job yields rows of a title, a setting and its figures."""

import contextlib
import fcntl
import functools
import gc
import itertools
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import qlora_models
import torch
import transformers
import words

BUDGET_GIB, MEMORY = 12, "11GiB"
_SETTINGS = {True: "checkpointing", False: "no checkpointing"}
Row = tuple[str, str, dict[str, float]]


class Contender:
    """The processes share one GPU. They load and warm up together, and each is alone there while it is timed."""

    def __init__(self, side: str, folder: Path, device: str) -> None:
        self.side, self.folder, self.device = side, folder, device
        self.gpu: Any = None if device == "cpu" else torch.get_device_module(device)
        self.shrink = 1 if self.gpu else 32
        self._lock = (folder / "lock").open()

    def wait_for(self, name: str) -> None:
        with (self.folder / f"{name}.lock").open() as held:
            fcntl.flock(held, fcntl.LOCK_SH)

    def load(self, name: str, checkpoints: bool = True) -> Any:
        self.wait_for(name)
        self.take_gpu(alone=False)
        self.limit_to(BUDGET_GIB)
        return qlora_models.load(name, self.folder / name, self.side, self.device, checkpoints)

    def limit_to(self, gib: float) -> None:
        if self.gpu:
            self.gpu.set_per_process_memory_fraction(
                min(gib * 2**30 / self.gpu.get_device_properties().total_memory, 1.0)
            )

    def patch(self, model: Any, memory: str | None) -> None:
        if self.side == "ours":
            import xpu_core_kernels

            xpu_core_kernels.patch(model, memory=memory)

    def take_gpu(self, *, alone: bool) -> None:
        self.free()
        fcntl.flock(self._lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)

    def leave_gpu(self) -> None:
        self.free()
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def free(self) -> None:
        gc.collect()
        if self.gpu:
            self.gpu.synchronize()
            self.gpu.empty_cache()
            self.gpu.reset_peak_memory_stats()

    def now_ms(self) -> float:
        if self.gpu:
            self.gpu.synchronize()
        return 1e3 * time.perf_counter()

    def peak_gib(self) -> float:
        return self.gpu.max_memory_allocated() / 2**30 if self.gpu else 0.0

    @contextlib.contextmanager
    def profiled(self, figures: dict[str, float], steps: int) -> Iterator[None]:
        """Device time is the sum of the kernels' times. It leaves out copies to and from the host, which overlap."""
        activity = getattr(torch.profiler.ProfilerActivity, self.device.upper())
        with torch.profiler.profile(activities=[activity]) as profile:
            yield
            self.now_ms()
        events = [each for each in profile.profiler.kineto_results.events() if each.device_type().name != "CPU"]
        times = [each.duration_ns() for each in events if not any(way in each.name() for way in ("HtoD", "DtoH"))]
        figures |= {"device_ms": sum(times) / 1e6 / steps, "launches": len(times) / steps}


def _stepper(who: Contender, model: Any) -> Callable[[int, int], torch.Tensor]:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4, fused=True)

    def step(batch: int, length: int) -> torch.Tensor:
        optimizer.zero_grad()
        generator = torch.Generator(who.device).manual_seed(0)
        tokens = torch.randint(2, 1000, (batch, length // who.shrink), device=who.device, generator=generator)
        with torch.autocast(who.device, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def steps(who: Contender, name: str = "3B") -> Iterator[Row]:
    model = who.load(name)
    step = _stepper(who, model)
    cases = [(shape, checkpoints) for checkpoints in (True, False) for shape in ((2, 512), (1, 2048), (1, 8192))]
    if who.side != "ours":
        cases.pop()  # It does not fit.

    @functools.lru_cache(1)
    def choose(checkpoints: bool) -> None:
        who.patch(model, None if checkpoints else MEMORY)
        if who.side == "Unsloth":
            model.for_training(use_gradient_checkpointing="unsloth" if checkpoints else False)

    losses = {}
    for shape, checkpoints in cases[:4]:
        choose(checkpoints)
        losses.setdefault(shape, step(*shape).item())
    who.take_gpu(alone=True)
    for shape, checkpoints in cases:
        choose(checkpoints)
        who.free()
        times = [(step(*shape), who.now_ms())[1] for _ in range(6)]
        figures = {"ms": statistics.median(b - a for a, b in itertools.pairwise(times))}
        figures |= {"peak_gib": who.peak_gib(), "loss": losses[shape]}
        with who.profiled(figures, 1):
            step(*shape)
        setting = MEMORY if who.side == "ours" and not checkpoints else _SETTINGS[checkpoints]
        yield f"Llama {name}, {shape[0]} x {shape[1]}", setting, figures
    who.leave_gpu()


def steps_bf16(who: Contender) -> Iterator[Row]:
    return steps(who, "3B-bf16")


def longest(who: Contender) -> Iterator[Row]:
    """By bisection up to 65536, to 2048 tokens. It is the slowest job, so it goes last."""
    model = who.load("8B")
    who.patch(model, None)
    step, low, high = _stepper(who, model), 0, 32
    for length in (1024, 1536):
        step(1, length)
    who.leave_gpu()
    who.wait_for("others")
    who.take_gpu(alone=False)
    while high - low > 1:
        who.free()
        try:
            step(1, 2048 * (middle := (low + high) // 2))
            low = middle
        except torch.OutOfMemoryError:
            high = middle
        print(
            f"{2048 * middle} tokens: {'fit' if low == middle else 'do not fit'}, {who.peak_gib():.2f} GiB", flush=True
        )
    yield f"Llama 8B, the longest sequence in {BUDGET_GIB} GiB", "checkpointing", {"tokens": 2048 * low}


def sizes(who: Contender) -> Iterator[Row]:
    """The memory of whole models, from the peaks of three layers at two lengths."""
    from xpu_core_kernels import patch

    who.take_gpu(alone=False)
    for name in ("3B", "8B", "14B"):
        with tempfile.TemporaryDirectory() as folder:
            qlora_models.save(name, Path(folder), who.device, num_hidden_layers=3)
            model = qlora_models.load(name, Path(folder), "ours", who.device)
        step, peaks = _stepper(who, model), {}
        patch(model)
        for length in (1024, 16384, 32768):
            who.free()
            step(1, length)
            peaks[length] = who.peak_gib()
        print(name, peaks, flush=True)
        layer, others = model.base_model.model.model.layers[0], qlora_models.SIZES[name][3] - 3
        # A trained value has a gradient and two moments. A 4-bit one has its share of a scale.
        layer_gib = sum(each.nbytes * (4 if each.requires_grad else 1.033) for each in layer.parameters()) / 2**30
        slope = (peaks[32768] - peaks[16384]) / 16384
        yield (
            name,
            "checkpointing",
            {"fixed_gib": peaks[32768] - 32768 * slope + others * layer_gib, "token_gib": slope},
        )
        del model, step, layer
    who.leave_gpu()


#: For each model and so many GiB, the tokens to try first. A quarter of a host's 128 GiB holds their layers' inputs.
_TRIALS = {"3B": {12: 112_000, 16: 160_000}, "8B": {16: 96_000}, "14B": {12: 6000, 16: 38_000}}


def fits(who: Contender) -> Iterator[Row]:
    """Steps of whole models, each a tenth shorter than the last, until one fits."""
    who.take_gpu(alone=False)
    for name, trials in _TRIALS.items():
        who.limit_to(math.inf)
        with tempfile.TemporaryDirectory() as folder:
            qlora_models.save(name, Path(folder), who.device)
            who.free()
            model = qlora_models.load(name, Path(folder), "ours", who.device)
        who.patch(model, None)
        step = _stepper(who, model)
        step(1, 1024)  # From then on the optimizer has its state.
        for gib, most in trials.items():
            who.limit_to(gib)
            for tokens in (int(most * 0.9**tries) // 1000 * 1000 for tries in range(6)):
                who.free()
                with contextlib.suppress(torch.OutOfMemoryError):
                    step(1, tokens if who.gpu else 1024)
                    yield f"{name} in {gib} GiB", "checkpointing", {"tokens": tokens, "peak_gib": who.peak_gib()}
                    break
        del model, step
    who.leave_gpu()


class _Clock(transformers.TrainerCallback):
    """After the epochs that warm up, one is timed and one is profiled."""

    def __init__(self, who: Contender, warm_epochs: int) -> None:
        self.who, self.figures, self._epoch, self._profile = who, {}, -warm_epochs, contextlib.ExitStack()

    def on_epoch_end(self, args: Any, state: Any, *rest: object, **kwargs: object) -> None:
        self._epoch += 1
        if self._epoch == 0:
            self.who.take_gpu(alone=True)
            self._steps, self._start = state.max_steps // args.num_train_epochs, self.who.now_ms()
        elif self._epoch == 1:
            self.figures |= {"ms": (self.who.now_ms() - self._start) / self._steps, "peak_gib": self.who.peak_gib()}
            if state.global_step < state.max_steps:
                self._profile.enter_context(self.who.profiled(self.figures, self._steps))
        elif self._epoch == 2:
            self._profile.close()


def _train(who: Contender, kind: str, name: str, rows: list[Any], settings: dict[str, Any], **given: Any) -> Any:
    import datasets
    import trl

    checkpoints, is_slow = kind != "GRPO", who.side == "TRL"  # TRL alone takes seconds for a step, and is not profiled.
    model, clock = who.load(name, checkpoints), _Clock(who, 1 if is_slow else 2)
    arguments = getattr(trl, f"{kind}Config")(
        output_dir=tempfile.mkdtemp(),
        num_train_epochs=2 if is_slow else 4,
        gradient_checkpointing=checkpoints,
        gradient_accumulation_steps=1,
        optim="adamw_torch_fused",
        learning_rate=1e-5,
        bf16=True,
        use_cpu=not who.gpu,
        seed=0,
        logging_steps=1000,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model=model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=words.tokenizer(),
        callbacks=[clock],
        **given,
    )
    who.patch(trainer, MEMORY)
    loss = trainer.train().training_loss
    who.leave_gpu()
    return MEMORY if who.side == "ours" else _SETTINGS[checkpoints], clock.figures | {"loss": loss}


def sft(who: Contender) -> Iterator[Row]:
    """Conversations of two turns with a median of 500 tokens, in batches of 4. The replies are 60% of them."""
    generator, rows = random.Random(0), []
    for _ in range(24):
        length = max(min(int(generator.lognormvariate(6.2, 0.8)), 2048) // who.shrink, 10)
        tokens = [generator.randrange(2, 1000) for _ in range(length)]
        labels = [token if (2 * at / length) % 1 >= 0.4 else -100 for at, token in enumerate(tokens)]
        rows.append({"input_ids": tokens, "labels": labels})
    setting, figures = _train(who, "SFT", "8B", rows, {"per_device_train_batch_size": 4, "max_length": 2048})
    yield "Llama 8B, SFT", setting, figures | {"tokens": 4 * statistics.mean(len(row["labels"]) for row in rows)}


def dpo(who: Contender) -> Iterator[Row]:
    """Batches of two pairs, whose prompts and replies have about 512 tokens each."""
    generator = random.Random(0)
    rows = [
        {part: words.text(generator.randrange(448, 576) // who.shrink, step) for step, part in enumerate(_PAIR, 1)}
        for _ in range(6)
    ]
    yield "Llama 3B, DPO", *_train(who, "DPO", "3B", rows, {"per_device_train_batch_size": 2, "max_length": 2048})


_PAIR = "prompt", "chosen", "rejected"


def grpo(who: Contender) -> Iterator[Row]:
    """Eight completions of 128 tokens for one prompt of 256."""

    def reward(completion_ids: list[list[int]], **batch: object) -> list[float]:
        return [float(each[0] % 7) for each in completion_ids]

    settings = {"per_device_train_batch_size": 8, "num_generations": 8, "max_completion_length": 128 // who.shrink}
    rows = [{"prompt": words.text(256 // who.shrink, 1)}]
    yield "Qwen3 0.6B, GRPO", *_train(who, "GRPO", "0.6B", rows, settings | {"beta": 0.0}, reward_funcs=reward)
