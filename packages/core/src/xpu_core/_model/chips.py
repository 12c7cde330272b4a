"""Intel's GPU families and their names. Where a driver or a compiler can be asked, its answer overrides this table."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from xpu_core._model.targets import Target


@dataclass(frozen=True)
class Chip:
    """One GPU family: its typical limits, and the ways to recognise it."""

    target: Target
    #: The first two numbers of each of its IP versions, Intel's numbering of GPU designs.
    ip_versions: tuple[tuple[int, int], ...]
    #: A regular expression for its code name and its products, matched against `_bare_name`.
    products: str
    #: Ranges of PCI device ids, for when no IP version is known.
    pci_ids: tuple[tuple[int, int], ...] = ()
    #: What Intel's Triton calls it, where that is not the target's name.
    triton_name: str = ""
    #: The driver's name for the family's typical product, and its memory: 0 for an integrated GPU.
    product: str = "Intel(R) Graphics"
    memory_gib: int = 0
    #: The same for each of its cards, by the model as `_bare_name` spells it.
    cards: dict[str, tuple[str, int]] = field(default_factory=dict)


def _cards(name: str, **memory_gib: int) -> dict[str, tuple[str, int]]:
    return {model.lower(): (name.format(model.replace("Max", "Max ")), size) for model, size in memory_gib.items()}


_ARC, _ARC_PRO = "Intel(R) Arc(TM) {} Graphics", "Intel(R) Arc(TM) Pro {} Graphics"


_XE_HPG = Target(
    name="dg2",
    cores=32,
    engines_per_core=16,
    register_bytes=32,
    sub_group_sizes=(8, 16, 32),
    local_memory_bytes=64 * 1024,
    has_fp64=False,
    features=frozenset({"dpas", "bf16"}),
)
_XE2 = Target(name="bmg", cores=20, features=frozenset({"dpas", "dpas_tf32", "block_io", "bf16"}))
_XE3 = replace(_XE2, threads_by_registers=((32, 10), (64, 10), (96, 10), (128, 8), (160, 6), (192, 5), (256, 4)))
_XE3P = replace(
    _XE2,
    threads_by_registers=((32, 8), (64, 8), (96, 8), (128, 8), (160, 6), (192, 5), (256, 4), (512, 4)),
    local_memory_bytes=384 * 1024,
    block_io_alignment=4,
    features=_XE2.features | {"dpas_fp8", "dpas_scaled", "fp8", "fp4", "prefetch_256"},
)
_NO_OPTIONAL_FEATURES = replace(_XE2, features=frozenset())
_CHIPS = (
    Chip(
        replace(_XE2, name="pvc", cores=64),
        ((12, 60), (12, 61)),
        r"pontevecchio|max(1\d{3}[a-z]*|series)",
        ((0x0BD0, 0x0BDB), (0x0B69, 0x0B6E)),
        product="Intel(R) Data Center GPU Max 1550",
        memory_gib=64,
        cards=_cards("Intel(R) Data Center GPU {}", Max1100=48, Max1550=64),  # one of the 1550's two stacks
    ),
    Chip(
        replace(_XE_HPG, ocloc_name="acm-g10"),  # depending on its version, ocloc takes `dg2` for no GPU or for three
        ((12, 55), (12, 56), (12, 57)),
        r"alchemist|(pro)?a(\d{2,3}[aem]?|series)|flex1[47]0v?",
        ((0x4F80, 0x4F88), (0x5690, 0x56C2)),
        product="Intel(R) Arc(TM) A770 Graphics",
        memory_gib=16,
        cards=_cards(_ARC, A310=4, A380=6, A580=8, A750=8, A770=16) | _cards(_ARC_PRO, A40=6, A50=6, A60=12),
    ),
    Chip(
        replace(_XE_HPG, name="mtl", cores=8, has_fp64=True, features=frozenset()),
        ((12, 70), (12, 71)),
        r"meteorlake[hu]?|arrowlake[su]|coreultra[579](1\d\d[hu]l?|2\d\d(k|t|u|hx)?)",
        ((0x7D40, 0x7D45), (0x7D55, 0x7D55), (0x7DD5, 0x7DD5)),
        product="Intel(R) Arc(TM) Graphics",
    ),
    Chip(
        replace(_XE_HPG, name="arl-h", cores=8, has_fp64=True),
        ((12, 74),),
        r"arrowlakeh?|1[34]0t|coreultra[579]2\d\dh",
        product="Intel(R) Arc(TM) 140T GPU",
    ),
    Chip(
        replace(_XE2, name="lnl", cores=8),
        ((20, 4),),
        r"lunarlake|1[34]0v|coreultra[579]2\d\dv",
        product="Intel(R) Arc(TM) 140V GPU",
    ),
    Chip(
        _XE2,
        ((20, 1), (20, 2)),
        r"battlemage|(pro)?b([57]\d0|[5-7]\d|series)",
        product="Intel(R) Arc(TM) B580 Graphics",
        memory_gib=12,
        cards=_cards(_ARC, B570=10, B580=12) | _cards(_ARC_PRO, B50=16, B60=24, B65=32, B70=32),
    ),
    Chip(
        replace(_XE3, name="ptl", cores=12),
        ((30, 0), (30, 1)),
        r"pantherlake|(pro)?b3\d0|coreultrax?[579]3\d\dh?",
        triton_name="ptl_h",
        product="Intel(R) Arc(TM) B390 GPU",
    ),
    Chip(replace(_XE3, name="wcl", cores=2), ((30, 3),), r"wildcatlake"),
    Chip(replace(_XE3, name="nvl-s", cores=2), ((30, 4),), r"novalakes?"),
    Chip(replace(_XE3P, name="cri", cores=32), ((35, 11),), r"crescentisland", memory_gib=160),
)
KNOWN_TARGETS = {chip.target.name: chip.target for chip in _CHIPS}
_BY_IP_VERSION = {version: chip.target for chip in _CHIPS for version in chip.ip_versions}


def _bare_name(name: str) -> str:
    """Drop brand words and punctuation: `Intel(R) Arc(TM) B580 Graphics` becomes `b580`."""
    return re.sub(r"\(r\)|\(tm\)|intel|arc|data.?center|gpu|graphics|processor|[\W_]", "", name.lower())


def target_name(name: str) -> str:
    """The family of a product or a code name. Any other name is only put in lower case, with hyphens for spaces."""
    bare = _bare_name(name)
    for chip in _CHIPS:
        if bare == _bare_name(chip.target.name) or re.fullmatch(chip.products, bare):
            return chip.target.name
    return "-".join(name.lower().split())


def triton_name(name: str) -> str:
    """What Intel's Triton calls a target."""
    known = (chip.triton_name for chip in _CHIPS if chip.target.name == name)
    return next(known, "") or name.replace("-", "_")


