"""The tables of real decode, from the runs that real_decode.py saves."""

from real_decode import DEEP, DEPTH, FUSIONS, MAIN, OTHERS
from runs import Table, Total, code, exists, load, token, total_of


def decoded(name: str, build: str) -> Total:
    """A build's real token."""
    wanted = ("decode", build)
    return total_of([row for row in load(name)["rows"] if (row["tensor"], row["kernel"]) == wanted])


def speeds(name: str) -> list[str]:
    stock, patched = decoded(name, "stock"), decoded(name, "patched")
    second = 1e6 * load(name)["decodes"][0].get("batch", 1)
    cells = [cell for time in (stock, patched) for cell in (f"{second / time.us:.0f}", time.pct)]
    return [*cells, patched.times(stock)]


def decode_headline() -> Table:
    yield ["Real decode, H100", "llama.cpp, tok/s", "% of roof", "Patched", "% of roof", "Times"]
    for model, kind in MAIN:
        yield [f"{model} {kind}", *speeds(f"h100/decode.{model}.{kind}")]


def decode() -> Table:
    heading = ["Model", "Stock, tok/s", "%", "Patched", "%", "Times"]
    yield [*heading, "NMSE, stock", "Patched"]
    runs = [("h100", f"decode.{m}.{kind}", f"{m} {kind}") for m, kind in MAIN + OTHERS]
    runs.append(("h100", "decode.real", "smollm2-135m q4_0, real weights"))
    runs += [("h100", f"depth.{m}.{kind}", f"{m} {kind}, depth {DEPTH}") for m, kind in DEEP]
    runs.append(("h100", "batch.decode", "{} {}, batch 4".format(*MAIN[0])))
    runs += [("h200", f"decode.{m}.{kind}", f"{m} {kind}, H200") for m, kind in MAIN]
    for folder, run, label in runs:
        name = f"{folder}/{run}"
        if exists(name):
            errors = [f"{each['logits']['cpu']:.5f}" for each in load(name)["decodes"]]
            yield [label, *speeds(name), *errors]


def fusions() -> Table:
    yield ["Model", "Turned on", "ms", "Time", "Times stock"]
    for (model, kind), names in FUSIONS.items():
        whole = f"h100/after.{names[-1]}"
        runs = [*(f"h100/before.{name}" for name in names), whole]
        times, stock = [decoded(run, "patched") for run in runs], decoded(whole, "stock")
        yield [f"{model} {kind}", "None of these", times[0].ms, "", times[0].times(stock)]
        for name, before, after in zip(names, times, times[1:], strict=False):
            yield ["", code(name), after.ms, f"{after.us / before.us - 1:+.1%}", after.times(stock)]


def replay() -> Table:
    heading = ["Model", "llama.cpp: replay, ms", "GEMVs in decode", "Token"]
    yield [*heading, "Ours: replay", "Token", "Times, replay", "Times, real"]
    for model, kind in MAIN:
        bare, real = f"h100/replay.{model}.{kind}", f"h100/decode.{model}.{kind}"
        stock = [row for row in load(real)["rows"] if row["kernel"] == "stock"]
        in_place = sum(row["us"] for row in stock if row["rows"] or row["tensor"] == "quantize_x")
        theirs, ours = token(bare, "ggml"), token(bare, "relay")
        whole, patched = decoded(real, "stock"), decoded(real, "patched")
        times = [theirs.ms, f"{in_place / 1000:.3f}", whole.ms, ours.ms, patched.ms]
        yield [f"{model} {kind}", *times, ours.times(theirs), patched.times(whole)]


TABLES = [decode_headline, decode, fusions, replay]
