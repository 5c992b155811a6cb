"""Numbers as people read them. A missing one is a dash."""

from __future__ import annotations

import math

MISSING = "–"


def count(value: float) -> str:
    return f"{value:,.0f}" if math.isfinite(value) else MISSING


def iterations(covered: list[int]) -> str:
    return f"{covered[0]:,}" + (f" to {covered[-1]:,}" if len(covered) > 1 else "")


def plain(value: float) -> str:
    return f"{value:#.5g}".rstrip(".") if math.isfinite(value) else MISSING


def short(value: float) -> str:
    """For an axis: 12.5k, 3M."""
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e3 * size:
            return f"{value / size:.5g}{letter}"
    return f"{value + 0.0:.5g}"


def byte_unit(value: float) -> tuple[int, str]:
    names = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = sum(value >= 1024**above for above in range(1, len(names)))
    return 1024**power, names[power]


def size(value: float) -> str:
    unit, name = byte_unit(value)
    return f"{value / unit:.4g} {name}" if math.isfinite(value) else MISSING


def gap(percent: float) -> str:
    return f"{percent:+.2f}%" if abs(percent) < 1e4 else f"{percent:+.1e}%" if math.isfinite(percent) else MISSING


def health(figure: str, value: float) -> str:
    return f"{value:.1f} dB" if figure == "snr_db" else f"{100 * value:.3g}%"