def names_product(name: str) -> bool:
    """Whether this is a card whose memory is known, and not a family or a code name."""
    return any(_bare_name(name).removeprefix("pro") in chip.cards for chip in _CHIPS)


def describe_product(target: str, card: str | None = None) -> tuple[str, int]:
    """A product's name as its driver gives it, and its own memory in GiB, of which an integrated GPU has none.

    It is `card` if that is a known product of the target, and otherwise the product that has the target's figures.
    """
    for chip in _CHIPS:
        if target.startswith(chip.target.name):
            return chip.cards.get(_bare_name(card or "").removeprefix("pro"), (chip.product, chip.memory_gib))
    return Chip.product, 0


def describe_target(name: str) -> Target:
    """The usual limits of an Intel GPU family, with no compiler attached.

    `name` is a family (`bmg`), a product (`Arc B580`), a code name (`Lunar Lake`), an IP version (`20.1.0`) or a PCI
    id. A suffix such as `-g21` is ignored for the look-up. An IP version that is newer than this table gets the limits
    of the one before it, and any other unknown name those of `bmg` with no optional features.
    """
    name = target_name(name)
    if numbers := re.fullmatch(r"(\d+)\.(\d+)(\.\d+)?", name):
        version = int(numbers[1]), int(numbers[2])
        if version in _BY_IP_VERSION:
            return _BY_IP_VERSION[version]
        before = max((known for known in _BY_IP_VERSION if known < version), default=None)
        return replace(_BY_IP_VERSION[before] if before else _NO_OPTIONAL_FEATURES, name=name, ocloc_name="")
    if re.fullmatch(r"0x[0-9a-f]+", name):
        known = (chip.target for chip in _CHIPS for first, last in chip.pci_ids if first <= int(name, 16) <= last)
        return next(known, replace(_NO_OPTIONAL_FEATURES, name=name))
    family = KNOWN_TARGETS.get(re.split("[-_]", name)[0], _NO_OPTIONAL_FEATURES)
    return KNOWN_TARGETS.get(name) or replace(family, name=name, ocloc_name="")
