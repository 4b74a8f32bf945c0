//! The `qgemv` command.

fn main() -> std::process::ExitCode {
    qgemv::main()
}
