"""The sections of measure.py whose runs fill the tables. Each yields its steps."""

from collections.abc import Iterator

from runner import Runner, Step, only
from scratch import Synth

TWO_TYPES = ["q4_0", "q8_0"]
K_QUANTS = ["q4_K", "q6_K"]
OTHER_TYPES = ["q4_1", "q5_0", "q5_1", "q2_K", "q3_K", "q5_K", "iq4_nl", "iq4_xs", "mxfp4"]
IQ_TYPES = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
LOW_BIT_TYPES = [*IQ_TYPES, "q1_0", "q2_0", "tq1_0", "tq2_0", "nvfp4"]
FLOATS = ["f8_e4m3", "f16", "bf16", "f32"]
TYPES = TWO_TYPES + K_QUANTS + OTHER_TYPES + LOW_BIT_TYPES + FLOATS
BATCHED = ["mma", "narrow"]
TUNED = ["dp4a", "teams", "bulk", "overlap", "paced", "relay", "grouped"]

LLAMA = "llama-2-7b"
FIRST = Synth(LLAMA, "q4_0")
# The README's models, with the seconds that `decode` takes on each.
HEADLINE = {
    FIRST: 15,
    Synth(LLAMA, "q8_0"): 19,
    Synth("llama-3.1-8b", "q4_k_m"): 15,
    Synth("qwen3-30b-a3b", "q4_0"): 18,
}
GPT_OSS = Synth("gpt-oss-20b", "mxfp4")


def saving(
    r: Runner,
    name: str,
    seconds: float,
    file: Synth | str,
    *words: str,
    ahead: int = 0,
    env: dict[str, str] | None = None,
    parts: bool = False,
) -> Step:
    """The step that runs a command on a file, generated or given, and saves the run as `name`."""

    def action(path: str) -> None:
        r.save(name, *words, file if isinstance(file, str) else path, env=env, parts=parts)

    return Step(name, seconds, action, file if isinstance(file, Synth) else None, ahead)


def decode(r: Runner) -> Iterator[Step]:
    """Real decode of the README's four models, stock against patched."""
    for file, seconds in HEADLINE.items():
        yield saving(r, f"decode.{file}", seconds, file, "decode", *r.builds, parts=file == FIRST)


def given(r: Runner) -> Iterator[Step]:
    """The same for each --decode file."""
    for path in r.decode:
        seconds = 8 + 1.6 * path.stat().st_size / 1e9
        yield saving(r, f"decode.{path.stem}", seconds, str(path), "decode", *r.builds)


def tokens(r: Runner) -> Iterator[Step]:
    """The README's bare Llama-2-7B tokens, also with neither side overlapping its launches."""
    token, plain = ["token", "--ggml", r.ggml], only("bulk" if r.arch >= 90 else "teams", "ggml")
    for kind, seconds in zip(TWO_TYPES, (7, 9), strict=True):
        file = Synth(LLAMA, kind)
        yield saving(r, f"token.{file}", seconds, file, *token, *only(*TUNED))
        yield saving(r, f"no-overlap.{kind}", 4, file, *token, *plain, env={"GGML_CUDA_PDL": "0"})


def more_decode(r: Runner) -> Iterator[Step]:
    """Real decode of gpt-oss-20b, and of Llama-2-7B at depth 4096 and at batch 4."""
    yield saving(r, f"decode.{GPT_OSS}", 18, GPT_OSS, "decode", *r.builds)
    yield saving(r, f"depth.{FIRST}", 24, FIRST, "decode", "--depth=4096", *r.builds)
    yield saving(r, "batch.decode", 20, FIRST, "decode", "--batch=4", *r.builds)


def ladder(r: Runner) -> Iterator[Step]:
    """Every rung on four layers of Llama-2-7B q4_0."""
    yield saving(r, "ladder.q4_0", 6, FIRST, "model", "--layers=0-3", "--no-token")


def batches(r: Runner) -> Iterator[Step]:
    """Bare tokens of eight Llama-2-7B layers at batches 2, 4 and 8."""
    words = ["token", "--layers=0-7", "--batch=2,4,8", "--ggml", r.ggml, *only(*BATCHED, "ggml")]
    for kind in TWO_TYPES:
        yield saving(r, f"batch.{kind}", 6, Synth(LLAMA, kind), *words, ahead=1)


def real(r: Runner) -> Iterator[Step]:
    """A layer of SmolLM2-1.7B q4_0 with real weights, and with generated ones."""

    def both(generated: str) -> None:
        path = r.real or str(r.scratch / "real.gguf")
        fetch = ["fetch", "smollm2-1.7b", "--type=q4_0", "--layers=1", "-o", path]
        if not r.real and r.attempt(*fetch).returncode:
            print("real: skipped, since there is no --real file and none could be fetched")
            return
        for name, file in (("real", path), ("generated", generated)):
            r.save(name, "model", file, "--layers=0", "--no-token")

    yield Step("real", 8, both, Synth("smollm2-1.7b", "q4_0", 1), ahead=1)


def types(r: Runner) -> Iterator[Step]:
    """A bare token of eight Llama-2-7B layers in each type that `tokens` leaves."""
    words = ["token", "--layers=0-7", "--ggml", r.ggml, *only(r.top, "ggml")]
    for kind in K_QUANTS + FLOATS + OTHER_TYPES + LOW_BIT_TYPES:
        yield saving(r, f"type.{kind}", 2.5, Synth(LLAMA, kind, 8), *words, ahead=1)


def probes(r: Runner) -> Iterator[Step]:
    """The microbenchmarks."""
    yield Step("probe", 10, lambda _: r.save("probe", "probe"))


def cpu(r: Runner) -> Iterator[Step]:
    """Two threads against a CPU build of llama.cpp: a layer in each type, and at batch 4."""
    top, layer = only("rows", "repack"), ["--layers=0", "--threads=2", "--ggml", r.ggml]
    for kind in TYPES:
        file = Synth(LLAMA, kind, 1)
        if kind in TWO_TYPES + K_QUANTS:
            yield saving(r, f"type.{kind}", 0, file, "model", *layer)
            yield saving(r, f"batch.{kind}", 0, file, "token", "--batch=4", *top, *layer)
        else:
            yield saving(r, f"type.{kind}", 0, file, "token", *top, *layer)
