"""Inductor's object for one kernel, changed to build through a runtime. Inductor still launches and times it."""

from __future__ import annotations

import contextlib
import copy
import functools
import linecache
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, Protocol

from triton.compiler import ASTSource

from xpu_core import Builder, BuildError, LimitError, Runtime
from xpu_core_inductor._inductor.probe import require
from xpu_core_inductor._inductor.repairs import ALIASES
from xpu_core_inductor._tiles import Kind, Shape, Tile

_HEURISTICS = "torch._inductor.runtime.triton_heuristics"
_BLOCK = re.compile(r"([XYZ]|R\d_)BLOCK")
_LANES = "threads_per_warp"  # core takes either name of this option on any Triton
_KINDS: dict[str, Kind] = {"POINTWISE": "pointwise", "REDUCTION": "looped", "PERSISTENT_REDUCTION": "persistent"}
_SLOT_BYTES = 4
_AS_STOCK = "it is timed as plain Inductor would run it"
_ORIGINS = re.compile(r"Source Nodes: \[(.*)\], Original ATen: \[(.*)\]\n(?:#.*\n)*(\w+) = async_compile")


class Owner(Protocol):
    """Who decides for a kernel."""

    runtime: Runtime

    def prepare(self, kernel: Kernel) -> object:
        """Choose among the kernel's configs, and `load` them."""


class Kernel:
    """One of Inductor's kernels. A tile stands for one of its configs."""

    def __init__(self, autotuner: Any, owner: Owner) -> None:
        self.autotuner, self.owner = autotuner, owner
        self.name: str = autotuner.fn.__name__
        self.origin = "user" if autotuner.custom_kernel else "inductor"
        self.shape = _shape(autotuner)
        self.candidates = [_tile(config) for config in autotuner.configs]
        meta = autotuner.inductor_meta
        #: Whether the user has asked for every config to be timed.
        self.exhaustive = bool(
            autotuner.custom_kernel or meta.get("max_autotune") or meta.get("max_autotune_pointwise")
        )
        #: Whether the user has asked for the same result in every run.
        self.deterministic = bool(meta.get("deterministic") or meta.get("are_deterministic_algorithms_enabled"))
        #: The `Compiler.label` under which it was written.
        self.label: str = str(meta.get("backend_hash")).partition("-")[2]
        #: Set after an error or Ctrl-C, to end a search at its next build.
        self.abandoned = False
        #: What Inductor fused into it, if a profile is wanted.
        self.ops: tuple[str, ...] = ()
        self._note = ""
        # Kernels that loop over a list of tensors count as templates too, but nobody chose their warps.
        is_template = autotuner.heuristic_type.name == "TEMPLATE" and "combo_grid_meta" not in meta
        self._known: dict[str, Any] = {
            "origin": self.origin,
            "warps_pinned": "Inductor tuned them for its template" if is_template else None,
            "aliases": None if autotuner.custom_kernel else meta.get(ALIASES, ()),
        }
        autotuner.fn.cache_key  # noqa: B018 - Triton fills it in with no lock, also for helpers that kernels share
        autotuner.__class__ = _subclass(autotuner.__class__)
        autotuner.xpu_core_kernel = self

    def builder(self, tile: Tile) -> Builder:
        """Trial builds of the kernel with this tile."""
        source, options, _ = self._source(_config(tile))
        with self.on_device():
            return self.owner.runtime.builder(source, options, **self._known)

    def load(self, tiles: Sequence[Tile], note: str) -> None:
        """Build the tiles for the device. If there are several, Inductor times them at the first launch."""
        self._note = note
        self._load([_config(tile) for tile in tiles])

    def reload(self) -> None:
        """Pass what is loaded through the owner's runtime again."""
        if self.autotuner.launchers:
            self._load([launcher.config for launcher in self.autotuner.launchers])
            self.make_launchers()

    def make_launchers(self) -> None:
        self.autotuner.launchers, self.autotuner._cached_launcher = [], None
        self.autotuner._make_launchers()

    def compile(self, config: Any) -> Any:
        source, options, meta = self._source(config)
        is_stock = self.origin == "inductor" and "grf_mode" in config.kwargs
        known = self._known | ({"warps_pinned": _AS_STOCK} if is_stock else {})
        with self.on_device():
            binary = self.owner.runtime.compile(source, options, note=self._note, ops=self.ops, **known)
        return _result_class()(binary, config, meta, self.autotuner.inductor_meta)

    def _load(self, configs: Sequence[Any]) -> None:
        results, errors = [], []
        for config in configs:
            try:
                results.append(self.compile(config))
            except (BuildError, LimitError) as error:  # Inductor passes over a config that does not build
                if isinstance(error, BuildError) and error.stopped:
                    raise
                errors.append(error)
        if not results:
            raise errors[0]
        self.autotuner.compile_results = results

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        """The current GPU is a matter of the thread."""
        guard = require("torch._dynamo.device_interface:DeviceGuard")
        with guard(self.autotuner.get_device_interface(), self.autotuner.triton_meta["device"]):
            yield

    def _source(self, config: Any) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        if self.abandoned:
            raise CancelledError
        tuner, names = self.autotuner, self.autotuner.fn.arg_names
        if hasattr(tuner, "_create_compile_options"):
            meta = tuner._create_compile_meta(config)
            options = tuner._create_compile_options(config, meta)
        else:
            meta, options = _meta_and_options(tuner, config)
        # Inductor takes all keywords for constants, but those that the kernel lacks are options, such as grf_mode.
        for name in [name for name in meta["constants"] if isinstance(name, str) and name not in names]:
            options[name] = meta["constants"].pop(name)
        return ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0]), options, meta


