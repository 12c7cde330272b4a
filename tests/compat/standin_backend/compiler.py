"""Stock Triton's real front end and first passes, then a SPIR-V module that has the right parameters and no code.

It has the habits of Intel's newer backends: numeric `grf_mode`, `warp_size`, renamed capability keys, two hidden
scratch pointers, 2-byte half scalars, output that depends on the mode, build flags of its own, a wish for the driver's
version, and questions to a device unless the target's dictionary has their answers.
"""

import re
import struct
from dataclasses import dataclass

from triton._C.libtriton import ir, passes
from triton.backends.compiler import BaseBackend

LOCAL_BYTES = 64


@dataclass
class XPUOptions:
    num_warps: int = 4
    num_ctas: int = 1
    num_stages: int = 2
    warp_size: int = 32
    grf_mode: str = "default"
    debug: bool = False
    sanitize_overflow: bool = False
    generate_native_code: bool = True
    instrumentation_mode: str = ""
    fpsan_homomorphic_casts: bool = False
    default_dot_input_precision: str = "tf32"
    allowed_dot_input_precisions: tuple = ("tf32", "ieee")
    max_num_imprecise_acc_default: int = 0
    supported_fp8_dtypes: tuple = ()
    deprecated_fp8_dot_operand_dtypes: tuple = ()
    backend_name: str = "intel"
    arch: str = ""


class XPUBackend(BaseBackend):
    binary_ext = "spv"

    def __new__(cls, target):
        raise RuntimeError("Intel's backend would compile C++ here")

    @staticmethod
    def supports_target(target):
        return target.backend == "xpu"

    def parse_target(self, arch):
        if "__intel_already_queried_extensions__" not in arch or "core_clock_rate" not in arch:
            raise RuntimeError("Intel's backend would ask a device here")
        keys = ("has_2d_block_io", "has_bfloat16_conversion", "has_f8_conversions", "driver_version")
        return {key: arch[key] for key in keys}

    def parse_options(self, given):
        return XPUOptions(**{name: given[name] for name in XPUOptions.__dataclass_fields__ if name in given})

    def get_codegen_implementation(self, options):
        return {"min_dot_size": lambda left, right: (8, 16, 16)}

    def get_module_map(self):
        return {}

    def load_dialects(self, context):
        pass

    def hash(self):
        return "stand-in"

    def add_stages(self, stages, options, language):
        stages["ttir"] = lambda module, metadata: self._simplify(module)
        stages["ttgir"] = lambda module, metadata: module
        stages["llir"] = lambda module, metadata: str(module)
        stages["spv"] = lambda text, metadata: self._skeleton(text, metadata, options)

    def _simplify(self, module):
        manager = ir.pass_manager(module.context)
        passes.common.add_inliner(manager)
        passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
        passes.common.add_canonicalizer(manager)
        manager.run(module, "stand-in")
        return module

    def _skeleton(self, text, metadata, options):
        if options.grf_mode not in ("128", "256", "auto", "default"):
            raise RuntimeError(f"Unknown grf_mode: {options.grf_mode}")
        assert not options.generate_native_code
        is_old_driver = not re.match(r"\d+\.\d+\.\d+\+\d+", metadata["target"].arch["driver_version"])
        exact = "-cl-fp32-correctly-rounded-divide-sqrt" * (is_old_driver and "tt.precise_" in text)
        metadata["build_flags"] = exact + f" -cl-intel-{options.grf_mode}-GRF-per-thread" * options.grf_mode.isdecimal()
        name, arguments = re.search(r"tt\.func public @(\w+)\((.*)", text).groups()
        types = re.findall(r"%[\w.]+: (!tt\.ptr|i\d+|b?f\d+)", arguments)
        metadata.update(name=name, shared=LOCAL_BYTES, threads_per_warp=options.warp_size, seen=self.properties)
        return _module(name, [*types, "!tt.ptr", "!tt.ptr", "local"], options.grf_mode)


def _module(name, types, mode):
    def instruction(opcode, *operands, text=None):
        words = struct.pack(f"<{len(operands)}I", *operands)
        if text is not None:
            words += text.encode().ljust(len(text) // 4 * 4 + 4, b"\0")
        return struct.pack("<HH", opcode, 1 + len(words) // 4) + words

    def declare(number, kind):
        if kind in ("!tt.ptr", "local"):
            return instruction(32, number, 4 if kind == "local" else 5, 2)
        if kind == "i1":
            return instruction(20, number)
        return instruction(22 if kind[0] == "f" else 21, number, int(kind.lstrip("ibf")))

    return b"".join(
        [
            struct.pack("<5I", 0x07230203, 0x10400, 0, 1000, 0),
            instruction(10, text=f"grf_mode {mode}"),
            instruction(15, 6, 1, text=name),
            *(declare(10 + n, kind) for n, kind in enumerate(types)),
            instruction(54, 2, 1, 0, 3),
            *(instruction(55, 10 + n, 500 + n) for n in range(len(types))),
            instruction(56),
        ]
    )
