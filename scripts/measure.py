#!/usr/bin/env python3
"""Regenerates one device's folder of results/: `scripts/measure.py results/h100 --ggml BUILD`.

That runs the GPU sections, which take over half an hour on an H100 and 45 GB of scratch space.
They need a CUDA build of llama.cpp; `checks` also compute-sanitizer, `probes` ncu, and `study`
Triton. The sections of real decode need --patched, libllama and CUPTI. Before sm_90, `teams` takes
the place of `relay`. Name sections after the folder to run only those, or the CPU's. Needs Python
3.11.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import real_decode
import vulkan_runs
from ab_trials import ab, ab_cpu
from runner import Runner, cost, only

ROOT = Path(__file__).resolve().parent.parent
KERNELS = ROOT / "kernels"

TWO_TYPES = ["q4_0", "q8_0"]
K_QUANTS = ["q4_K", "q6_K"]
OTHER_TYPES = ["q4_1", "q5_0", "q5_1", "q2_K", "q3_K", "q5_K", "iq4_nl", "iq4_xs", "mxfp4"]
IQ_TYPES = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
LOW_BIT_TYPES = [*IQ_TYPES, "q1_0", "q2_0", "tq1_0", "tq2_0", "nvfp4"]
FLOATS = ["f16", "bf16", "f32"]
TYPES = TWO_TYPES + K_QUANTS + OTHER_TYPES + LOW_BIT_TYPES + FLOATS
EXPERT_MODELS = [("qwen3-30b-a3b", "q4_0"), ("gpt-oss-20b", "mxfp4")]
BATCHED = ["mma", "narrow"]
TUNED = ["dp4a", "teams", "bulk", "overlap", "paced", "relay", "grouped"]
CPU_REPEATS = 5

# For each design choice, the rung that it is tried on and the macro that switches it.
SWITCHES = {
    "load-width": ("10-dp4a.cu", "LOAD_BYTES=16,4"),
    "padding": ("10-dp4a.cu", "X_PAD=8,56"),
    "cache-policy": ("15-relay.cu", "STREAMING=1,0"),
    "register-cap": ("15-relay.cu", "RESIDENT=2,1,3"),
    "depth": ("15-relay.cu", "DEPTH=32,6,4,2"),
    "cluster": ("15-relay.cu", "CLUSTER=1,2"),
    "rows": ("15-relay.cu", "ROWS=4,2,1"),
    "warps": ("15-relay.cu", "WARPS=8,16"),
    "window": ("15-relay.cu", "EARLY_KB=27,9,18,36,108"),
}

# compute-sanitizer is too slow for the large cases.
SANITIZED_CASES = {
    "memcheck": ["33x*", "1025x*", "3x28672", "experts*", "siblings"],
    "racecheck": ["33x*", "experts-odd-rows"],
}

# Put at the end of a kernel, this makes it IDLE clock cycles slower.
IDLING = "for (long start = clock64(); clock64() - start < IDLE;) {}"
SLOWDOWN = 0.03


def ladder(r: Runner) -> None:
    """Every rung on all of Llama-2-7B q4_0, and what that costs; then on two layers of q8_0."""
    with r.synth("llama-2-7b", "q4_0") as path:
        model = cost(r, "model", path, "--json", str(r.out / "ladder.q4_0.json"))
        token = cost(r, "token", path, *only(r.top), "--ggml", r.ggml)
        r.note("cost", {"model": model, "token": token})
    with r.synth("llama-2-7b", "q8_0", 2) as path:
        r.save("ladder.q8_0", "model", path, "--no-token")


def tokens(r: Runner, model: str) -> None:
    for kind in TWO_TYPES:
        with r.synth(model, kind) as path:
            r.save(f"token.{model}.{kind}", "token", path, "--ggml", r.ggml, *only(*TUNED))


def headline(r: Runner) -> None:
    """Llama-2-7B tokens."""
    tokens(r, "llama-2-7b")


def llama3(r: Runner) -> None:
    """Llama-3.1-8B tokens."""
    tokens(r, "llama-3.1-8b")


def no_overlap(r: Runner) -> None:
    """The headline with neither side overlapping its launches."""
    for kind in TWO_TYPES:
        with r.synth("llama-2-7b", kind) as path:
            token = ["token", path, "--ggml", r.ggml, *only("bulk" if r.arch >= 90 else "teams")]
            r.save(f"no-overlap.{kind}", *token, env={"GGML_CUDA_PDL": "0"})


def catalogue_shapes() -> list[str]:
    sizes = set()
    for m in tomllib.loads((ROOT / "models.toml").read_text())["model"]:
        if "experts" not in m:
            q, kv = m["heads"] * m["head_size"], m["kv_heads"] * m["head_size"]
            sizes |= {(rows, m["width"]) for rows in (q, kv, m["ffn"], m["vocabulary"])}
            sizes |= {(m["width"], q), (m["width"], m["ffn"])}
    return [f"{rows}x{cols}" for rows, cols in sorted(sizes, key=lambda s: (s[0] * s[1], s))]


def shapes(r: Runner) -> None:
    """Each shape of every dense model in the catalogue."""
    peers = [*only("dp4a", r.top), "--ggml", r.ggml]
    r.save("shapes", "shape", *catalogue_shapes(), "--type=q4_0,q8_0", *peers)


def batch_shapes(r: Runner) -> None:
    """The same shapes in q4_0, at every batch from 2 to 8."""
    peers = [*only(*BATCHED), "--ggml", r.ggml]
    r.save("batch.shapes", "shape", *catalogue_shapes(), "--batch=2-8", *peers)


def batch_experts(r: Runner) -> None:
    """A layer's experts, at every batch from 2 to 8."""
    words = ["--layers=0", "--tensor=*up_exps*", "--tensor=*down_exps*", "--no-token"]
    peers = [*only(*BATCHED), "--ggml", r.ggml]
    for model, kind in EXPERT_MODELS:
        with r.synth(model, kind, 1) as path:
            r.save(f"batch.{model}", "model", path, "--batch=2-8", *words, *peers)


