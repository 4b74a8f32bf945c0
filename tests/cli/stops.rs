//! Whatever stops a command, nothing that was there or was measured is lost.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::ggml::stub::Stub;
use crate::support::{Workspace, await_that, exits, signal};

fn start(mut command: Command) -> Child {
    command.stdout(Stdio::null()).stderr(Stdio::piped());
    command.spawn().unwrap()
}

/// The exit code and the standard error.
fn finish(child: Child) -> (Option<i32>, String) {
    let output = child.wait_with_output().unwrap();
    (
        output.status.code(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn process_file(child: &Child, name: &str) -> String {
    fs::read_to_string(format!("/proc/{}/{name}", child.id())).unwrap()
}

/// Whether the signal is in one of the sets of `/proc/PID/status`.
fn is_in(set: &str, child: &Child, signal: i32) -> bool {
    let status = process_file(child, "status");
    let mask = status.lines().find_map(|line| line.strip_prefix(set));
    u64::from_str_radix(mask.unwrap().trim(), 16).unwrap() >> (signal - 1) & 1 == 1
}

fn has_part(folder: &Workspace) -> bool {
    let mut names = fs::read_dir(folder.path("")).unwrap().flatten();
    names.any(|file| file.path().extension().is_some_and(|end| end == "part"))
}

#[test]
fn sigterm_and_sighup_leave_no_part_of_a_file_even_when_they_come_twice() {
    let folder = Workspace::new();
    for stop in [libc::SIGTERM, libc::SIGHUP] {
        let mut command = folder.command("synth llama-2-7b -o m.gguf");
        set_sighup(&mut command, libc::SIG_DFL);
        let child = start(command);
        await_that(|| has_part(&folder));
        (0..2).for_each(|_| signal(&child, stop));
        assert_eq!(finish(child).0, Some(130));
        assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 0);
    }
}

fn set_sighup(command: &mut Command, handler: libc::sighandler_t) {
    // SAFETY: `signal` may be called between `fork` and `exec`.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGHUP, handler);
            Ok(())
        })
    };
}

#[test]
fn under_nohup_sighup_stays_ignored() {
    let mut command = Workspace::new().command("synth llama-2-7b -o /dev/null");
    set_sighup(command.current_dir("/"), libc::SIG_IGN);
    let child = start(command);
    await_that(|| is_in("SigCgt:", &child, libc::SIGTERM));
    let ignored = is_in("SigIgn:", &child, libc::SIGHUP);
    signal(&child, libc::SIGTERM);
    assert_eq!((ignored, finish(child).0), (true, Some(130)));
}

#[test]
fn a_run_with_no_result_replaces_none() {
    let folder = Workspace::with_model("q4_0");
    folder.write("run.json", "an earlier run");
    // The command waits for its catalogue, and so gets the signal before its first row.
    let fifo = Command::new("mkfifo").arg(folder.path("c.toml")).status();
    assert!(fifo.unwrap().success());
    let child = start(folder.command("model m.gguf --models c.toml --json run.json --csv new.csv"));
    await_that(|| is_in("SigCgt:", &child, libc::SIGTERM));
    signal(&child, libc::SIGTERM);
    folder.write("c.toml", "version = 1");
    let (code, errors) = finish(child);
    assert!(
        code == Some(130) && errors.contains("run.json is left as it was"),
        "{errors}"
    );
    assert_eq!(folder.read("run.json"), b"an earlier run");
    assert!(folder.path("new.csv").exists());
}

#[test]
fn a_model_that_is_cut_under_its_map_ends_in_a_message() {
    let folder = Workspace::with_model("q4_0");
    let (model, stub) = (folder.read("m.gguf"), Stub::new("1"));
    let decode = format!("decode m.gguf --ggml {}", stub.folder());
    for line in ["model m.gguf", &decode] {
        folder.write("m.gguf", &model);
        let child = start(folder.command(&format!("{line} --threads 1")));
        await_that(|| process_file(&child, "maps").contains("m.gguf"));
        let file = File::options().write(true).open(folder.path("m.gguf"));
        file.unwrap().set_len(100).unwrap();
        let (code, errors) = finish(child);
        assert!(
            code == Some(2) && errors.contains("m.gguf has changed"),
            "{line}: {code:?} {errors}"
        );
    }
}

#[test]
fn a_tensor_that_memory_cannot_hold_is_a_skipped_row() {
    let folder = Workspace::new();
    // The weights of the second fit, but not its reference. Those of the third do not.
    let line = "shape 8x32 20000000x32 65536x65536 --threads 1 --kernel scalar --json -";
    let (json, _) = exits(&mut folder.limited(line, 1500 << 20).into(), 0);
    let run: Value = serde_json::from_str(&json).unwrap();
    let [first, others @ ..] = &run["rows"].as_array().unwrap()[..] else {
        panic!()
    };
    assert_eq!((first["status"].as_str(), others.len()), (Some("ok"), 2));
    for row in others {
        assert_eq!(row["status"], "skipped");
        assert!(
            row["note"].as_str().unwrap().contains("MiB of memory"),
            "{row}"
        );
    }
}

#[test]
fn commands_that_have_no_rows_say_what_memory_cannot_hold() {
    let folder = Workspace::new();
    for line in [
        "shape 65536x65536 --once",
        "check --case over-2g-weights --type q8_0",
    ] {
        let mut command = folder
            .limited(&format!("{line} --threads 1"), 1500 << 20)
            .into();
        let (_, errors) = exits(&mut command, 2);
        assert!(errors.contains("MiB of memory"), "{errors}");
    }
}

#[test]
fn an_output_path_is_taken_as_a_shell_would_take_it() {
    let folder = Workspace::with_model("q4_0");
    folder.write("kept.csv", "kept");
    fs::set_permissions(folder.path("kept.csv"), Permissions::from_mode(0o444)).unwrap();
    folder.refuses("model m.gguf --csv kept.csv", "read-only");
    folder.refuses(
        &format!("model m.gguf --csv {}", "n".repeat(300)),
        "too long",
    );

    symlink("target.csv", folder.path("link.csv")).unwrap();
    folder.succeeds("inspect m.gguf --csv link.csv");
    assert!(
        folder.path("link.csv").is_symlink() && folder.read("target.csv").starts_with(b"tensor,")
    );

    let piped = folder
        .command("synth tiny --models tiny.toml -o -")
        .output()
        .unwrap();
    assert!(piped.stdout == folder.read("m.gguf") && !folder.path("-").exists());
}
