"""The loop of greedy decoding and sampling.

Transformers' own methods run the prompt and prepare each step's inputs, and its logits processors and stopping criteria
choose the tokens. Two things differ from its loop. The model's step is replayed. And the next step is queued before the
host looks at the last token, so the GPU does not idle while the host streams text or decides whether to stop.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from xpu_core_kernels._hf.generation.decoder import GENERATOR_LOCK, Decoder


class _Text:
    """The tokens so far, and which sequences are still running. Nothing here waits for the GPU."""

    def __init__(self, prompt: Tensor, processors: Any, criteria: Any, config: Any) -> None:
        self.tokens = prompt
        self.is_running = torch.ones(len(prompt), dtype=torch.bool, device=prompt.device)
        self._processors, self._criteria, self._samples = processors, criteria, config.do_sample
        has_end_token = any(hasattr(each, "eos_token_id") for each in criteria)
        self._padding = config._pad_token_tensor.to(prompt.device) if has_end_token else None
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None

    def extend(self, all_logits: Tensor) -> Tensor:
        """Choose the next token of each sequence, and return those."""
        logits = all_logits[:, -1].to(self.tokens.device, torch.float32, copy=True)
        scores = self._processors(self.tokens, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        with GENERATOR_LOCK:
            chosen: Tensor = scores.softmax(-1).multinomial(1)[:, 0] if self._samples else scores.argmax(-1)
        if self._padding is not None:
            chosen = chosen.where(self.is_running, self._padding)
        self.tokens = torch.cat([self.tokens, chosen[:, None]], 1)
        self.is_running = self.is_running & ~self._criteria(self.tokens, self.scores)
        return chosen


class _OnItsWay:
    """A copy of some tensors to the host, which does not wait for work that is queued after it."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [each.to("cpu", non_blocking=True) for each in tensors]
        module = torch.get_device_module(tensors[0].device)
        self._copied = module.Event()
        self._copied.record(module.current_stream(tensors[0].device))

    def wait(self) -> list[Tensor]:
        self._copied.synchronize()
        return self._copies


def decode(
    model: Any, decoder: Decoder, prompt: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any, state: Any
) -> Any:
    """Generate after `prompt`. `state` has the model's other inputs, as `generate` has prepared them."""
    text = _Text(prompt, processors, criteria, config)
    outputs = model._prefill(prompt, config, state, is_first_iteration=True)
    logits = outputs.logits
    # Some releases switch the experts to an implementation for few tokens here, which reads nothing on the host.
    for_decoding = getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)
    with for_decoding(), contextlib.closing(decoder):
        while True:
            state = model._update_model_kwargs_for_generation(outputs, state, is_encoder_decoder=False)
            chosen = text.extend(logits)
            news = _OnItsWay(text.is_running, *[chosen] * (streamer is not None))
            inputs = logits = None
            if text.tokens.shape[1] < config.max_length:
                inputs = model.prepare_inputs_for_generation(text.tokens, next_sequence_length=1, **state)
                logits = decoder.try_ahead(inputs)
            is_running, *streamed = news.wait()
            if streamer is not None:
                streamer.put(*streamed)
            if not is_running.any():
                if logits is not None:
                    decoder.take_back()
                break
            if inputs is None:  # A criterion of the user's has taken the place of `max_length`.
                inputs = model.prepare_inputs_for_generation(text.tokens, next_sequence_length=1, **state)
            if logits is None and (logits := decoder.replay(inputs)) is None:
                outputs = model(**inputs, return_dict=True)
                logits = outputs.logits
    if streamer is not None:
        streamer.end()
    return _result(text, state) if config.return_dict_in_generate else text.tokens


def _result(text: _Text, state: dict[str, Any]) -> Any:
    from transformers.generation import utils

    output: Any = utils.GenerateDecoderOnlyOutput
    cache = next((state[name] for name in utils.ALL_CACHE_NAMES if name in state), None)
    field = "cache" if "cache" in output.__dataclass_fields__ else "past_key_values"
    return output(sequences=text.tokens, scores=text.scores, logits=text.logits, **{field: cache})
