"""Who decides a kernel's variant: the config, the kernel, other plugins, a tuning file, then the built-in policy."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from xpu_core._cache import Cache, Entry, key_of
from xpu_core._config.model import Config
from xpu_core._errors import BuildError, ConfigError, LimitError
from xpu_core._plugins import Plugins, impossible_answer
from xpu_core._report.model import TrialReport
from xpu_core._trials import Trials
from xpu_core._tuning import Tuning
from xpu_core._types import GrfChoice, Kernel
from xpu_core._variants import Variant


class Decision(BaseModel):
    variant: Variant
    decided_by: str
    reason: str
    #: None where the kernel as written does not build.
    default_spill_bytes: int | None
    trials: list[TrialReport]
    notes: list[str] = []


class _UnsettledError(Exception):
    """Carries a decision that serves this run but must not be cached."""

    def __init__(self, decision: Decision) -> None:
        self.decision = decision


@functools.cache
def _policies_key() -> str:
    return key_of([path.read_bytes() for path in sorted(Path(__file__).with_name("_policies").glob("*.py"))])


class Selector:
    def __init__(self, plugins: Plugins, config: Config, cache: Cache, toolchain_key: str) -> None:
        self._plugins, self._config, self._cache, self._toolchain_key = plugins, config, cache, toolchain_key
        self._tuning = Tuning(config.tuning_file)

    def policy_for(self, kernel: Kernel) -> str:
        default = "fit" if kernel.origin == "inductor" else "spill"
        return self._config.for_kernel(kernel.name).policy or self._config.policy or default

    def decide(self, trials: Trials) -> Decision:
        own, entry = trials.source.kernel, self._config.for_kernel(trials.source.kernel.name)
        mode = entry.grf_mode or own.grf_mode
        kernel = replace(own, grf_mode=mode, num_warps=trials.num_warps, sub_group_size=trials.sub_group_size)
        asked, policy = trials.variant(mode), self.policy_for(own)

        if trials.target.kind == "cpu" and policy != "measure":
            return self._conclude(trials, asked, "none", "the CPU device has no register modes; name a target")
        if mode != "default" and policy == "spill":
            who = "config" if entry.grf_mode else "kernel"
            return self._conclude(trials, asked, who, f"the {who} sets grf_mode={mode}")
        # Other plugins may depend on anything, so they are asked in every process. Their trial builds are cached.
        if mode == "default" and not entry.model_fields_set and trials.target.kind != "cpu":
            answer = self._plugins.select_grf(kernel, trials.target, trials, self._config, policy=None)
            if answer:
                return self._follow(trials, *answer)
        tuned, notes = self._tuning.look_up(trials, kernel)
        if tuned:
            variant = trials.variant(tuned.grf_mode, tuned.num_warps, tuned.sub_group_size)
            return _decision(trials, variant, "tuning file", tuned.reason, tuned.default_spill_bytes)
        decision = self._remembered(trials, kernel, policy)
        return decision.model_copy(update={"notes": notes})

    def _remembered(self, trials: Trials, kernel: Kernel, policy: str) -> Decision:
        settings = self._config.model_dump(include={"spill_threshold_bytes", "max_trials", "disable_plugins"})
        entry = self._config.for_kernel(kernel.name).model_dump()
        asked = (kernel, trials.source.kernel.grf_mode, trials.source.key, trials.source.warps_pinned, trials.target)
        key = key_of(_policies_key(), self._toolchain_key, policy, settings, entry, asked)

        def search() -> Entry:
            answer = self._plugins.select_grf(kernel, trials.target, trials, self._config, policy=policy)
            decision = self._follow(
                trials, *answer or (policy, GrfChoice(kernel.grf_mode, "the policy is switched off"))
            )
            if trials.disturbed or (policy == "measure" and not trials.times_ms):
                raise _UnsettledError(decision)
            return decision.model_dump(mode="json"), b""

        try:
            return Decision.model_validate(self._cache.fetch("decision", key, search)[0])
        except _UnsettledError as unsettled:
            return unsettled.decision

    def _follow(self, trials: Trials, plugin: str, choice: GrfChoice) -> Decision:
        try:
            variant = trials.variant(choice.mode, choice.num_warps, choice.sub_group_size)
        except (ConfigError, LimitError, TypeError) as error:
            raise impossible_answer(plugin, error) from None
        try:
            return self._conclude(trials, variant, plugin, str(choice.reason))
        except LimitError as error:
            if variant[1:] == (trials.num_warps, trials.sub_group_size):
                raise  # the kernel's own fault
            raise impossible_answer(plugin, error) from None

    def _conclude(self, trials: Trials, variant: Variant, who: str, reason: str) -> Decision:
        """Build the variant, and beside it the kernel as written, which the report compares it with."""
        own, default_spill_bytes = trials.source.kernel, None
        chosen = trials.start(*variant)
        if trials.target.kind != "cpu":
            with contextlib.suppress(BuildError, LimitError):
                default_spill_bytes = trials(own.grf_mode, own.num_warps, own.sub_group_size).spill_bytes
        chosen.result()
        return _decision(trials, variant, who, reason, default_spill_bytes)


def _decision(trials: Trials, variant: Variant, who: str, reason: str, default_spill_bytes: int | None) -> Decision:
    trials.wait()
    return Decision(
        variant=variant, decided_by=who, reason=reason, default_spill_bytes=default_spill_bytes, trials=trials.history()
    )