def batch_types(r: Runner) -> None:
    """One shape in each type that llama.cpp multiplies on CUDA, at batches 2 and 8."""
    kinds = ",".join(kind for kind in TYPES if not kind.startswith("tq"))
    peers = [*only(*BATCHED), "--ggml", r.ggml]
    r.save("batch.types", "shape", "11008x4096", "--type", kinds, "--batch=2,8", *peers)


def type_tokens(r: Runner, kinds: list[str]) -> None:
    peers = [*only("teams", "relay"), "--ggml", r.ggml]
    for kind in kinds:
        with r.synth("llama-2-7b", kind) as path:
            r.save(f"type.{kind}", "token", path, *peers)


def k_quants(r: Runner) -> None:
    """Llama-2-7B tokens in q4_K and q6_K."""
    type_tokens(r, K_QUANTS)


def other_types(r: Runner) -> None:
    """Llama-2-7B tokens in each other quantized type."""
    type_tokens(r, OTHER_TYPES + LOW_BIT_TYPES)


def floats(r: Runner) -> None:
    """Llama-2-7B tokens in each float type."""
    type_tokens(r, FLOATS)


def batches(r: Runner) -> None:
    """Llama-2-7B tokens at batches 2, 4 and 8."""
    peers = [*only("columns", "mma-grouped", *BATCHED), "--ggml", r.ggml]
    for kind in TWO_TYPES + K_QUANTS:
        with r.synth("llama-2-7b", kind) as path:
            r.save(f"batch.{kind}", "token", path, "--batch=2,4,8", *peers)


def experts(r: Runner) -> None:
    """Mixture-of-experts tokens."""
    for model, kind in EXPERT_MODELS:
        with r.synth(model, kind) as path:
            r.save(f"token.{model}.{kind}", "token", path, *only(r.top), "--ggml", r.ggml)


def switches(r: Runner) -> None:
    """Design choices on and off, and the code paths of older GPUs, on eight q4_0 layers."""
    with r.synth("llama-2-7b", "q4_0", 8) as path:
        token = ["token", path, "--layers=0-7"]
        for name, (file, sweep) in SWITCHES.items():
            if "relay" in file and r.top != "relay":
                continue
            own = ["--cu", str(KERNELS / file), "-D", sweep, *only(file.removesuffix(".cu") + "*")]
            r.save(f"switch.{name}", *token, *own)
        for arch in (f"sm_{older}" for older in (60, 75, 80) if older <= r.arch):
            r.save(f"arch.{arch}", *token, "--arch", arch, *only("dp4a", "teams"))
        for clock in ("event", "host"):
            r.save(f"clock.{clock}", *token, "--clock", clock, *only(r.top))


