"""The tables of the README and the docs. Each is a function that yields its heading, then rows.

A row whose run is absent is left out.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any

from runs import (
    ROOT,
    Json,
    Table,
    code,
    exists,
    kernels,
    layers,
    load,
    pct,
    rows,
    token,
    total,
    total_of,
    version,
)
from scratch import Synth
from sections import (
    ATTENDING,
    ATTENDS,
    BARE,
    BATCHED,
    CACHE_TYPES,
    DEPTHS,
    DRAFTED,
    DRAFTS,
    FIRST,
    HEADLINE,
    K_QUANTS,
    LARGE_DENSE,
    LONG_CACHES,
    TWO_TYPES,
    TYPES,
)

TABLES: dict[str, Callable[[], Table]] = {}

GGML = ("ggml", "ggml-repacked")
CPU_RUNGS = ("rows", "repack")


def table(function: Callable[[], Table]) -> Callable[[], Table]:
    TABLES[function.__name__] = function
    return function


def labelled(files: Iterable[Synth]) -> dict[str, str]:
    """The runs of real decode of these files, with their labels."""
    runs = {f"h100/decode.{file}": f"{file.model} {file.kind}" for file in files}
    return {name: label for name, label in runs.items() if exists(name)}


def decodes(name: str, **wanted: Any) -> list[Json]:
    """The rows of the whole step, stock and patched. By default that is one without a draft."""
    every = ({"draft": 1} | row for row in load(name)["rows"] if row["tensor"] == "decode")
    wanted = {"draft": 1} | wanted
    found = {row["kernel"]: row for row in every if wanted.items() <= row.items()}
    return [found["stock"], found["patched"]]


def speeds(pair: list[Json]) -> list[str]:
    """Each build's tokens a second and share of the roof, and the ratio between the builds."""
    second = 1e6 * pair[0].get("batch", 1)
    cells, times = [], []
    for row in pair:
        if row["status"] == "ok":
            times.append(total_of([row]))
            cells += [f"{second / times[-1].us:.0f}", times[-1].pct]
        else:
            cells += [row["status"], ""]
    return [*cells, times[1].times(times[0]) if len(times) == 2 else ""]


@table
def decode_headline() -> Table:
    runs = labelled(HEADLINE)
    title = f"Real decode, H100, ggml {version(*runs)}"
    yield [title, "llama.cpp, tok/s", "% of roof", "Patched", "% of roof", "Times"]
    for name, label in runs.items():
        yield [label, *speeds(decodes(name))]


@table
def decode() -> Table:
    yield ["Model", "ggml", "Stock, tok/s", "%", "Patched", "%", "Times", "NMSE, stock", "Patched"]
    for name, label in labelled(HEADLINE).items():
        errors = ["" if row["nmse"] is None else f"{row['nmse']:.5f}" for row in decodes(name)]
        yield [label, version(name), *speeds(decodes(name)), *errors]


@table
def drafts() -> Table:
    sizes = [1, *DRAFTS]
    yield ["Model", "ggml", "Steps", "", *(f"{size} token{'s' * (size > 1)}" for size in sizes)]
    for file in DRAFTED:
        name = f"h100/draft.{file}"
        pairs = [[total_of([row]) for row in decodes(name, draft=size)] for size in sizes]
        label = [f"{file.model} {file.kind}", version(name), str(decodes(name)[0]["passes"])]
        yield [*label, "Stock, ms", *(stock.ms for stock, _ in pairs)]
        yield ["", "", "", "Patched, ms", *(patched.ms for _, patched in pairs)]
        yield ["", "", "", "Times", *(patched.times(stock) for stock, patched in pairs)]


@table
def depth() -> Table:
    yield ["Model", "ggml", "Depth", "Cache", "Stock, tok/s", "%", "Patched", "%", "Times"]
    for (file, cells), kind in product(LONG_CACHES.items(), CACHE_TYPES[:2]):
        name = f"h100/depth.{file}"
        pair = decodes(name, depth=cells, cache_type=kind)
        yield [f"{file.model} {file.kind}", version(name), str(cells), kind, *speeds(pair)]


@table
def large_tokens() -> Table:
    yield ["Bare token, % of roof", "ggml", "llama.cpp", *map(code, BARE)]
    for file in LARGE_DENSE:
        name = f"h100/token.{file}"
        shares = (token(name, kernel).pct for kernel in ("ggml", *BARE))
        yield [f"{file.model} {file.kind}", version(name), *shares]


@table
def attention() -> Table:
    yield ["Heads of", "Depth", *(f"{kind}: % (times)" for kind in CACHE_TYPES)]
    for model, cells in product(ATTENDING, DEPTHS):
        time = partial(total, f"h100/attention.{model}", depth=cells)
        pairs = ((time(*ATTENDS, type=kind), time("ggml", type=kind)) for kind in CACHE_TYPES)
        yield [model, str(cells), *(f"{ours.pct} ({ours.times(ggml)})" for ours, ggml in pairs)]


@table
def attention_ladder() -> Table:
    yield ["Step", "Kernel", "One token, us", "A draft of four"]
    for role in ("attention", "state", "vectors"):
        name = "h100/vectors" if role == "vectors" else "h100/attention.ladder"
        for kernel in kernels(name):
            own = rows(name, role=role, kernel=kernel)
            found = [[row for row in own if row.get("draft", 1) == draft] for draft in (1, 4)]
            if any(found):
                yield [role, code(kernel), *(f"{row[0]['us']:.1f}" if row else "" for row in found)]