def load_autotuner(name: str, source: str) -> Any:
    """Run a kernel's module anew. Inductor would hand every graph the same one, whatever its runtime."""
    key, path = require("torch._inductor.codecache:PyCodeCache.write")(source)
    load = require("torch._inductor.codecache:PyCodeCache.load_by_key_path", "attrs")
    return getattr(load(key, path, attrs={}), name)


def name_ops(scope: Mapping[str, Any]) -> None:
    """Inductor tells what it fused only in a comment above each kernel, in the module whose globals these are."""
    for nodes, operators, name in _ORIGINS.findall("".join(linecache.getlines(scope.get("__file__", "")))):
        if kernel := getattr(scope.get(name), "xpu_core_kernel", None):
            kernel.ops = tuple(filter(None, f"{operators}, {nodes}".split(", ")))


def spill_slots(spill_bytes: int, lanes: int) -> int:
    """Intel counts bytes for a hardware thread. Inductor's limits are in CUDA's unit, 32-bit values for one lane."""
    return math.ceil(spill_bytes / (_SLOT_BYTES * lanes))


def _meta_and_options(tuner: Any, config: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """For an Inductor that works these out in the middle of its own compilation."""
    launch = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    meta = copy.deepcopy(tuner.triton_meta) | launch
    declared = {param.name for param in tuner.fn.params if param.is_constexpr}
    meta["constants"] = {name: launch[name] for name in launch if name in declared} | meta["constants"] | config.kwargs
    options = launch | {"debug": tuner.inductor_meta.get("assert_indirect_indexing", True), "sanitize_overflow": False}
    return meta, options | {name: meta[name] for name in ("enable_fp_fusion",) if name in meta}


def _shape(tuner: Any) -> Shape:
    meta, kind = tuner.inductor_meta, _KINDS.get(tuner.heuristic_type.name, "fixed")
    keywords = {name for config in tuner.configs for name in config.kwargs if not _BLOCK.fullmatch(name)}
    if not tuner.size_hints or tuner.triton_meta.get("native_matmul") or keywords - {"RSPLIT_SIZE", "NUM_STAGES"}:
        return Shape("fixed", {}, {})
    if getattr(tuner.configs[0], "found_by_coordesc", False):  # timed in an earlier process
        return Shape("fixed", {}, {})
    least = dict(meta.get("tma_min_block_sizes") or {})
    for block, name in (("XBLOCK", "min_xblock"), ("R0_BLOCK", "min_rblock")):
        least[block] = max(least.get(block, 1), meta.get(name) or 1)
    sizes = {f"{prefix.upper()}BLOCK": size for prefix, size in tuner.size_hints.items()}
    hint = getattr(meta.get("reduction_hint"), "name", "DEFAULT")
    scores = meta.get("tiling_scores") or {}
    along_rows = scores.get("r0_", 0) >= scores.get("x", 0) if scores else not hint.startswith("OUTER")
    return Shape(kind, sizes, least, along_rows)


def _tile(config: Any) -> Tile:
    blocks = tuple((name, size) for name, size in config.kwargs.items() if _BLOCK.fullmatch(name))
    rest = [item for item in config.kwargs.items() if item not in blocks]
    return Tile(blocks, config.num_warps, rest=repr([rest, config.num_stages]), config=config)


def _config(tile: Tile) -> Any:
    if tile == _tile(tile.config):
        return tile.config
    config = copy.copy(tile.config)
    config.kwargs = config.kwargs | dict(tile.blocks) | ({_LANES: tile.lanes} if tile.lanes != Tile.lanes else {})
    config.kwargs |= {"grf_mode": tile.mode} if tile.mode else {}
    config.num_warps = tile.num_warps
    return config


@functools.cache
def _subclass(stock: Any) -> type:
    for method in ("_precompile_worker", "_precompile_config", "_make_launchers", "get_device_interface"):
        require(f"{_HEURISTICS}:CachingAutotuner.{method}")

    class Autotuner(stock):  # type: ignore[misc]
        """It never makes a static launcher, which would load and launch a binary by itself."""

        xpu_core_kernel: Kernel

        def _precompile_worker(self) -> None:
            if not self.compile_results:
                self.xpu_core_kernel.owner.prepare(self.xpu_core_kernel)

        def _precompile_config(self, cfg: Any) -> Any:
            return self.xpu_core_kernel.compile(cfg)

    return Autotuner


@functools.cache
def _result_class() -> Any:
    stock = require(f"{_HEURISTICS}:TritonCompileResult", "kernel", "config", "compile_meta", "inductor_meta")

    class Result(stock):  # type: ignore[misc, valid-type]
        def make_launcher(self) -> Any:
            launcher = super().make_launcher()
            launcher.n_spills = spill_slots(self.kernel.n_spills, self.kernel.metadata.threads_per_warp)
            return launcher

    return Result
