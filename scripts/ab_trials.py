"""Sections of measure.py: how often `qgemv ab` is right about a real build, and how soon."""

import json
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from runner import Runner, Step

TYPES = ["q4_0", "q4_K", "q8_0", "q6_K", "iq4_xs"]


@dataclass
class Trial:
    code: int
    seconds: float
    lines: list[dict[str, Any]]

    def count(self, *verdicts: str) -> int:
        changes = (line["change"] for line in self.lines)
        return sum(bool(change) and change["verdict"] in verdicts for change in changes)


def slowed(r: Runner, backend: str, share: float) -> str:
    """The build, with slowed.cu in front of its back end."""
    real = next(Path(r.ggml).rglob(f"libggml-{backend}.so.0"))
    folder = r.scratch / f"slowed-{backend}"
    folder.mkdir()
    for file in real.parent.glob("libggml-base.*"):
        (folder / file.name).symlink_to(file.resolve())
    shutil.copy(real, folder / "real.so")
    (folder / real.name).symlink_to("real.so")
    compiler = {"cuda": "nvcc -cudart shared -Xcompiler -fPIC", "cpu": "c++ -fPIC -x c++"}[backend]
    source = Path(__file__).with_name("slowed.cu").resolve()
    link = "-Xlinker --no-as-needed -Xlinker -rpath=$ORIGIN -L. -l:real.so"
    words = f"-O2 -shared -DSHARE={share} -o libggml-{backend}.so {link}"
    subprocess.run([*compiler.split(), source, *words.split()], cwd=folder, check=True)
    return str(folder)


def trials(r: Runner, backend: str, share: float, flags: list[str], whole: list[str]) -> None:
    def trial(new: str, *words: str) -> Trial:
        command = [r.qgemv, "ab", r.ggml, new, "--json=-", *flags, *words]
        start = time.monotonic()
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        seconds = round(time.monotonic() - start, 1)
        result = Trial(done.returncode, seconds, json.loads(done.stdout)["pairings"]["lines"])
        changes = [line["change"] for line in result.lines[:2]]
        print(*words, f"exit {result.code} in {seconds} s", *changes, flush=True)
        return result

    def each_type(new: str, count: int) -> list[Trial]:
        return [trial(new, "--batch=1", f"--type={kind}") for kind in islice(cycle(TYPES), count)]

    slow, same = each_type(slowed(r, backend, share), 10), each_type(r.ggml, 20)
    seen = (line["change"]["pct"] for one in slow for line in one.lines if line["change"])
    every = trial(r.ggml, *whole)
    facts = {
        "unchanged": len(same),
        "false_alarms": sum(one.count("faster", "slower") > 0 for one in same),
        "unchanged_exit_0": sum(one.code == 0 for one in same),
        "slowed": len(slow),
        "planted_pct": 100 * share,
        "seen_pct": round(statistics.median(seen), 2),
        "flagged": sum(one.code == 1 and one.count("slower") > 0 for one in slow),
        "longest_seconds": max(one.seconds for one in same + slow),
        "all_types": {
            "flags": whole,
            "seconds": every.seconds,
            "exit": every.code,
            "lines": sum(not line["setback"] for line in every.lines),
            "measured": sum(bool(line["change"]) for line in every.lines),
            "same": every.count("same"),
            "false_alarms": every.count("faster", "slower"),
        },
    }
    print(json.dumps(facts, indent=1))


def ab(r: Runner) -> Iterator[Step]:
    """Prints how `ab` does on a GPU, with the build against itself and made about 1% slower."""
    # With what slowed.cu itself costs, that comes to a little under 1% on an H100.
    yield Step("ab", 0, lambda _: trials(r, "cuda", 0.0064, [], []))


def ab_cpu(r: Runner) -> Iterator[Step]:
    """The same on two threads, with the build made 5% slower."""
    flags = ["--threads=2", "--fail-slower=3"]
    yield Step("ab_cpu", 0, lambda _: trials(r, "cpu", 0.05, flags, ["--time=120"]))
