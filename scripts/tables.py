"""The tables of the README and the docs. Each is a function that yields its heading, then rows."""

from collections.abc import Callable
from functools import partial
from itertools import product

import decode_tables
from measure import BATCHED, CPU_REPEATS, EXPERT_MODELS, K_QUANTS, SWITCHES, TWO_TYPES, TYPES
from runs import ROOT, Json, Table, Total, code, kernels, load, pct, rows, token, total

TABLES = {function.__name__: function for function in decode_tables.TABLES}

GGML = ("ggml", "ggml-repacked")
CPU_RUNGS = ("rows", "repack")


def table(function: Callable[[], Table]) -> Callable[[], Table]:
    TABLES[function.__name__] = function
    return function


@table
def headline() -> Table:
    yield ["Llama-2-7B token, H100", *TWO_TYPES]
    runs = [f"h100/token.llama-2-7b.{kind}" for kind in TWO_TYPES]
    plain = [f"h100/no-overlap.{kind}" for kind in TWO_TYPES]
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
    cpus = ("zen3/type.q8_0", "zen4/type.q8_0", "zen5/layer.q8_0.0", "avx512/avx512")
    for name in ("h100/ladder.q4_0", "h200/token.llama-2-7b.q4_0", *cpus):
        device, roof = load(name)["device"], load(name)["roofs"][0]
        threads = f", {device['arch']}, {roof['threads']} threads" if roof["threads"] else ""
        rates = (roof["read_gbps"], roof["copy_gbps"], device["pin_gbps"])
        software = ", ".join(filter(None, (device["driver"], device["compiler"])))
        cells = [f"{rate:.0f}" if rate else "" for rate in rates]
        yield [code(name.split("/")[0]), device["name"] + threads, *cells, software]


@table
def tokens() -> Table:
    heading = ["Device", "Model", "Type", "llama.cpp, ms", "%", "`relay`, ms", "%", "Times"]
    yield [*heading, "`ggml-fused`, %", "`grouped`, %", "Times"]
    for path in sorted(ROOT.glob("results/*/token.*.json")):
        name = f"{path.parent.name}/{path.stem}"
        model, kind = path.stem.removeprefix("token.").rsplit(".", 1)
        device, top = path.parent.name.upper(), "relay"
        if not rows(name, True, kernel=top):
            device, top = f"{device}, with `teams`", "teams"
        theirs, ours = token(name, "ggml"), token(name, top)
        cells = [theirs.ms, theirs.pct, ours.ms, ours.pct, ours.times(theirs), "", "", ""]
        if rows(name, True, kernel="grouped"):
            fused, grouped = token(name, "ggml-fused"), token(name, "grouped")
            cells[-3:] = [fused.pct, grouped.pct, grouped.times(fused)]
        yield [device, model, kind, *cells]


@table
def ladder() -> Table:
    yield ["Kernel", "q4_0 tensors, %", "q8_0 tensors, %", "q4_0 token, ms", "%"]
    name = "h100/ladder.q4_0"
    names = [each["name"] for each in load(name)["kernels"]]
    for kernel in names[: names.index("residual")] + names[names.index("cublas-f16") :]:
        replayed = [token(name, kernel)] if rows(name, True, kernel=kernel) else []
        cells = [cell for time in replayed for cell in (time.ms, time.pct)] or ["", ""]
        yield [code(kernel), *(pct(f"h100/ladder.{kind}", kernel) for kind in TWO_TYPES), *cells]


@table
def shapes() -> Table:
    columns = ("`relay`, us", "%", "Times")
    yield ["Shape", *(f"{k} {c}" if "`" in c else c for k in TWO_TYPES for c in columns)]
    lines = []
    for shape in dict.fromkeys(row["tensor"] for row in rows("h100/shapes")):
        cells = [shape]
        for kind in TWO_TYPES:
            ours, theirs = (
                total("h100/shapes", kernel, tensor=shape, type=kind)
                for kernel in ("relay", "ggml")
            )
            cells += [f"{ours.us:.2f}", ours.pct, ours.times(theirs)]
        lines.append(cells)
    least = min(lines, key=lambda cells: min(map(float, cells[3::3])))
    yield from (cells for index, cells in enumerate(lines) if index % 8 == 0 or cells is least)


@table
def types() -> Table:
    yield ["Type", "H100 `relay`, %", "Times", "Zen 3, %", "Times"]
    for kind in TYPES:
        gpu = f"h100/token.llama-2-7b.{kind}" if kind in TWO_TYPES else f"h100/type.{kind}"
        yield [
            kind,
            *against_ggml(gpu, "relay"),
            *against_ggml(f"zen3/type.{kind}", *CPU_RUNGS),
        ]


def against_ggml(name: str, *rungs: str) -> tuple[str, str]:
    """A token's share of the roof, and its speed over ggml's if ggml has the type."""
    ours = token(name, *rungs)
    return ours.pct, ours.times(token(name, *GGML)) if rows(name, True, kernel="ggml") else ""