def real(r: Runner) -> None:
    """A layer of SmolLM2-1.7B: real weights, generated ones, and the real ones requantized."""
    path = r.real or str(r.scratch / "real.gguf")
    if not r.real:
        r.run("fetch", "smollm2-1.7b", "--type=q4_0", "--layers=1", "-o", path)
    r.save("real", "model", path, "--layers=0")
    r.save("real.requantized", "model", path, "--layers=0", "--as=q4_0,q8_0", "--no-token")
    with r.synth("smollm2-1.7b", "q4_0", 1) as generated:
        r.save("generated", "model", generated, "--layers=0")


def study(r: Runner) -> None:
    """The qgemv-roofline study's shape with Triton beside the ladder, and a sweep of K."""
    r.save("study", "shape", "77088x4096", "11008x4096", "--type=q4_0,q8_0", "--triton")
    sweep = [f"8192x{cols}" for cols in (1024, 2048, 4096, 8192, 16384)]
    r.save("study.sweep", "shape", *sweep, "--type=q4_0,q8_0")


def energy(r: Runner) -> None:
    """The energy of a Llama-2-7B q4_0 token."""
    with r.synth("llama-2-7b", "q4_0") as path:
        r.save("energy", "token", path, "--energy", *only(r.top), "--ggml", r.ggml)


def probes(r: Runner) -> None:
    """The microbenchmarks, and the diagnosis against ncu's counters."""
    r.save("probe", "probe")
    check = [str(ROOT / "scripts/ncu_check.py"), str(r.out / "ncu.json"), "--qgemv", r.qgemv]
    subprocess.run([sys.executable, *check], check=True)


def repeats(r: Runner) -> None:
    """How often `compare` sees a change between separate runs: with none, and with one of 3%."""
    rung = (KERNELS / "10-dp4a.cu").read_text().rstrip().removesuffix("}")
    source = r.scratch / "idling.cu"
    source.write_text(f"{rung}  {IDLING}\n}}\n")

    def measure(name: str, idle: int, *words: str) -> tuple[str, dict[str, Any]]:
        path = str(r.scratch / f"{name}.json")
        own = ["--cu", str(source), "-D", f"IDLE={idle}", *only("idling")]
        r.run("shape", "11008x4096", *words, *own, "--json", path)
        return path, json.loads(Path(path).read_text())

    def flagged(old: str, new: str) -> bool:
        command = [r.qgemv, "compare", old, new, "--fail-slower=0"]
        code = subprocess.run(command, capture_output=True).returncode
        return {0: False, 1: True}[code]

    def us(run: dict[str, Any]) -> float:
        return float(next(row for row in run["rows"] if row["kernel"] == "idling")["us"])

    # The slowed runs have one row, so that nothing but a 3% change can be what is flagged.
    same = [measure(f"same{i}", 1, "4096x4096", *only(r.top)) for i in range(11)]
    base, mhz = (
        statistics.median(us(run) for _, run in same),
        same[0][1]["conditions"][-1]["sm_mhz"],
    )
    # A cycle of idling costs more than a cycle, so a trial corrects the first guess.
    idle = round(SLOWDOWN * base * mhz)
    idle = round(idle * SLOWDOWN / (us(measure("trial", idle)[1]) / base - 1))
    slowed = [measure(f"slowed{i}", idle) for i in range(10)]
    pairs = [(a[0], b[0]) for a, b in pairwise(same)]
    changes = [us(b[1]) / us(a[1]) - 1 for a, b in zip(same, slowed, strict=False)]
    facts = {
        "comparisons": len(pairs),
        "false_alarms": sum(flagged(a, b) or flagged(b, a) for a, b in pairs),
        "slowdown_pct": round(100 * statistics.median(changes), 2),
        "slowdowns_flagged": sum(flagged(a[0], b[0]) for a, b in zip(same, slowed, strict=False)),
    }
    r.note("repeats", facts)


def checks(r: Runner) -> None:
    """Every kernel and llama.cpp on every case, then ours under compute-sanitizer."""
    report = r.run("check", "--ggml", r.ggml).split("\n\n")[:2]
    path = r.out / "check.txt"
    path.write_text("\n\n".join(report) + "\n")
    tally = [line.split() for line in report[1].splitlines()[1:]]
    rungs = [name for name, status, *_ in tally if status == "ok" and not name.startswith("ggml")]

    def sanitize(tool: str, words: list[str]) -> None:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        cases = [f"--case={case}" for case in SANITIZED_CASES[tool]]
        command = [*sanitizer, "--kernel-name", "kns=gemv", r.qgemv, "check", *cases, *words]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)

    # The sanitizer works mostly on the host, and on one thread.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for tool, scope, runs in (
            ("memcheck", "every type", [["--type", kind] for kind in TYPES]),
            ("racecheck", "q4_0 and q6_K", [["--type=q4_0,q6_K", *only(rung)] for rung in rungs]),
        ):
            list(pool.map(partial(sanitize, tool), runs))
            with path.open("a") as file:
                print(f"\n{tool}: clean for {scope} on", *SANITIZED_CASES[tool], file=file)


