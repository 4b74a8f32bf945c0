"""Sections of measure.py: llama.cpp through Vulkan, on a card that CUDA drives too."""

import json
import os
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from runner import Runner, only


def through_vulkan(r: Runner, *words: str) -> dict[str, Any]:
    """What a command saves, whatever its verdict."""
    command = [r.qgemv, *words, "--device=vulkan", "--json=-"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if not done.stdout:
        done.check_returncode()
    found: dict[str, Any] = json.loads(done.stdout)
    return found


def vulkan(r: Runner) -> None:
    """A Llama-2-7B q4_0 token through Vulkan and through CUDA."""
    ways = {"vulkan": ["--device=vulkan", "--ggml", r.vulkan], "vulkan.cuda": ["--ggml", r.ggml]}
    with r.synth("llama-2-7b", "q4_0") as path:
        for name, way in ways.items():
            r.save(f"{name}.token", "token", path, "--batch=1,8", *only("ggml*"), *way)


def vulkan_ab(r: Runner) -> None:
    """`ab` through Vulkan, with the build against itself."""
    runs = []
    for kind in ("q4_0", "q4_K", "q8_0", "q6_K", "iq4_xs"):
        run = through_vulkan(
            r, "ab", r.vulkan, r.vulkan, "--batch=1", f"--type={kind}", "--time=90"
        )
        runs.append({"type": kind, "change": run["pairings"]["lines"][0]["change"]})
        r.note("vulkan.ab", {"runs": runs})


def vulkan_check(r: Runner) -> None:
    """`check --quick` through Vulkan, with the types side by side since shaders compile slowly."""
    first = r.run("check", "--device=cpu", "--case=first", "--batch=1", "--json=-")
    kinds = dict.fromkeys(result["type"] for result in json.loads(first)["results"])

    def check(kind: str) -> dict[str, Any]:
        return through_vulkan(r, "check", "--quick", f"--type={kind}", "--ggml", r.vulkan)

    with ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as pool:
        runs = list(pool.map(check, kinds))
    results = [result for run in runs for result in run["results"] if not result["extreme"]]
    facts = {
        "types": len(runs),
        "interrupted": sum(run["interrupted"] for run in runs),
        "cases": Counter(result["status"] for result in results),
        "faults": [result for result in results if result["fatal"]],
    }
    r.note("vulkan.check", facts)


SECTIONS = [vulkan, vulkan_ab, vulkan_check]
