"""measure.py's sections of real decode: llama.cpp as it is, and after `qgemv patch`."""

import subprocess

from runner import Runner, only

MAIN = [
    ("llama-2-7b", "q4_0"),
    ("llama-2-7b", "q8_0"),
    ("llama-3.1-8b", "q4_k_m"),
    ("qwen3-30b-a3b", "q4_0"),
]
OTHERS = [
    ("smollm2-135m", "q4_0"),
    ("qwen2.5-0.5b", "q8_0"),
    ("tinyllama-1.1b", "q4_0"),
    ("smollm2-1.7b", "q4_0"),
    ("qwen3-8b", "q4_k_m"),
    ("gpt-oss-20b", "mxfp4"),
    ("llama-3.1-70b", "q4_0"),
]
DEEP = [MAIN[0], MAIN[2]]
DEPTH = 4096

# The fusions that each model is measured with, turned on in this order.
FUSIONS = {
    MAIN[2]: ["groups", "addends", "gate", "norm", "mixed", "attention"],
    MAIN[3]: ["sum", "router"],
}


def both(r: Runner) -> list[str]:
    return ["--ggml", f"stock={r.ggml}", "--ggml", f"patched={r.patched}"]


def decode(r: Runner) -> None:
    """Stock against patched on four models, and the replay of their GEMVs on the same files."""
    for model, kind in MAIN:
        with r.synth(model, kind) as path:
            r.save(f"decode.{model}.{kind}", "decode", path, *both(r))
            replay = ["token", path, "--ggml", r.ggml, *only(r.top, "grouped", "mixed")]
            r.save(f"replay.{model}.{kind}", *replay)


def models(r: Runner) -> None:
    """Stock against patched on the rest of the catalogue, and on SmolLM2-135M's real weights."""
    r.save("decode.real", "decode", r.small or "smollm2-135m", *both(r))
    for model, kind in OTHERS:
        with r.synth(model, kind) as path:
            r.save(f"decode.{model}.{kind}", "decode", path, *both(r))


def depth(r: Runner) -> None:
    """Stock against patched with a filled KV cache."""
    for model, kind in DEEP:
        with r.synth(model, kind) as path:
            r.save(f"depth.{model}.{kind}", "decode", path, f"--depth={DEPTH}", *both(r))


def batch_decode(r: Runner) -> None:
    """Stock against patched on four sequences of Llama-2-7B q4_0."""
    with r.synth(*MAIN[0]) as path:
        r.save("batch.decode", "decode", path, "--batch=4", *both(r))


def fusions(r: Runner) -> None:
    """The patched token before each fusion is turned on, and against stock with them all."""
    for (model, kind), names in FUSIONS.items():
        with r.synth(model, kind) as path:
            for index, name in enumerate(names):
                env = {"GGML_CUDA_QGEMV_WITHOUT": ",".join(names[index:])}
                r.save(f"before.{name}", "decode", path, "--ggml", f"patched={r.patched}", env=env)
            r.save(f"after.{names[-1]}", "decode", path, *both(r))


def patch_checks(r: Runner) -> None:
    """The patched build on every case, and short decodes under compute-sanitizer."""
    report = r.run("check", "--ggml", r.patched, *only("ggml*")).split("\n\n")[:2]
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name=kns=qgemv"]
    for model, kind in (("qwen3-8b", "q4_k_m"), ("gpt-oss-20b", "mxfp4")):
        with r.synth(model, kind, 2) as path:
            decode = [r.qgemv, "decode", path, "--ggml", r.patched, "--tokens=2", "--depth=600"]
            subprocess.run([*sanitizer, *decode], stdout=subprocess.DEVNULL, check=True)
        report.append(f"memcheck: clean for the decode of two layers of {model} {kind}")
    (r.out / "check.patched.txt").write_text("\n\n".join(report) + "\n")


SECTIONS = [patch_checks, decode, models, depth, batch_decode, fusions]
