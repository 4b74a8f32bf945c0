#!/usr/bin/env python3
"""Holds qgemv's diagnosis against Nsight Compute's counters, for every kernel on every shape.

The rule is Nsight Compute's own, and sees counters alone. Take the throughput of DRAM, of the SMs
and of L1 (shared memory included), each as a share of its peak. If none reaches 60%, the limit is
latency. Otherwise it is memory if DRAM is the busiest, and compute if it is not.

Exits with 1 if fewer than nine pairs in ten agree, or if the counters do not show all three causes.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

KERNELS = ["naive", "soa-smem", "padded", "dp4a", "paced"]
SHAPES = ["1024x4096", "128256x4096"]

BUSY_PERCENT = 60.0
METRICS = {
    "dram_pct": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "sm_pct": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "l1_pct": "l1tex__throughput.avg.pct_of_peak_sustained_elapsed",
    "dram_bytes": "dram__bytes_read.sum",
}

Counters = dict[str, float]
Row = dict[str, Any]


def classify(counters: Counters) -> str:
    inside = max(counters["sm_pct"], counters["l1_pct"])
    if max(counters["dram_pct"], inside) < BUSY_PERCENT:
        return "latency"
    return "memory" if counters["dram_pct"] >= inside else "compute"


def run(command: list[str], log: Path | None = None) -> str:
    """The command's output. If it fails, this exits with all that it said."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error}")
    if done.returncode:
        logged = log.read_text() if log and log.exists() else ""
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}{logged}")
    return done.stdout


def read_counters(log: str) -> list[Counters]:
    """The counters of each launch, from ncu's CSV of one metric a line."""
    launches: dict[str, Counters] = {}
    names = {metric: name for name, metric in METRICS.items()}
    for line in csv.DictReader(text for text in log.splitlines() if text.startswith('"')):
        if name := names.get(line["Metric Name"]):
            launches.setdefault(line["ID"], {})[name] = float(line["Metric Value"].replace(",", ""))
    return list(launches.values())


def profile(ncu: str, shape: list[str], log: Path) -> dict[tuple[str, str], Counters]:
    """The counters of one launch for each tensor and kernel, all from one process."""
    options = ["--clock-control", "none", "--cache-control", "all", "--kernel-name", "gemv"]
    options += ["--metrics", ",".join(METRICS.values())]
    options += ["--csv", "--print-units", "base", "--log-file", str(log)]
    table = run([ncu, *options, *shape, "--once"], log).splitlines()
    cells = [line.split() for line in table]
    pairs = [(line[1], line[2]) for line in cells if len(line) == 3 and line[1][0].isdigit()]
    counters = read_counters(log.read_text())
    if len(counters) != len(pairs):
        sys.exit(f"ncu saw {len(counters)} launches of {len(pairs)}:\n{log.read_text()}")
    return dict(zip(pairs, counters, strict=True))


def compare(row: Row, counters: Counters) -> Row:
    return {
        **{column: row[column] for column in ("kernel", "type", "tensor", "bytes", "us")},
        **counters,
        "dram_over_bytes": counters["dram_bytes"] / row["bytes"],
        "ncu": classify(counters),
        "qgemv": row["diagnosis"]["limit"],
        "evidence": row["diagnosis"]["evidence"],
    }


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="where to write the table")
    parser.add_argument("--qgemv", default="qgemv", help="the binary")
    parser.add_argument("--ncu", default="ncu", help="the profiler")
    parser.add_argument("--type", default="q4_0", help="one weight type")
    parser.add_argument("--kernels", nargs="+", default=KERNELS, metavar="RUNG")
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="ROWSxCOLS")
    return parser.parse_args()


def main() -> int:
    args = arguments()
    shape = [args.qgemv, "shape", *args.shapes, "--type", args.type]
    shape += [f"--kernel={kernel}" for kernel in args.kernels]
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "run.json")
        run([*shape, "--json", str(saved)])
        timed = json.loads(saved.read_text())
        counters = profile(args.ncu, shape, Path(folder, "ncu.csv"))

    rows = [row for row in timed["rows"] if row["status"] == "ok"]
    pairs = [compare(row, counters[row["tensor"], row["kernel"]]) for row in rows]
    agreeing = sum(pair["ncu"] == pair["qgemv"] for pair in pairs)
    table = {
        "device": timed["device"]["name"],
        "weights": timed["model"]["weights"],
        "metrics": METRICS,
        "busy_percent": BUSY_PERCENT,
        "agreeing": agreeing,
        "pairs": pairs,
    }
    args.json.write_text(json.dumps(table, indent=1) + "\n")

    print(f"{'kernel':12} {'shape':12} DRAM%  SM%  L1%  DRAM/bytes  ncu      qgemv")
    line = "{kernel:12} {tensor:12} {dram_pct:5.0f} {sm_pct:4.0f} {l1_pct:4.0f}"
    line += "  {dram_over_bytes:10.3f}  {ncu:8} {qgemv}"
    for pair in pairs:
        print(line.format_map(pair))
    print(f"{agreeing} of {len(pairs)} agree")
    causes = {pair["ncu"] for pair in pairs}
    return 0 if 10 * agreeing >= 9 * len(pairs) and len(causes) == 3 else 1


if __name__ == "__main__":
    sys.exit(main())