@table
def headline() -> Table:
    runs = [f"h100/token.llama-2-7b.{kind}" for kind in TWO_TYPES]
    plain = [f"h100/no-overlap.{kind}" for kind in TWO_TYPES]
    yield [f"Llama-2-7B token, H100, ggml {version(*runs, *plain)}", *TWO_TYPES]
    for label, kernel in (("llama.cpp", "ggml"), ("qgemv's `relay`", "relay")):
        times = [token(run, kernel) for run in runs]
        yield [f"{label}: ms (% of roof)", *(f"{t.ms} ({t.pct})" for t in times)]
    for label, names, ours, theirs in (
        ("**Times llama.cpp's speed**", runs, "relay", "ggml"),
        ("The same with both sides fused", runs, "grouped", "ggml-fused"),
        ("The same with overlap off on both sides", plain, "bulk", "ggml"),
    ):
        yield [label, *(token(name, ours).times(token(name, theirs)) for name in names)]


@table
def devices() -> Table:
    yield ["Folder", "Device", "Read, GB/s", "Copy", "Pin rate", "Software"]
    for name in (f"h100/token.{FIRST}", "zen5/type.q8_0"):
        device, roof = load(name)["device"], load(name)["roofs"][0]
        threads = f", {device['arch']}, {roof['threads']} threads" if roof["threads"] else ""
        rates = (roof["read_gbps"], roof["copy_gbps"], device["pin_gbps"])
        software = filter(None, (f"ggml {version(name)}", device["driver"], device["compiler"]))
        cells = [f"{rate:.0f}" if rate else "" for rate in rates]
        yield [code(name.split("/")[0]), device["name"] + threads, *cells, ", ".join(software)]


@table
def ladder() -> Table:
    name = "h100/ladder.q4_0"
    yield [f"Kernel, on layers {layers(name)}", "% of roof"]
    for kernel in kernels(name):
        yield [code(kernel), pct(name, kernel)]


@table
def types() -> Table:
    heading = ["Type", "H100: layers", "ggml", "`relay`, %", "Times"]
    yield [*heading, "Zen 5: ggml", "%", "Times"]
    for kind in TYPES:
        gpu = f"h100/token.llama-2-7b.{kind}" if kind in TWO_TYPES else f"h100/type.{kind}"
        cpu = f"zen5/type.{kind}"
        if exists(gpu) or exists(cpu):
            cells = [layers(gpu), version(gpu), *against_ggml(gpu, "relay")] if exists(gpu) else []
            more = [version(cpu), *against_ggml(cpu, *CPU_RUNGS)] if exists(cpu) else []
            yield [kind, *(cells or [""] * 4), *(more or [""] * 3)]


def against_ggml(name: str, *rungs: str) -> tuple[str, str]:
    """A token's share of the roof, and its speed over ggml's if ggml has the type."""
    ours = token(name, *rungs)
    return ours.pct, ours.times(token(name, *GGML)) if rows(name, True, kernel="ggml") else ""


@table
def batches() -> Table:
    yield [
        "Type",
        "Layers",
        "ggml",
        "Batch",
        "llama.cpp, %",
        *(f"{code(k)}, %" for k in BATCHED),
        "Times",
    ]
    for kind, batch in product(TWO_TYPES, (2, 4, 8)):
        if exists(name := f"h100/batch.{kind}"):
            time = partial(total, name, token=True, batch=batch)
            shares = (
                time(kernel).pct if rows(name, True, kernel=kernel, batch=batch) else ""
                for kernel in ("ggml", *BATCHED)
            )
            times = time(*BATCHED).times(time("ggml"))
            yield [kind, layers(name), version(name), str(batch), *shares, times]


@table
def cpu() -> Table:
    tuned = TWO_TYPES + K_QUANTS
    names, batched = ([f"zen5/{run}.{kind}" for kind in tuned] for run in ("type", "batch"))
    yield [f"% of roof, Zen 5, ggml {version(*names, *batched)}", *tuned]
    for kernel in kernels(names[0]):
        yield [code(kernel), *(pct(name, kernel) for name in names)]
    ratios = [total(name, *CPU_RUNGS).times(total(name, *GGML)) for name in names]
    yield ["**Our faster kernel over ggml's**", *ratios]
    yield ["The same for a token at batch 4", *(against_ggml(n, *CPU_RUNGS)[1] for n in batched)]


@table
def trust() -> Table:
    yield ["Question", "H100"]
    apart = max(
        abs(total("h100/generated", kernel).us / total("h100/real", kernel).us - 1)
        for kernel in kernels("h100/real")
    )
    question = "Generated against real weights, a SmolLM2-1.7B q4_0 layer: the worst kernel"
    yield [question, f"{apart:.2%}"]
    runs = [f"h100/{path.stem}" for path in ROOT.glob("results/h100/*.json")]
    every = [row for name in runs for row in load(name)["rows"] if row["cache"] == "cold"]
    yield ["The highest cold row", f"{max(row['pct_roof'] or 0 for row in every):.1f}% of the roof"]
