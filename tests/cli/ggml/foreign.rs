//! A build that has types which qgemv does not, or has ours in other sizes.

use super::stub::Stub;
use super::{outcomes, statuses};
use crate::outputs::assert_says;
use crate::support::{TINY, Workspace, exits, measured};

const NOTE: &str = "the reference for mine is ggml's own decoder";

/// A folder with the stub's fork as `fork`.
fn with_fork() -> (Stub, Workspace) {
    let (stub, folder) = (Stub::new("0.1.fork"), Workspace::new());
    std::os::unix::fs::symlink(stub.folder(), folder.path("fork")).unwrap();
    folder.write("c.toml", TINY);
    (stub, folder)
}

#[test]
fn a_type_that_only_the_build_knows_is_checked_and_timed() {
    let (_stub, folder) = with_fork();
    folder.succeeds("synth tiny --models c.toml --type mine --ggml fork -o mine.gguf");
    folder.succeeds("synth tiny --models c.toml --type f16 -o f16.gguf");
    let flags = "--threads 1 --kernel ggml --kernel scalar --ggml fork";
    let tensor = "--tensor blk.0.ffn_down.weight --no-token";
    for line in [
        "shape 256x96 --type mine".to_owned(),
        format!("model mine.gguf {tensor}"),
        format!("model f16.gguf --as mine {tensor}"),
    ] {
        let run = measured(&mut folder.command(&format!("{line} {flags}")).into(), 0);
        assert_eq!(statuses(&run, "ggml"), ["ok"], "{line}");
        assert!(outcomes(&run, "ggml")[0].1.contains(NOTE), "{line}");
        assert_eq!(outcomes(&run, "scalar"), [("skipped", "no code for mine")]);
        assert_eq!(run["rows"][0]["bytes"], 256 * 2 * 50);
    }
    folder.refuses("shape 256x96 --type mine", "unknown type");
}

#[test]
fn a_fault_in_its_kernel_is_caught_and_one_in_its_decoder_is_named() {
    let (_stub, folder) = with_fork();
    let check = |fault: &str, code| {
        let line = "check --type mine --case 33x* --threads 1 --kernel ggml-repacked --ggml fork";
        let mut command = folder.command(&format!("{line} --batch 1,5"));
        command.env("STUB_FAULT", fault);
        exits(&mut command.into(), code)
    };
    assert_says(&check("", 0).0, &[NOTE, "Passed in 1 type"]);
    assert_says(&check("batch-5", 1).0, &["FAILED in 1 type: mine"]);
    assert_says(
        &check("decoder", 2).1,
        &["ggml cannot decode mine: the worker aborted"],
    );
}

#[test]
fn what_a_build_lacks_or_has_changed_is_said() {
    let (_stub, folder) = with_fork();
    let line = "shape 64x1536 --type q8_0,q4_0,q6_K,dotless --threads 1 --kernel ggml --ggml fork";
    let run = measured(&mut folder.command(line).into(), 0);
    let sizes = "has type 2 as q4_0 of 64 weights in 34 bytes, not q4_0 of 32 in 18";
    for reason in [sizes, "has no type 14, q6_K", "has no vec_dot for dotless"] {
        let skipped = ("skipped", &*format!("this ggml {reason}"));
        assert!(outcomes(&run, "ggml").contains(&skipped), "{reason}");
    }
    let (_, errors) = folder.run("shape 64x96 --type raw --ggml fork", 2);
    assert_says(&errors, &[sizes, "ggml cannot quantize to raw"]);
    folder.refuses("shape 64x96 --type beyond --ggml fork", "unknown type");
}
