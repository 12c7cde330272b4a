"""Fast `generate`: the model's step for one token is recorded once in each call, and then replayed.

`generate` itself stays Transformers'. It prepares the inputs and calls the model's `_sample`, which a patched model
overrides with `loop.py`. `obstacles.py` says when Transformers' own must run instead. For each token, `decoder.py`
replays a `step.py`, which is made like this:

1. `cache.py` moves the keys and values into buffers at fixed addresses, and `attention.py` reads them there.
2. `graph.py` traces the model's `forward` over those buffers.
3. `fusion.py` replaces groups of calls in the trace by the kernels for few tokens.
4. `xpu_core.record` records the result.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

import xpu_core
from xpu_core_kernels._hf.generation import obstacles
from xpu_core_kernels._hf.generation.decoder import Decoder
from xpu_core_kernels._hf.generation.loop import decode
from xpu_core_kernels._hf.proof.purity import UnprovenError
from xpu_core_kernels._hf.wrappers import replaces
from xpu_core_kernels._lib.origins import home_of

_HOME = "transformers.generation.utils"
_SAMPLE_PARAMETERS = "self input_ids logits_processor stopping_criteria generation_config synced_gpus streamer"
_NEEDED = {"_prefill": "is_first_iteration", "_update_model_kwargs_for_generation": "is_encoder_decoder"}
_OTHER_LOOPS = {"_beam_search": "the call uses beams", "_assisted_decoding": "the call uses assisted decoding"}
_listeners: weakref.WeakKeyDictionary[nn.Module, Callable[[str], None]] = weakref.WeakKeyDictionary()


def is_decoder(model: Any) -> bool:
    generates = hasattr(type(model), "can_generate") and model.can_generate()
    return generates and not model.config.is_encoder_decoder


def methods_for(cls: Any, uses_attention: bool) -> tuple[tuple[str, Callable[..., Any]], ...]:
    """The methods that the patched class overrides, by name."""
    sample = getattr(cls, "_sample", None)
    if sample is not None and home_of(sample) != _HOME:
        raise UnprovenError("it has a generation loop of its own")
    for name, parameter in {"_sample": _SAMPLE_PARAMETERS, **_NEEDED}.items():
        if not hasattr(cls, name) or not set(parameter.split()) <= set(
            inspect.signature(getattr(cls, name)).parameters
        ):
            raise UnprovenError(f"generate is not replayed, as this release of Transformers has another {name}")
    others = [(name, _reporting(getattr(cls, name), why)) for name, why in _OTHER_LOOPS.items() if hasattr(cls, name)]
    return ("_sample", _replaying(sample, uses_attention)), *others


def report_to(model: nn.Module, listener: Callable[[str], None]) -> None:
    """Call `listener` with a phrase on how each later `generate` of this model has run."""
    _listeners[model] = listener


@functools.cache
def _replaying(original: Callable[..., Any], uses_attention: bool) -> Callable[..., Any]:
    @replaces(original)
    def sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **state: Any,
    ) -> Any:
        config, new_tokens = generation_config, generation_config.max_length - input_ids.shape[1]
        obstacle = obstacles.in_call(self, config, new_tokens, synced_gpus)
        if obstacle := obstacle or obstacles.in_modules(dict(self.named_modules()), self.device):
            _report_obstacle(self, obstacle)
            return original(
                self, input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **state
            )
        is_users = any(getattr(each, "_is_user_defined", False) for each in state.values())
        decoder = Decoder(self, new_tokens - 1, uses_attention, config.return_dict_in_generate or is_users)
        result = decode(self, decoder, input_ids, logits_processor, stopping_criteria, config, streamer, state)
        if decoder.obstacle:
            _report_obstacle(self, decoder.obstacle)
        elif listener := _listeners.get(self):
            listener(decoder.summary)
        return result

    return sample


@functools.cache
def _reporting(original: Callable[..., Any], obstacle: str) -> Callable[..., Any]:
    @replaces(original)
    def loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        _report_obstacle(self, obstacle)
        return original(self, *args, **kwargs)

    return loop


def _report_obstacle(model: nn.Module, obstacle: str) -> None:
    phrase = f"ran Transformers' loop, because {obstacle}"
    if listener := _listeners.get(model):
        listener(phrase)
    if (runtime := xpu_core.active()) is not None:
        runtime.note(f"{type(model).__name__}.generate {phrase}.")
