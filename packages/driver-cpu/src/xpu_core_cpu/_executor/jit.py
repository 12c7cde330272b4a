"""Compiles staged functions to object code with LLVM, and loads that into this process."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from llvmlite import binding

#: Adds one function, with the given name, to a module of llvmlite's.
Stage = Callable[[Any, str], None]


def _host_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), jit=True
    )


_machine = _host_machine()
_engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _host_machine())
_objects: dict[str, bytes] = {}
_addresses: dict[str, int] = {}
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def object_code(name: str, stage: Stage) -> bytes:
    """Each name is compiled once in a process."""
    from llvmlite import ir

    with _lock:
        if name not in _objects:
            module = ir.Module()
            module.triple, module.data_layout = _machine.triple, str(_machine.target_data)
            stage(module, name)
            parsed = binding.parse_assembly(str(module))
            parsed.verify()
            _simplify(parsed)
            _objects[name] = _machine.emit_object(parsed)
        return _objects[name]


def _simplify(module: Any) -> None:
    """The functions are written as vectors already, so a few cheap passes do."""
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(_machine, binding.create_pipeline_tuning_options()))


def address_of(name: str, code: bytes) -> int:
    """Load a function's object code, unless it is there already. It stays until the process ends."""
    with _lock:
        if name not in _addresses:
            _objects.setdefault(name, code)
            _engine.add_object_file(binding.ObjectFileRef.from_data(code))
            _engine.finalize_object()
            _addresses[name] = _engine.get_function_address(name)
        return _addresses[name]
