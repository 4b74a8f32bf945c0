"""The sections of measure.py that time nothing, and so may share the GPU among processes."""

import json
import os
import shlex
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, product

from runner import Runner, Step, only
from runs import ROOT
from scratch import Synth

# A check takes turns at compiling on every core and at running on one, so a few overlap well.
PROCESSES = 4

# compute-sanitizer is too slow for the large cases.
SANITIZED_CASES = {
    "memcheck": ["33x*", "1025x*", "3x28672", "experts*", "siblings", "fused-handed-over"],
    "racecheck": ["33x*", "experts-odd-rows", "fused-batch-chain"],
}

# The kernels of the patch that multiply no weights, each with its cases.
MIXER_CASES = {
    "attend-early": ["attention-[!1-9]*", "attention-32k-qwen3.6*", "attention-32k-rows"],
    "attend-packed": ["attention-crowded-*", "attention-32k-*q[48]_0"],
    "attend-wide": ["attention-crowded-*", "attention-mla-*-8"],
    "delta": ["delta-net-*"],
    "vectors": ["vectors-*"],
}


def every_type(r: Runner) -> list[str]:
    """Asks qgemv, so that a new type cannot go unchecked."""
    first = r.run("check", "--device=cpu", "--case=first", "--batch=1", *only("scalar"), "--json=-")
    return list(dict.fromkeys(result["type"] for result in json.loads(first)["results"]))


def checks(r: Runner) -> Iterator[Step]:
    """Every kernel, and stock and patched llama.cpp, on every case of every type."""
    builds = r.builds

    def check(number: int, words: list[str]) -> tuple[int, str]:
        saved = r.scratch / f"check.{number}.json"
        # The host is busy, so a worker may be silent for longer than usual.
        env = {"QGEMV_WORKER_TIMEOUT": "180"}
        done = r.attempt("check", *words, *builds, "--json", str(saved), env=env)
        peers = json.loads(saved.read_text())["peers"] if saved.exists() else []
        versions = "".join(f"{peer['label']} is ggml {peer['version']}\n" for peer in peers)
        command = shlex.join(["qgemv", "check", *words])
        text = f"== {command}\n{versions}{done.stdout}Exit code {done.returncode}.\n"
        return done.returncode, text

    def check_all(_: str) -> None:
        kinds = every_type(r)
        # Attention's cases are the same for any type, so they get processes of their own.
        types = (",".join(kinds[i::PROCESSES]) for i in range(PROCESSES))
        shares = [[f"--type={own}", "--case=[!a]*"] for own in types]
        shares += [["--type=q4_0", f"--case=attention-[{own}1-9]*"] for own in ("", "!")]
        with ThreadPoolExecutor(len(shares)) as pool:
            found = list(pool.map(check, count(), shares))
        (r.out / "check.txt").write_text("\n".join(text for _, text in found))
        if any(code for code, _ in found):
            raise RuntimeError(f"not every case passed: see {r.out / 'check.txt'}")

    yield Step("check", 400, check_all, ahead=5)


def sanitize(r: Runner) -> Iterator[Step]:
    """The kernels and the patched build under compute-sanitizer. It saves nothing."""
    patched = r.builds[2:]

    def sanitized(tool: str, words: list[str]) -> None:
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        names = (f"--kernel-name=kns={name}" for name in ("gemv", "prepare", "finish"))
        command = [*sanitizer, *names, r.qgemv, *words]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout}")

    def check_each(tool: str, choices: list[list[str]]) -> None:
        check = ["check", *(f"--case={case}" for case in SANITIZED_CASES[tool])]
        # The sanitizer works mostly on the host, and on one thread.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(partial(sanitized, tool), (check + each for each in choices)))

    def memcheck(_: str) -> None:
        check_each("memcheck", [[f"--type={kind}"] for kind in every_type(r)])

    def racecheck(_: str) -> None:
        first = json.loads(r.run("check", "--type=q4_0", "--case=33x*", "--json=-"))
        rungs = dict.fromkeys(one["kernel"] for one in first["results"] if one["status"] == "ok")
        check_each("racecheck", [["--type=q4_0,q6_K", *only(rung)] for rung in rungs])

    def reused_slots(_: str) -> None:
        rung = ["--cu", str(ROOT / "kernels/30-mma-fused.cu"), "-DFREEING_LANES=32", *only("30-*")]
        sanitized("racecheck", ["check", "--type=q4_K", "--case=fused-batch-wide-g*", *rung])

    def mixers(_: str) -> None:
        def check(tool: str, rung: str) -> None:
            cases = (f"--case={case}" for case in MIXER_CASES[rung])
            sanitized(tool, ["check", "--type=q4_0", *only(rung), *cases])

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda pair: check(*pair), product(SANITIZED_CASES, MIXER_CASES)))

    def decode(path: str) -> None:
        sanitized("memcheck", ["decode", path, *patched, "--tokens=2", "--depth=600"])

    yield Step("memcheck", 0, memcheck)
    yield Step("racecheck", 0, racecheck)
    yield Step("racecheck of a ring whose slots are used again", 0, reused_slots)
    yield Step("both on attention, the delta net and vectors", 0, mixers)
    for file in (Synth("qwen3-8b", "q4_k_m", 2), Synth("gpt-oss-20b", "mxfp4", 2)):
        yield Step(f"memcheck of the decode of {file}", 0, decode, file)
