"""Who decides a kernel's variant: the config, the kernel, `xpu_select_grf`, a tuning file, then the named policy."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from pydantic import BaseModel

from xpu_core._backends.protocol import Services
from xpu_core._build.cache import Entry
from xpu_core._build.keys import code_of, key_of
from xpu_core._model.errors import BuildError, ConfigError, LimitError, PluginError, XpuCoreError
from xpu_core._model.types import GrfChoice, Kernel
from xpu_core._model.variants import Variant
from xpu_core._plugins.hookspecs import Policy
from xpu_core._plugins.relay import blame
from xpu_core._report.model import TrialReport
from xpu_core._select.trials import Trials
from xpu_core._select.tuning import Tuning

#: The settings that a policy's decision may depend on, apart from the kernel's entry and its plugin's sections.
_POLICY_SETTINGS = {"spill_threshold_bytes", "max_trials", "disable_plugins"}
#: Stands in for a built-in policy whose plugin is disabled.
_SWITCHED_OFF = Policy(lambda kernel: GrfChoice(kernel.grf_mode, "the policy is switched off"))


class Decision(BaseModel):
    variant: Variant
    decided_by: str
    reason: str
    #: None where the kernel as written does not build.
    default_spill_bytes: int | None
    trials: list[TrialReport]
    #: Whether whoever decided was allowed to try other warp counts.
    searched: bool = False
    notes: list[str] = []
    #: A compiler died or was stopped during the search, so the decision is neither cached nor saved.
    provisional: bool = False


class NeedsLaunchError(XpuCoreError):
    """The decision waits for the kernel's first launch, which has the arguments to time it on."""


class _UncachedError(Exception):
    """Carries a decision that serves this run but must not be cached."""

    def __init__(self, decision: Decision) -> None:
        self.decision = decision


class Selector:
    def __init__(self, services: Services, backend_key: str) -> None:
        self._plugins, self._config, self._cache = services.plugins, services.config, services.cache
        self._backend_key = backend_key
        self.tuning = Tuning(self._config.tuning_file)
        self._policy_keys: dict[str, str] = {}

    def policy_for(self, kernel_name: str, origin: str) -> tuple[str, Policy]:
        default = "fit" if origin == "inductor" else "spill"
        name = self._config.for_kernel(kernel_name).policy or self._config.policy or default
        return name, self._plugins.policies.get(name, _SWITCHED_OFF)

    def decide(self, trials: Trials) -> Decision:
        own, entry = trials.source.kernel, self._config.for_kernel(trials.source.kernel.name)
        mode = trials.grf_mode
        kernel = replace(own, grf_mode=mode, num_warps=trials.num_warps, sub_group_size=trials.sub_group_size)
        asked, (name, policy) = trials.variant(mode), self.policy_for(own.name, own.origin)

        if not trials.target.is_gpu and not policy.timed:
            return _conclude(trials, asked, "none", "the CPU device has no register modes; name a target")
        if mode != "default" and not policy.varies_warps:
            who = "config" if entry.grf_mode else "kernel"
            return _conclude(trials, asked, who, f"the {who} sets grf_mode={mode}")
        # These plugins may depend on anything, so they are asked in every process. Their trial builds are cached.
        if mode == "default" and not entry.model_fields_set and trials.target.is_gpu:
            answer = self._plugins.select_grf(kernel, trials.target, trials, self._config)
            if answer:
                return _follow(trials, answer[1], answer[0], answer[0])
        tuned, notes = self.tuning.look_up(trials, kernel)
        if tuned:
            variant = trials.variant(tuned.grf_mode, tuned.num_warps, tuned.sub_group_size)
            decision = _decision(trials, variant, "tuning file", tuned.reason, tuned.default_spill_bytes)
            return decision.model_copy(update={"searched": True})
        decision = self._cached(trials, kernel, name, policy)
        return decision.model_copy(update={"notes": notes, "searched": policy.varies_warps})

    def _cached(self, trials: Trials, kernel: Kernel, name: str, policy: Policy) -> Decision:
        """The named policy's decision, from the cache if nothing that it depends on has changed."""
        if policy is _SWITCHED_OFF:
            return _follow(trials, policy.choose(kernel), name, name)
        owner = self._plugins.owner_of_policy(name)
        if name not in self._policy_keys:
            settings = self._config.model_dump(include=_POLICY_SETTINGS)
            code = (code_of("xpu_core"), self._plugins.key_of([owner], self._config))
            self._policy_keys[name] = key_of(code, self._backend_key, name, settings)
        entry = self._config.for_kernel(kernel.name).model_dump()
        asked = (kernel, trials.source.kernel.grf_mode, trials.source.key, trials.source.warps_pinned, trials.target)

        def search() -> Entry:
            if policy.timed and trials.timer is None:
                raise NeedsLaunchError
            choice = self._plugins.ask_policy(name, kernel, trials.target, trials, self._config)
            decision = _follow(trials, choice, name, owner)
            if decision.provisional or (policy.timed and not trials.times_ms):
                raise _UncachedError(decision)
            return decision.model_dump(mode="json"), b""

        try:
            key = key_of(self._policy_keys[name], entry, asked, trials.source.known_aliasing)
            return Decision.model_validate(self._cache.fetch("decision", key, search)[0])
        except _UncachedError as uncached:
            return uncached.decision


def _follow(trials: Trials, choice: GrfChoice, who: str, plugin: str) -> Decision:
    """Build what a plugin has chosen. If the target cannot run that, the error names the plugin."""
    try:
        variant = trials.variant(choice.mode, choice.num_warps, choice.sub_group_size)
    except (ConfigError, LimitError, TypeError) as error:
        raise _impossible(plugin, error) from None
    try:
        return _conclude(trials, variant, who, str(choice.reason))
    except LimitError as error:
        if variant[1:] == (trials.num_warps, trials.sub_group_size):
            raise  # the plugin kept the kernel's own warps, so it is not to blame
        raise _impossible(plugin, error) from None


def _impossible(plugin: str, error: Exception) -> PluginError:
    return blame(plugin, f"gave an impossible answer. {error}")


def _conclude(trials: Trials, variant: Variant, who: str, reason: str) -> Decision:
    """Build the chosen variant, and beside it the kernel as written, whose spill the report shows for comparison."""
    own, default_spill_bytes = trials.source.kernel, None
    chosen = trials.start(*variant)
    if trials.target.is_gpu:
        with contextlib.suppress(BuildError, LimitError):
            default_spill_bytes = trials(own.grf_mode, own.num_warps, own.sub_group_size).spill_bytes
    chosen.result()
    return _decision(trials, variant, who, reason, default_spill_bytes)


def _decision(trials: Trials, variant: Variant, who: str, reason: str, default_spill_bytes: int | None) -> Decision:
    trials.wait()
    return Decision(
        variant=variant,
        decided_by=who,
        reason=reason,
        default_spill_bytes=default_spill_bytes,
        trials=trials.history(),
        provisional=trials.interrupted,
    )
