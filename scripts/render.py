#!/usr/bin/env python3
"""Rewrites the tables, the sample outputs and the charts of the README and the docs from results/.

A generated part stands between `<!-- begin NAME -->` and `<!-- end -->`. With --check nothing is
written, and the exit code is 1 if anything would change. It is 1 too if results/ is too large.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from runs import ROOT, Table, exists, load
from tables import TABLES

RESULTS_BYTES = 2_500_000
PART = re.compile(r"(<!-- begin (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
NUMBER = re.compile(r"[-+]?[\d.]+%?( \([-\d.]+\)| / [\d.]+)?|as shipped|")


def markdown(table: Table) -> str:
    heading, *body = table
    numeric = [all(NUMBER.fullmatch(cell) for cell in column) for column in zip(*body, strict=True)]
    rule = ["--:" if right else "---" for right in numeric]
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, rule, *body))


def report(qgemv: str, run: str, *flags: str) -> str:
    command = [qgemv, "report", str(ROOT / "results" / f"{run}.json"), *flags]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def session(qgemv: str, name: str, file: str = "llama-2-7b.q4_0.gguf") -> str:
    """The command that makes a saved run of the model in `file`, and the summary that it prints."""
    run = load(name)
    words = ["qgemv", run["command"], file]
    if layers := run["settings"]["layers"]:
        words += ["--layers", layers]
    if tensors := run["settings"]["tensors"]:
        words += [f"--tensor {tensor}" for tensor in tensors]
        for flag, field in (("--depth", "depth"), ("--cache-type", "cache_type")):
            words += [flag, ",".join(dict.fromkeys(str(row[field]) for row in run["rows"]))]
    elif run["command"] == "model" and all(row["tensor"] != "token" for row in run["rows"]):
        words += ["--no-token"]
    for label in (peer["label"] for peer in run["peers"]):
        words += ["--ggml", "llama.cpp/build" if label == "ggml" else f"{label}={label}/build"]
    rungs = [kernel["name"] for kernel in run["kernels"] if kernel["origin"] == "ladder"]
    if tensors:
        rungs += [peer["label"] for peer in run["peers"]]
    if rungs and "naive" not in rungs:
        words += [f"--kernel={rungs[0]}" if len(rungs) == 1 else f"--kernel={{{','.join(rungs)}}}"]
    return f"```console\n$ {' '.join(words)}\n{report(qgemv, name)}```\n"


def render(qgemv: str) -> dict[Path, str]:
    ladder, whole = "h100/ladder.q4_0", "h100/model.llama-2-7b.q4_0"
    model = whole if exists(whole) else ladder
    parts = {name: markdown(table()) for name, table in TABLES.items()}
    parts["model"] = session(qgemv, model)
    parts["output"] = session(qgemv, "h100/token.llama-2-7b.q4_0")
    parts["decode_output"] = session(qgemv, "h100/decode.llama-2-7b.q4_0")
    patched = "gemma-4-26b-a4b.q4_k_m"
    parts["patch_output"] = session(qgemv, f"h100/decode.{patched}", f"{patched}.gguf")
    parts["depth_output"] = session(qgemv, "h100/attention.qwen3.6-27b", "qwen3.6-27b.q4_0.gguf")
    parts["example"] = f"```cuda\n{(ROOT / 'examples/mine.cu').read_text()}```\n"
    files = {
        page: PART.sub(lambda part: part[1] + parts[part[2]] + part[3], page.read_text())
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    }
    for chart, run in (("ladder.svg", ladder), ("heatmap.svg", model)):
        with tempfile.TemporaryDirectory() as charts:
            report(qgemv, run, "--svg", charts)
            files[ROOT / "docs" / chart] = Path(charts, chart).read_text()
    return files


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--qgemv", default=str(ROOT / "target/release/qgemv"), metavar="PATH")
    args = parser.parse_args()
    files = render(args.qgemv)
    stale = [path for path, text in files.items() if not path.exists() or path.read_text() != text]
    for path in stale:
        if args.check:
            print(f"{path.relative_to(ROOT)} disagrees with results/: run scripts/render.py")
        else:
            path.write_text(files[path])
    size = sum(path.stat().st_size for path in ROOT.glob("results/*/*"))
    if size > RESULTS_BYTES:
        print(f"results/ holds {size} bytes, and may hold {RESULTS_BYTES}")
    return int(size > RESULTS_BYTES or (args.check and bool(stale)))


if __name__ == "__main__":
    sys.exit(main())
