//! A stand-in for a build of llama.cpp, compiled for each test.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::support::{SMALL_CACHE, program};

pub struct Stub(TempDir);

impl Stub {
    /// A build folder with a CPU back end, whose `ggml_version` is `version`.
    pub fn new(version: &str) -> Self {
        let stub = Self(TempDir::new().unwrap());
        fs::create_dir(stub.file("")).unwrap();
        let version = format!("-DVERSION=\"{version}\"");
        let own_name = match cfg!(target_os = "macos") {
            true => "-Wl,-install_name,@rpath/libggml-base.so",
            false => "-Wl,-soname,libggml-base.so",
        };
        stub.compile("base.c", "libggml-base.so", &[&version, own_name]);
        stub.add_backend("libggml-cpu.so", &[]);
        stub
    }

    pub fn add_backend(&self, name: &str, flags: &[&str]) {
        self.link("cpu.c", name, flags);
    }

    /// Adds a back end for `--device vulkan`.
    pub fn with_device(self, flags: &[&str]) -> Self {
        self.link("device.c", "libggml-vulkan.so", flags);
        self
    }

    /// Links a back end as CMake does, with the path of this folder in it.
    pub fn link(&self, source: &str, name: &str, flags: &[&str]) {
        let [bin, base] = ["", "libggml-base.so"].map(|name| self.file(name).display().to_string());
        let link = [&*base, &format!("-Wl,-rpath,{bin}")];
        self.compile(source, name, &[flags, &link].concat());
    }

    pub fn compile(&self, source: &str, name: &str, flags: &[&str]) {
        let source = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/cli/ggml")
            .join(source);
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-O1", "-o"])
            .arg(self.file(name));
        assert!(cc.arg(source).args(flags).status().unwrap().success());
    }

    pub fn folder(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join("bin").join(name)
    }

    /// `qgemv shape` on this build alone.
    pub fn shape(&self, shapes: &[&str], fault: &str) -> Command {
        let mut command = Command::new(program());
        command
            .arg("shape")
            .args(shapes)
            .args(["--type", "q8_0", "--threads", "1", "--kernel", "ggml*"])
            .args(["--ggml", self.folder()])
            .envs(SMALL_CACHE)
            .env("STUB_FAULT", fault)
            .env("STUB_LOG", self.file("log"));
        command
    }

    /// The process id at each time that `event` happened: `start`, or a fault.
    pub fn events(&self, event: &str) -> Vec<i32> {
        let log = fs::read_to_string(self.file("log")).unwrap_or_default();
        let pid = |line: &str| line.strip_prefix(event)?.trim().parse().ok();
        log.lines().filter_map(pid).collect()
    }
}