def cpu(r: Runner) -> None:
    """Two threads against a CPU build of llama.cpp: a layer in each type, and at batch 4."""
    top, layer = only("rows", "repack"), ["--layers=0", "--threads=2", "--ggml", r.ggml]
    for kind in TYPES:
        with r.synth("llama-2-7b", kind, 1) as path:
            if kind in TWO_TYPES + K_QUANTS:
                r.save(f"type.{kind}", "model", path, *layer)
                r.save(f"batch.{kind}", "token", path, "--batch=4", *top, *layer)
            else:
                r.save(f"type.{kind}", "token", path, *top, *layer)


def cpu_tokens(r: Runner) -> None:
    """That layer's token in the tuned types, several times over, for a host whose roof moves."""
    words = ["--layers=0", "--threads=2", "--ggml", r.ggml, *only("rows", "repack")]
    for kind in TWO_TYPES + K_QUANTS:
        with r.synth("llama-2-7b", kind, 1) as path:
            for index in range(CPU_REPEATS):
                r.save(f"layer.{kind}.{index}", "token", path, *words)


def avx512(r: Runner) -> None:
    """On a CPU with AVX-512 VNNI: the check, and the tuned types on two threads."""
    (r.out / "check.txt").write_text(r.run("check", "--device=cpu", "--quick"))
    shape = ["shape", "11008x4096", "--type", ",".join(TWO_TYPES + K_QUANTS), "--threads=2"]
    r.save("avx512", *shape, *only("simd", "int8", "rows", "repack"))


Section = Callable[[Runner], None]
GPU_SECTIONS: list[Section] = [checks, ladder, headline, llama3, no_overlap, shapes, k_quants]
GPU_SECTIONS += [other_types, floats, batches, batch_shapes, batch_experts, batch_types, experts]
GPU_SECTIONS += [switches, real, study, energy, probes, repeats, ab]
GPU_SECTIONS += [*real_decode.SECTIONS, *vulkan_runs.SECTIONS]
CPU_SECTIONS: list[Section] = [cpu, cpu_tokens, avx512, ab_cpu]


def main() -> int:
    sections = {section.__name__: section for section in GPU_SECTIONS + CPU_SECTIONS}
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"  {name:12} {section.__doc__}" for name, section in sections.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("out", type=Path, metavar="FOLDER")
    parser.add_argument("sections", nargs="*", metavar="SECTION")
    parser.add_argument("--ggml", required=True, metavar="BUILD", help="a build of llama.cpp")
    parser.add_argument("--patched", metavar="BUILD", help="the same after `qgemv patch`")
    parser.add_argument("--vulkan", metavar="BUILD", help="the same as --ggml, built for Vulkan")
    parser.add_argument("--qgemv", metavar="PATH", help="the binary (default: build it)")
    parser.add_argument("--real", metavar="FILE", help="SmolLM2-1.7B as q4_0 (default: fetch it)")
    parser.add_argument("--small", metavar="FILE", help="all of SmolLM2-135M (default: fetch it)")
    args = parser.parse_intermixed_args()
    if unknown := set(args.sections) - set(sections):
        parser.error(f"no section named {min(unknown)}")
    names = args.sections or [section.__name__ for section in GPU_SECTIONS]
    if not args.patched and any(sections[name] in real_decode.SECTIONS for name in names):
        parser.error("the sections of real decode need --patched")
    if not args.vulkan and any(sections[name] in vulkan_runs.SECTIONS for name in names):
        parser.error("the sections of Vulkan need --vulkan")
    if not args.qgemv:
        subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)

    args.out.mkdir(parents=True, exist_ok=True)
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        qgemv = args.qgemv or str(ROOT / "target/release/qgemv")
        builds, files = (args.ggml, args.patched, args.vulkan), (args.real, args.small)
        runner = Runner(qgemv, args.out, Path(scratch), *builds, *files)
        for name in names:
            start = time.monotonic()
            try:
                sections[name](runner)
            except (subprocess.CalledProcessError, FileNotFoundError) as error:
                print(f"{name}: {error}", file=sys.stderr)
                failed.append(name)
            print(f"{name}: {time.monotonic() - start:.0f} s", flush=True)
    if failed:
        print(f"incomplete: {' '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
