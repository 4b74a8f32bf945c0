//! Where NVIDIA's libraries may be: on the loader's path, in a toolkit or conda environment, or
//! from pip.

use std::env;
use std::path::PathBuf;
use std::process::Command;

/// The major versions that work, newest first. Only 12 serves sm_60 and sm_70.
const MAJORS: [u32; 2] = [13, 12];

/// A toolkit's library folders. The target is `sbsa-linux` on an Arm server, and `aarch64-linux` on
/// a Jetson.
const FOLDERS: [&str; 3] = ["lib*", "targets/*/lib", "extras/CUPTI/lib64"];

/// The paths to try for `lib<name>.so`. If the environment variable `variable` is set, only its path.
pub fn candidates(name: &'static str, variable: &str) -> Box<dyn Iterator<Item = PathBuf>> {
    if let Some(path) = env::var_os(variable) {
        return Box::new(std::iter::once(path.into()));
    }
    let files = move || MAJORS.map(|major| format!("lib{name}.so.{major}"));
    let matches = move |folder: String| {
        let found = files().map(|file| glob::glob(&format!("{folder}/{file}")));
        found.into_iter().flatten().flatten().flatten()
    };
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].map(env::var);
    let roots = named
        .into_iter()
        .flatten()
        .map(|root| glob::Pattern::escape(&root));
    let roots = roots.chain(["/usr/local/cuda*", "/opt/cuda"].map(String::from));
    let toolkits = roots.flat_map(|root| FOLDERS.map(|folder| format!("{root}/{folder}")));
    let pip = std::iter::once_with(python_paths).flatten();
    let pip = pip.map(|path| format!("{}/nvidia/*/lib", glob::Pattern::escape(&path)));
    let by_name = files().map(PathBuf::from);
    Box::new(
        by_name
            .into_iter()
            .chain(toolkits.chain(pip).flat_map(matches)),
    )
}

/// The user's Python interpreter.
pub fn python() -> PathBuf {
    let named = env::var_os("QGEMV_PYTHON").filter(|name| !name.is_empty());
    named.map_or_else(|| "python3".into(), PathBuf::from)
}

fn python_paths() -> Vec<String> {
    let script = "import sys; print(*sys.path[1:], sep='\\n')";
    let output = Command::new(python()).args(["-c", script]).output();
    let text = output.map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&text)
        .lines()
        .map(String::from)
        .collect()
}
