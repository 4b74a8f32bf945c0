"""Compiles every variant of gemv.py for one architecture, such as 90: build.py ARCH FOLDER.

FOLDER gets the CUBINs, and variants.json with how to launch each. qgemv times them on each shape
and keeps the fastest, so neither a GPU nor torch is needed here.
"""

# Triton is optional, and has no type information.
# mypy: disable-error-code="import-not-found, import-untyped"

import itertools
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import triton
from gemv import gemv
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

BLOCK_WORDS = {"q8_0": 8, "q4_0": 4}
ROWS = (2, 4, 8, 16)
WARPS = (2, 4, 8)

PARAMETERS = {"w": "*i32", "x": "*fp32", "y": "*fp32", "rows": "i32", "blocks": "i32"}


def build(arch: int, folder: Path, type_name: str, rows: int, warps: int) -> dict[str, object]:
    """Writes one variant's CUBIN, and returns its entry in variants.json."""
    constants = {"BLOCK_WORDS": BLOCK_WORDS[type_name], "ROWS": rows, "WORDS": 32 * warps}
    signature = PARAMETERS | dict.fromkeys(constants, "constexpr")
    # Declare only x as aligned. If w is too, Triton loads four words for each thread, and then
    # deals them out again through shared memory.
    aligned = {(1,): [["tt.divisibility", 16]]}
    kernel = triton.compile(
        ASTSource(gemv, signature, constants, aligned),
        target=GPUTarget("cuda", arch, 32),
        options={"num_warps": warps},
    )
    file = f"{type_name}-{rows}-{warps}.cubin"
    (folder / file).write_bytes(kernel.asm["cubin"])
    # Triton appends pointers to scratch memory, which these kernels leave alone.
    declared = kernel.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0].count(".param")
    return {
        "format": type_name,
        "file": file,
        "rows": rows,
        "threads": 32 * kernel.metadata.num_warps,
        "shared_bytes": kernel.metadata.shared,
        "null_pointers": declared - len(PARAMETERS),
    }


def main() -> None:
    arch, folder = int(sys.argv[1]), Path(sys.argv[2])
    space = list(itertools.product(BLOCK_WORDS, ROWS, WARPS))
    with ProcessPoolExecutor(min(len(space), len(os.sched_getaffinity(0)))) as pool:
        builds = [pool.submit(build, arch, folder, *point) for point in space]
        manifest = {"version": triton.__version__, "variants": [each.result() for each in builds]}
    (folder / "variants.json").write_text(json.dumps(manifest))


if __name__ == "__main__":
    main()
