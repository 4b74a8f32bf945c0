"""Runs qgemv for measure.py, and saves what it finds."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any


@dataclass
class Runner:
    qgemv: str
    out: Path
    scratch: Path
    ggml: str
    patched: str
    vulkan: str
    real: str | None
    small: str | None

    def run(self, *words: str, env: dict[str, str] | None = None) -> str:
        """The standard output of a qgemv command that must succeed."""
        environment = os.environ | (env or {})
        command = [self.qgemv, *words]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            print(done.stdout)
        done.check_returncode()
        return done.stdout

    @cached_property
    def arch(self) -> int:
        """That of the first GPU, such as 90."""
        found = re.search(r"^cuda:0 .* sm_(\d+) ", self.run("list", "devices"), re.MULTILINE)
        if not found:
            sys.exit("this section needs an NVIDIA GPU, and qgemv finds none")
        return int(found[1])

    @property
    def top(self) -> str:
        """The highest rung that this GPU runs."""
        return "relay" if self.arch >= 90 else "teams"

    def save(self, name: str, *words: str, env: dict[str, str] | None = None) -> None:
        self.run(*words, "--json", str(self.out / f"{name}.json"), env=env)

    def note(self, name: str, facts: dict[str, Any]) -> None:
        (self.out / f"{name}.json").write_text(json.dumps(facts, indent=1) + "\n")

    @contextmanager
    def synth(self, model: str, kind: str, layers: int | None = None) -> Iterator[str]:
        path = self.scratch / f"{model}.{kind}.gguf"
        cut = ["--layers", str(layers)] if layers else []
        self.run("synth", model, "--type", kind, *cut, "-o", str(path))
        try:
            yield str(path)
        finally:
            path.unlink()


def only(*kernels: str) -> list[str]:
    return [f"--kernel={kernel}" for kernel in kernels]


def heap_kib(pid: int) -> int:
    """The anonymous memory of a process and of its workers."""
    total = 0
    for path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            status = dict(line.split(":", 1) for line in path.read_text().splitlines())
            if pid in (int(status["Pid"]), int(status["PPid"])):
                total += int(status.get("RssAnon", "0").split()[0])
    return total


def cost(r: Runner, *words: str) -> dict[str, float]:
    """The wall time of a command, and the most anonymous memory that it was seen to hold."""
    start, most_kib = time.monotonic(), 0
    with subprocess.Popen([r.qgemv, *words], stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            most_kib = max(most_kib, heap_kib(child.pid))
            time.sleep(0.1)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return {"seconds": round(time.monotonic() - start, 1), "heap_mib": most_kib // 1024}