@table
def batches() -> Table:
    yield ["Type", "Batch", "llama.cpp, %", "`mma`, %", "`narrow`, %", "Times", "`mma-grouped`, %"]
    for kind, batch in product(TWO_TYPES + K_QUANTS, (2, 4, 8)):
        name = f"h100/batch.{kind}"
        time = partial(total, name, token=True, batch=batch)
        *shares, grouped = (
            time(kernel).pct if rows(name, True, kernel=kernel, batch=batch) else ""
            for kernel in ("ggml", *BATCHED, "mma-grouped")
        )
        yield [kind, str(batch), *shares, time(*BATCHED).times(time("ggml")), grouped]


@table
def least_leads() -> Table:
    yield ["Tensors", "Least, times", "Where"]
    runs = {"Dense shapes": "shapes", "Every type": "types"}
    runs |= {f"{model} experts": model for model, _ in EXPERT_MODELS}
    for label, run in runs.items():
        name, leads = f"h100/batch.{run}", []
        for row in rows(name, kernel="ggml"):
            alike = {column: row[column] for column in ("tensor", "type", "batch")}
            where = f"{row['type']} {row['rows']}x{row['cols']}, batch {row['batch']}"
            leads.append((row["us"] / total(name, *BATCHED, **alike).us, where))
        yield [label, f"{min(leads)[0]:.2f}", min(leads)[1]]


@table
def switches() -> Table:
    yield ["Rung", "Macro", "As shipped", "Other values, and the change in time"]
    for choice, (file, sweep) in SWITCHES.items():
        name, (macro, listed) = f"h100/switch.{choice}", sweep.split("=")
        shipped, *values = listed.split(",")
        first, *times = (token(name, row["kernel"]).us for row in rows(name, True))
        others = (f"{v}: {us / first - 1:+.1%}" for v, us in zip(values, times, strict=True))
        yield [code(file[3:-3]), code(macro), shipped, "; ".join(others)]


@table
def architectures() -> Table:
    yield ["Code paths", "`dp4a`, %", "`teams`, %"]
    for arch in ("sm_60", "sm_75", "sm_80"):
        yield [arch, *(token(f"h100/arch.{arch}", kernel).pct for kernel in ("dp4a", "teams"))]


def spread(name: str) -> str:
    """Our speed over ggml's in a token's repeated runs."""
    runs = (f"{name}.{index}" for index in range(CPU_REPEATS))
    ratios = sorted((against_ggml(run, *CPU_RUNGS)[1] for run in runs), key=float)
    return f"{ratios[len(ratios) // 2]} ({ratios[0]}-{ratios[-1]})"


@table
def cpu() -> Table:
    tuned = TWO_TYPES + K_QUANTS
    yield ["% of roof", *tuned]
    for kernel in kernels("zen3/type.q4_0"):
        yield [f"Zen 3 {code(kernel)}", *(pct(f"zen3/type.{kind}", kernel) for kind in tuned)]
    names = [f"zen3/type.{kind}" for kind in tuned]
    ratios = [total(name, *CPU_RUNGS).times(total(name, *GGML)) for name in names]
    yield ["**Zen 3, our faster over ggml's**", *ratios]
    ratios = [against_ggml(f"zen3/batch.{kind}", *CPU_RUNGS)[1] for kind in tuned]
    yield ["The same for a token at batch 4", *ratios]
    ratios = [against_ggml(f"zen4/type.{kind}", *CPU_RUNGS)[1] for kind in tuned]
    yield ["The same on the Zen 4, batch 1", *ratios]
    yield ["Zen 5: median (range)", *(spread(f"zen5/layer.{kind}") for kind in tuned)]
    for kernel in kernels("avx512/avx512"):
        yield [f"AVX-512 {code(kernel)}", *(pct("avx512/avx512", kernel, type=k) for k in tuned)]


@table
def study() -> Table:
    yield ["Weights", "x to shared", "Planes", "`warp`", "`soa-smem`", "`fast-unpack`", "`padded`"]
    cases: list[tuple[str, str, Json]] = [
        ("SmolLM2-1.7B layer, real", "h100/real.requantized", {}),
        ("77088x4096", "h100/study", {"tensor": "77088x4096"}),
    ]
    for shape in list(dict.fromkeys(row["tensor"] for row in rows("h100/study.sweep")))[::2]:
        cases.append((shape, "h100/study.sweep", {"tensor": shape}))
    for label, name, where in cases:
        us = {
            (row["kernel"], kind): total(name, row["kernel"], type=kind, **where).us
            for kind in TWO_TYPES
            for row in rows(name, False, type=kind, **where)
        }
        gains = [
            " / ".join(f"{us['warp', kind] / us[rung, kind]:.2f}" for kind in TWO_TYPES)
            for rung in ("smem-x", "soa")
        ]
        ratios = [
            us["warp", "q4_0"] / us["naive", "q4_0"],
            us["soa-smem", "q4_0"] / us["soa-smem", "q8_0"],
            us["fast-unpack", "q4_0"] / us["soa-smem", "q8_0"],
            us["padded", "q4_0"] / us["padded", "q8_0"],
        ]
        yield [label, *gains, *(f"{ratio:.2f}" for ratio in ratios)]


