#!/usr/bin/env python3
"""Checks that a patched llama.cpp gives logits as near the CPU's as the stock build does.

    scripts/architectures.py llama.cpp stock patched --quantize archs/*.gguf

Each model is used in each of the ways in tests/patch/uses.cpp: by the stock build without a GPU,
which is the reference, and by both builds with it. `.ci/llama` writes llama.cpp's test model of
each architecture. The exit code is 1 if the patched build is worse in any use. Needs g++.
"""

import argparse
import math
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
from array import array
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runs import ROOT

# The patched build may have this NMSE, or so many times the stock build's.
NEGLIGIBLE, FACTOR = 2e-5, 3

# With a quantized cache, the CPU and the stock build round q to eight bits in the same way, and the
# patch does not round it. So such a use has a second reference: the same tokens with an f16 cache.
UNROUNDED = {"q8_0-cache": "plain"}

Logits = list[Sequence[float]]


class Worker:
    """The program of uses.cpp with one build's libraries. After a crash it starts again."""

    def __init__(self, program: Path, build: Path, gpu: bool) -> None:
        self.program = program
        libraries = [str(build), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        self.env = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(libraries)}
        self.env |= {"GGML_NO_BACKTRACE": "1"} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
        self.process: subprocess.Popen[bytes] | None = None

    def call(self, *words: str | Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run([self.program, *words], env=self.env, capture_output=True, text=True)

    def logits(self, use: str, model: Path) -> Logits:
        """A row for each token, and none if llama.cpp refused or crashed."""
        pipe = subprocess.PIPE
        self.process = self.process or subprocess.Popen(
            [self.program], env=self.env, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        )
        questions, answers = self.process.stdin, self.process.stdout
        assert questions and answers
        questions.write(os.fsencode(f"{use} {model}\n"))
        questions.flush()
        counts = answers.read(8)
        if not counts:
            self.process.wait()
            self.process = None
            return []
        tokens, width = struct.unpack("ii", counts)
        return [array("f", answers.read(4 * width)) for _ in range(tokens)]


def errors(got: Logits, wanted: Logits) -> tuple[float, float]:
    """The NMSE of the median token and of the worst one. What is no number counts as infinite."""
    if len(got) != len(wanted):
        return math.inf, math.inf
    each = [(math.dist(a, b) / math.hypot(*b)) ** 2 for a, b in zip(got, wanted, strict=True)]
    each = [math.inf if math.isnan(error) else error for error in each]
    return statistics.median(each), max(each)


def judge(cpu: Logits, stock: Logits, patched: Logits) -> tuple[str, str]:
    """A verdict, and the figures behind it."""
    if not cpu or not all(0 < math.hypot(*row) < math.inf for row in cpu):
        return "without a reference", ""
    (base, base_worst), (own, own_worst) = errors(stock, cpu), errors(patched, cpu)
    figures = f"stock {base:.1e} (worst {base_worst:.1e}), patched {own:.1e} ({own_worst:.1e})"
    if math.isinf(own_worst):
        return "failed in both builds" if math.isinf(base_worst) else "worse", figures
    # One token may stray in either build, since a near tie can give it another expert.
    return "as near" if own <= max(NEGLIGIBLE, FACTOR * base) else "worse", figures


def judge_unrounded(cpu: Logits, stock: Logits, patched: Logits) -> tuple[str, str]:
    """This reference is further from both builds, so the patched one gets no allowance."""
    (base, _), (own, own_worst) = errors(stock, cpu), errors(patched, cpu)
    figures = f"; against an f16 cache, stock {base:.1e}, patched {own:.1e}"
    return "nearer an f16 cache" if own <= base and own_worst < math.inf else "worse", figures


def compile_worker(source: Path, build: Path, program: Path) -> None:
    command = ["g++", "-std=c++20", "-O1", "-pthread", str(ROOT / "tests/patch/uses.cpp")]
    command += [f"-I{source}/include", f"-I{source}/ggml/include", f"-o{program}"]
    # The libraries of CUDA are found when it runs.
    command += [f"-L{build}", "-lllama", "-lggml-base", "-Wl,--allow-shlib-undefined"]
    subprocess.run(command, check=True)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("source", type=Path, help="llama.cpp's tree, for its headers")
    add("stock", type=Path, help="the folder of the stock build's libraries")
    add("patched", type=Path, help="the same after `qgemv patch`")
    add("models", type=Path, nargs="+", metavar="MODEL")
    add("--quantize", action="store_true", help="also use a copy of each model in Q4_K_M")
    add("--use", action="append", help="only this way of use; may be repeated")
    add("--jobs", type=int, default=8, help="models at a time (default: 8)")
    add("--verbose", action="store_true", help="print every comparison, and not only the odd ones")
    args = parser.parse_args()
    for path in (args.stock / "libllama.so", args.patched / "libllama.so", *args.models):
        if not path.exists():
            parser.error(f"{path} does not exist")
    return args


def compare_all(args: argparse.Namespace, scratch: Path) -> Counter[str]:
    program, own = scratch / "uses", threading.local()
    compile_worker(args.source, args.stock, program)
    sides = [(args.stock, False), (args.stock, True), (args.patched, True)]
    host = Worker(program, *sides[0])
    listed = host.call("--list")
    if listed.returncode:
        sys.exit(listed.stderr)
    uses: list[str] = args.use or listed.stdout.split()
    if unknown := set(uses) - set(listed.stdout.split()):
        sys.exit(f"no use is named {min(unknown)}; there are {', '.join(listed.stdout.split())}")

    def compare(model: Path) -> list[str]:
        own.workers = getattr(own, "workers", None) or [Worker(program, *side) for side in sides]
        verdicts = []
        for use in uses:
            cpu, *builds = (worker.logits(use, model) for worker in own.workers)
            verdict, figures = judge(cpu, *builds)
            retry = verdict == "worse" and use in UNROUNDED
            if retry and (unrounded := own.workers[0].logits(UNROUNDED[use], model)):
                verdict, more = judge_unrounded(unrounded, *builds)
                figures += more
            verdicts.append(verdict)
            if args.verbose or verdict != "as near":
                print(f"{model.stem}, {use}: {verdict}. {figures}\n", end="", flush=True)
        return verdicts

    def compare_types(model: Path) -> list[str]:
        verdicts, copy = compare(model), scratch / f"{model.stem}.q4_k_m.gguf"
        if args.quantize:
            host.call("--quantize", model, copy)
            verdicts += compare(copy)
        return verdicts

    with ThreadPoolExecutor(args.jobs) as pool:
        return Counter(each for found in pool.map(compare_types, args.models) for each in found)


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        verdicts = compare_all(arguments(), Path(scratch))
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return 1 if verdicts["worse"] or not verdicts["as near"] else 0


if __name__ == "__main__":
    sys.exit(main())
