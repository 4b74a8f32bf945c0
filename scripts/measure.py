#!/usr/bin/env python3
"""Measures one device's folder of results/ again.

    scripts/measure.py results/h100 --ggml STOCK --patched PATCHED

That takes about half an hour on an H100 with 16 cores.
STOCK and PATCHED are CUDA builds of llama.cpp with libllama, before and after `qgemv patch`.
Model files are generated in $TMPDIR, which needs 24 GB and saves time with 65. Each run is saved as
it ends, and one that fails does not stop the others. Name sections after the folder to run only
those. Before sm_90, `teams` takes the place of `relay`. Needs Python 3.11.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import sections
from ab_trials import ab, ab_cpu
from checks import checks, sanitize
from runner import Runner, Step
from runs import ROOT
from scratch import Scratch

Section = Callable[[Runner], Iterator[Step]]

# The most important come first. Files for the later ones are generated during the checks.
DEFAULT: list[Section] = [checks, sections.decode, sections.depth, sections.drafts]
DEFAULT += [sections.attention, sections.tokens, sections.large_tokens, sections.ladder]
DEFAULT += [sections.batches, sections.real, sections.types, sections.probes]
ON_REQUEST: list[Section] = [sections.cpu, sanitize, ab, ab_cpu]
SECTIONS = {section.__name__: section for section in DEFAULT + ON_REQUEST}


def perform(r: Runner, steps: list[Step], scratch: Scratch, end: float) -> list[str]:
    """Takes the steps in turn until the time `end`, and names those that did not succeed."""
    incomplete = []
    for index, step in enumerate(steps):
        start = time.monotonic()
        later = list(dict.fromkeys(each.file for each in steps[index + 1 :] if each.file))
        try:
            if start + step.seconds > end:
                raise TimeoutError("there is no time left for it")
            path = str(scratch.get(step.file)) if step.file else ""
            if step.ahead:
                missing = [file for file in later if not scratch.path(file).exists()]
                scratch.prepare(missing[: step.ahead])
            else:
                scratch.pause()
            # A step that hangs must not use up the time of the others.
            allowed = 2 * step.seconds + 25 if step.seconds else math.inf
            r.deadline = min(end, time.monotonic() + allowed) if end < math.inf else None
            step.action(path)
        except Exception as error:
            print(f"{step.name}: {error}", file=sys.stderr)
            incomplete.append(step.name)
        scratch.keep_only(later)
        print(f"{step.name}: {time.monotonic() - start:.1f} s", flush=True)
    return incomplete


def arguments() -> argparse.Namespace:
    def listed(group: list[Section]) -> str:
        return "".join(f"  {section.__name__:12} {section.__doc__}\n" for section in group)

    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"sections:\n{listed(DEFAULT)}\nonly when named:\n{listed(ON_REQUEST)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("out", type=Path, metavar="FOLDER")
    add("sections", nargs="*", metavar="SECTION")
    add("--ggml", required=True, metavar="BUILD", help="a build of llama.cpp")
    add("--patched", metavar="BUILD", help="the same after `qgemv patch`")
    add("--qgemv", metavar="PATH", help="the binary (default: build it)")
    add("--real", metavar="FILE", help="a layer of SmolLM2-1.7B as q4_0 (default: fetch it)")
    about = "also save the runs here, with the parts of every real token"
    add("--whole", type=Path, metavar="DIR", help=about)
    about = (
        "end within this time: leave out steps that do not fit, and stop any that is far too slow"
    )
    add("--seconds", type=float, default=math.inf, help=about)
    args = parser.parse_intermixed_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no section named {min(unknown)}")
    for path in filter(None, (args.ggml, args.patched, args.real)):
        if not Path(path).exists():
            parser.error(f"{path} does not exist")
    return args


def main() -> int:
    args = arguments()
    end = time.monotonic() + args.seconds
    if not args.qgemv:
        subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)
    qgemv = args.qgemv or str(ROOT / "target/release/qgemv")
    for folder in filter(None, (args.out, args.whole)):
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as runs, tempfile.TemporaryDirectory() as models:
        runner = Runner(qgemv, args.out, Path(runs), args.ggml, args.patched, args.real, args.whole)
        chosen = [SECTIONS[name] for name in args.sections] or DEFAULT
        steps = [step for section in chosen for step in section(runner)]
        scratch = Scratch(qgemv, Path(models))
        try:
            incomplete = perform(runner, steps, scratch, end)
        finally:
            scratch.pause()
    if incomplete:
        print(f"incomplete: {', '.join(incomplete)}", file=sys.stderr)
    return 1 if incomplete else 0


if __name__ == "__main__":
    sys.exit(main())
