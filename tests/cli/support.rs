//! What the tests share.

use assert_cmd::Command;

/// The binary, with these arguments.
pub fn qgemv(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_qgemv"));
    command.args(args);
    command
}

/// Runs a command that must exit with `code`, and returns its standard output and error.
pub fn exits(command: &mut Command, code: i32) -> (String, String) {
    let output = command.assert().code(code).get_output().clone();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (text(output.stdout), text(output.stderr))
}