@table
def peers() -> Table:
    yield ["77088x4096", "q4_0, us", "%", "q8_0, us", "%"]
    for kernel in ("padded", "triton", "relay", "cublas-f16"):
        times = [total("h100/study", kernel, tensor="77088x4096", type=k) for k in TWO_TYPES]
        yield [code(kernel), *(cell for time in times for cell in (f"{time.us:.1f}", time.pct))]


@table
def energy() -> Table:
    yield ["Kernel", "Watts", "Idle", "Joules a token", "pJ a weight byte"]
    for row in rows("h100/energy", True):
        watts, idle, mj = (row["energy"][key] for key in ("watts", "idle_watts", "millijoules"))
        cells = [f"{watts:.0f}", f"{idle:.0f}", f"{mj / 1e3:.2f}", f"{mj * 1e9 / row['bytes']:.0f}"]
        yield [code(row["kernel"]), *cells]


@table
def ncu() -> Table:
    pairs = load("h100/ncu")["pairs"]
    yield ["Kernels and shapes", "Same verdict", "DRAM bytes read over `bytes`"]
    same = sum(pair["ncu"] == pair["qgemv"] for pair in pairs)
    read = sorted(pair["dram_over_bytes"] for pair in pairs)
    yield [str(len(pairs)), str(same), f"{read[0]:.3f} to {read[-1]:.3f}"]


@table
def vulkan() -> Table:
    yield ["Through", "Roof, GB/s", "Batch 1, ms", "%", "`ggml-fused`, ms", "%", "Batch 8, ms", "%"]
    runs = {"CUDA": "h100/vulkan.cuda.token", "Vulkan": "h100/vulkan.token"}
    roofs = {way: load(name)["roofs"][0]["read_gbps"] for way, name in runs.items()}
    for way, name in runs.items():
        cells = [way, f"{roofs[way]:.0f}"]
        for kernel, batch in (("ggml", 1), ("ggml-fused", 1), ("ggml", 8)):
            [row] = rows(name, True, kernel=kernel, batch=batch)
            time = Total(row["us"], row["bytes"] / roofs["CUDA"] / 1e3)
            cells += [time.ms, time.pct]
        yield cells


@table
def trust() -> Table:
    yield ["Question", "H100"]
    apart = max(
        abs(total("h100/generated", kernel).us / total("h100/real", kernel).us - 1)
        for kernel in kernels("h100/real")
    )
    question = "Generated against real weights, a SmolLM2-1.7B q4_0 layer: the worst kernel"
    yield [question, f"{apart:.2%}"]
    clocks = token("h100/clock.host", "relay").us / token("h100/clock.event", "relay").us - 1
    yield ["`relay` under the host clock, against the event clock", f"{clocks:+.2%}"]
    runs = [f"h100/{path.stem}" for path in ROOT.glob("results/h100/*.json")]
    every = [row for name in runs for row in load(name).get("rows", []) if row["cache"] == "cold"]
    yield ["The highest cold row", f"{max(row['pct_roof'] or 0 for row in every):.1f}% of the roof"]
    repeats = load("h100/repeats")
    of = f"of {repeats['comparisons']}"
    yield ["`compare` sees a change between like runs", f"{repeats['false_alarms']} {of}"]
    question = f"`compare` flags a kernel made {repeats['slowdown_pct']:.1f}% slower"
    yield [question, f"{repeats['slowdowns_flagged']} {of}"]
    for command, what in (("model", "every rung"), ("token", "one rung and ggml")):
        cost = load("h100/cost")[command]
        question = f"`{command}` on Llama-2-7B q4_0 with {what}"
        yield [question, f"{cost['seconds']} s, {cost['heap_mib']} MiB of heap"]


@table
def ab() -> Table:
    heading = ["`ab` on", "Unchanged, called changed", "Slowdown flagged", "Longest, s"]
    yield [*heading, "All types: lines measured", "Same", "Changed", "Seconds"]
    for path in sorted(ROOT.glob("results/*/ab.json")):
        trials = load(f"{path.parent.name}/ab")
        whole = trials["all_types"]
        yield [
            code(path.parent.name),
            f"{trials['false_alarms']} of {trials['unchanged']}",
            f"{trials['seen_pct']:.1f}%, in {trials['flagged']} of {trials['slowed']}",
            str(trials["longest_seconds"]),
            f"{whole['measured']} of {whole['lines']}",
            *(str(whole[key]) for key in ("same", "false_alarms", "seconds")),
        ]
