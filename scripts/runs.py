"""Reads the runs in results/, and adds up their rows."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent

Json = dict[str, Any]

# Its heading, then its rows.
Table = Iterator[list[str]]


def code(name: str) -> str:
    return f"`{name}`"


def exists(name: str) -> bool:
    return (ROOT / "results" / f"{name}.json").exists()


@cache
def load(name: str) -> Json:
    """`h100/probe` is results/h100/probe.json."""
    run: Json = json.loads((ROOT / "results" / f"{name}.json").read_text())
    return run


def version(*names: str) -> str:
    """The version of ggml that these runs record for their builds of llama.cpp."""
    return ", ".join(sorted({peer["version"] for name in names for peer in load(name)["peers"]}))


def layers(name: str) -> str:
    """Those that a run was limited to."""
    return str(load(name)["settings"]["layers"] or "all")


@dataclass(frozen=True)
class Total:
    """Total bytes over total time, as the summary weighs rows."""

    us: float
    roof_us: float

    @property
    def pct(self) -> str:
        return f"{100 * self.roof_us / self.us:.1f}"

    @property
    def ms(self) -> str:
        return f"{self.us / 1000:.3f}"

    def times(self, peer: "Total") -> str:
        return f"{peer.us / self.us:.2f}"


def rows(name: str, token: bool = False, **wanted: Any) -> list[Json]:
    """A run's ok cold rows of tensors, or of the token, with these values in these columns."""
    return [
        row
        for row in load(name)["rows"]
        if (row["status"], row["cache"], row["tensor"] == "token") == ("ok", "cold", token)
        and all(row[column] == value for column, value in wanted.items())
    ]


def total(name: str, *kernels: str, token: bool = False, **wanted: Any) -> Total:
    """The total of the fastest of `kernels` that has such rows."""
    groups = [rows(name, token, kernel=kernel, **wanted) for kernel in kernels]
    return min((total_of(group) for group in groups if group), key=lambda total: total.us)


def total_of(group: list[Json]) -> Total:
    """Each tensor counts at its shape's median, but the parts of a real token add up."""
    shapes: dict[object, list[Json]] = {}
    for index, row in enumerate(group):
        shape = tuple(row[column] for column in ("type", "rows", "cols", "bytes"))
        shapes.setdefault(index if row["cache"] == "decode" else shape, []).append(row)
    us = roof_us = 0.0
    for alike in shapes.values():
        us += len(alike) * median(row["us"] for row in alike)
        roof_us += len(alike) * median(row["bytes"] / row["roof_gbps"] / 1e3 for row in alike)
    return Total(us, roof_us)


def token(name: str, *kernels: str) -> Total:
    return total(name, *kernels, token=True)


def kernels(name: str) -> list[str]:
    """Those that have rows of tensors, in ladder order."""
    return list(dict.fromkeys(row["kernel"] for row in rows(name)))


def pct(name: str, kernel: str, **wanted: Any) -> str:
    """Empty where the kernel does not take the type."""
    return total(name, kernel, **wanted).pct if rows(name, False, kernel=kernel, **wanted) else ""
