"""What was read from a layer's linear modules, kept for as long as nothing about them changes.

Reading them takes longer than launching their kernels. Comparing all their attributes by identity takes far less.
"""

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress, count
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from xpu_core_kernels._hf.proof.bindings import bind, checker
from xpu_core_kernels._hf.walk import modules_in, parameters_of
from xpu_core_kernels._lib.modules import has_global_hooks

MEMO = "_xpu_core_memo"
"""The layer's attribute. A table of ours would keep the layer alive, since a hook may refer to it."""
_ENTRIES = 2
"""With adapters and without, as for DPO's reference."""
_PATIENCE = 4
"""After so many calls in a row with new attributes, snapshots are rarely taken. One costs more than a reading."""
_IDLE = {
    name for name in vars(nn.Module()) if not name.endswith(("ward_hooks", "ward_pre_hooks", "parameters", "modules"))
}
"""The tables of a module that have no bearing on a call while it has no hooks."""
_Value = TypeVar("_Value")
_form_of = operator.attrgetter("dtype", "requires_grad")
_memos: "weakref.WeakSet[Memo]" = weakref.WeakSet()


class _Snapshot:
    """The attributes of modules, of their parameters and 4-bit states, and the members of those that are containers."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        modules = modules_in(*roots)
        self._modules = [each for each in modules if not isinstance(each, nn.ModuleDict | nn.ParameterDict)]
        holders: list[Any] = [*self._modules, *parameters_of(modules)]
        for holder in holders:
            holders += filter(None, map(vars(holder).get, ("quant_state", "state2")))
        tables = list({id(holder): vars(holder) for holder in holders}.values())
        inner = [value for table in tables for name, value in table.items() if name not in _IDLE]
        self._containers = tables + [each for each in inner if isinstance(each, dict | list)]
        self._containers += [each._modules for each in modules if isinstance(each, nn.ModuleDict)]
        self._views = [each.values() if isinstance(each, dict) else each for each in self._containers if each]
        self._values = list(chain.from_iterable(self._views))
        self._tensors = list({id(each): each for each in self._values if issubclass(type(each), Tensor)}.values())
        self._facts = self._read_facts()
        classes = dict.fromkeys(map(type, self._modules))
        functions = [bind(functional, "linear"), bind(functional, "dropout")]
        self._are_bound = checker([*functions, *(bind(cls, "forward") for cls in classes)])

    def _read_facts(self) -> list[list[Any]]:
        with torch._C.DisableTorchFunctionSubclass():
            of_tensors = list(map(Tensor.data_ptr, self._tensors)), list(map(_form_of, self._tensors))
        return [list(map(len, self._containers)), list(map(type, self._modules)), *of_tensors]

    def holds(self) -> bool:
        values = list(chain.from_iterable(self._views))
        for place in compress(count(), map(operator.is_not, values, self._values)):
            # PEFT makes a new list of the same names whenever it switches back to an adapter.
            if not type(values[place]) is type(self._values[place]) is list or values[place] != self._values[place]:
                return False
        return self._read_facts() == self._facts and self._are_bound() and not has_global_hooks()


class Memo:
    def __init__(self) -> None:
        self._entries: list[tuple[object, _Snapshot, Any]] = []
        self._misses = 0
        _memos.add(self)

    def get(
        self, modules: Sequence[nn.Module], key: Iterable[object], read: Callable[[], tuple[_Value, bool]]
    ) -> _Value:
        """The result of `read`, which depends only on `modules` and `key`, and also says whether it may be kept."""
        key = (*key, *modules)
        for known, snapshot, value in self._entries:
            if known == key and snapshot.holds():
                self._misses = 0
                return value  # type: ignore[no-any-return]
        value, may_be_kept = read()
        self._misses += 1
        if may_be_kept and (self._misses <= _PATIENCE or not self._misses % _PATIENCE**2):
            self._entries = [(key, _Snapshot(modules), value), *self._entries][:_ENTRIES]
        return value

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of the layer, or a saved one, starts without."""
        return tuple, ()


def memo_of(layer: nn.Module) -> Memo:
    if not (memo := vars(layer).get(MEMO)):
        memo = vars(layer)[MEMO] = Memo()
    return memo


def forget_all() -> None:
    """Call this when weights may have been replaced or moved, so that the old ones are freed at once."""
    for memo in list(_memos):
        memo._entries, memo._misses = [], 0
