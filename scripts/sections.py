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
BARE = ["relay", "general"]
TUNED = ["dp4a", "teams", "bulk", "overlap", "paced", "relay", "grouped"]

LLAMA = "llama-2-7b"
FIRST = Synth(LLAMA, "q4_0")
LLAMA_3 = Synth("llama-3.1-8b", "q4_k_m")
LARGE_DENSE = [Synth("qwen3.6-27b", "q4_k_m"), Synth("gemma-4-31b", "q4_k_m")]
HYBRID_EXPERTS = Synth("qwen3.6-35b-a3b", "q4_k_m")
OLDER_EXPERTS = [Synth("qwen3-30b-a3b", "q4_0"), Synth("gpt-oss-20b", "mxfp4")]
# The README's models, with the seconds that `decode` takes on each.
HEADLINE = {
    **dict.fromkeys(LARGE_DENSE, 40),
    HYBRID_EXPERTS: 30,
    Synth("gemma-4-26b-a4b", "q4_k_m"): 25,
    Synth("glm-4.7-flash", "q4_k_m"): 25,
    **dict.fromkeys(OLDER_EXPERTS, 20),
    **dict.fromkeys([LLAMA_3, FIRST, Synth(LLAMA, "q8_0")], 15),
}
DRAFTED = [LARGE_DENSE[0], HYBRID_EXPERTS, *OLDER_EXPERTS, LLAMA_3, FIRST]
DRAFTS = [2, 4, 8]
LONG_CACHES = {HYBRID_EXPERTS: 65536, LLAMA_3: 32768}

# Each model's first layer that attends to all of its cache.
ATTENDING = {"llama-3.1-8b": 0, "qwen3.6-27b": 3, "qwen3.6-35b-a3b": 3, "gemma-4-31b": 5}
DEPTHS = [32768, 131072]
CACHE_TYPES = ["f16", "q8_0", "q4_0"]
ATTENDS = ["attend-early", "attend-packed"]

# The builds differ by far more than further starts of them could change.
BRIEFLY = "--time=1"


def saving(
    r: Runner,
    name: str,
    seconds: float,
    file: Synth,
    *words: str,
    ahead: int = 0,
    env: dict[str, str] | None = None,
    parts: bool = False,
) -> Step:
    """The step that runs a command on a generated file, and saves the run as `name`."""

    def action(path: str) -> None:
        r.save(name, *words, path, env=env, parts=parts)

    return Step(name, seconds, action, file, ahead)


def decode(r: Runner) -> Iterator[Step]:
    """Real decode of the README's models, stock against patched."""
    for file, seconds in HEADLINE.items():
        yield saving(
            r, f"decode.{file}", seconds, file, "decode", BRIEFLY, *r.builds, parts=file == FIRST
        )


def tokens(r: Runner) -> Iterator[Step]:
    """The README's bare Llama-2-7B tokens, also with neither side overlapping its launches."""
    token, plain = ["token", "--ggml", r.ggml], only("bulk" if r.arch >= 90 else "teams", "ggml")
    for kind, seconds in zip(TWO_TYPES, (7, 9), strict=True):
        file = Synth(LLAMA, kind)
        yield saving(r, f"token.{file}", seconds, file, *token, *only(*TUNED))
        yield saving(r, f"no-overlap.{kind}", 4, file, *token, *plain, env={"GGML_CUDA_PDL": "0"})


def large_tokens(r: Runner) -> Iterator[Step]:
    """The bare tokens of the two large dense models."""
    words = ["token", "--ggml", r.ggml, *only(*BARE, "ggml")]
    for file in LARGE_DENSE:
        yield saving(r, f"token.{file}", 12, file, *words)


def drafts(r: Runner) -> Iterator[Step]:
    """Real decode in steps of several tokens."""
    words = ["decode", f"--draft={','.join(map(str, DRAFTS))}", BRIEFLY]
    for file in DRAFTED:
        yield saving(r, f"draft.{file}", 4 * HEADLINE[file], file, *words, *r.builds)


def depth(r: Runner) -> Iterator[Step]:
    """Real decode with a long cache."""
    for file, cells in LONG_CACHES.items():
        caches = [f"--depth={cells}", "--cache-type=f16,q8_0", BRIEFLY]
        yield saving(r, f"depth.{file}", 120, file, "decode", *caches, *r.builds)


def attention(r: Runner) -> Iterator[Step]:
    """One layer's attention in four models, and every rung that multiplies no weights."""

    def rows(name: str, seconds: float, model: str, *words: str) -> Step:
        file = Synth(model, "q4_0", ATTENDING[model] + 1)
        return saving(r, name, seconds, file, "model", "--ggml", r.ggml, *words, ahead=7)

    caches = [f"--depth={','.join(map(str, DEPTHS))}", f"--cache-type={','.join(CACHE_TYPES)}"]
    for model, layer in ATTENDING.items():
        words = [f"--tensor=blk.{layer}.attention", *caches, *only(*ATTENDS, "ggml")]
        yield rows(f"attention.{model}", 9, model, *words)
    words = ["--tensor=blk.3.attention", "--tensor=blk.0.state", "--depth=32768", "--draft=1,4"]
    yield rows("attention.ladder", 9, "qwen3.6-27b", *words)
    yield rows("vectors", 3, "gemma-4-31b", "--tensor=blk.0.vectors", "--depth=0", "--draft=1,4")


def ladder(r: Runner) -> Iterator[Step]:
    """Every rung on four layers of Llama-2-7B q4_0, and the top one on all of it."""
    yield saving(r, f"model.{FIRST}", 15, FIRST, "model", "--ggml", r.ggml, *only(r.top, "ggml"))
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
