//! Whose ggml this is, and what keeps it from its best.

use super::engine::Engine;
use super::library::text;
use super::log;
use crate::record::Peer;

/// What runs have shown of a CUDA build.
#[derive(Clone, Copy, Default)]
pub struct Seen {
    pub computed: bool,
    /// A gate's y was written, so it had a launch of its own.
    pub unfused: bool,
}

pub fn describe(label: &str, engine: &Engine, seen: Seen) -> Peer {
    let api = engine.api;
    // SAFETY: both take nothing and return a static C string.
    let [version, commit] = [api.version, api.commit].map(|get| unsafe { text(get?()) });
    let features = engine.features();
    let on_cuda = engine.is_cuda();
    let cuda_graphs = (on_cuda && seen.computed).then(log::captured_a_graph);
    let mut warnings = Vec::from_iter(engine.libraries.warning.clone());
    if let Some(features) = features.as_ref().filter(|_| engine.plain.on_host) {
        warnings.extend(lacking(&vector_instructions(), features));
    }
    if cuda_graphs == Some(false) {
        let why = "they are off, or the build is too old to log their use";
        warnings.push(format!("was not seen to use CUDA graphs: {why}"));
    }
    if on_cuda && seen.unfused {
        warnings.push("did not fuse every gate with its up product".into());
    }
    Peer {
        label: label.to_owned(),
        version,
        commit: commit.filter(|commit| !commit.is_empty() && commit != "unknown"),
        features: features.into_iter().flatten().chain(switches()).collect(),
        cuda_graphs,
        warnings,
    }
}

/// The user's settings of ggml's environment variables, such as `GGML_CUDA_PDL=0`.
fn switches() -> Vec<String> {
    let settings = std::env::vars_os()
        .map(|(name, value)| format!("{}={}", name.display(), value.display()))
        .filter(|setting| {
            setting.starts_with("GGML_") && !setting.starts_with("GGML_NO_BACKTRACE=")
        });
    let mut settings: Vec<_> = settings.collect();
    settings.sort();
    settings
}

fn lacking(instructions: &[&str], features: &[String]) -> Option<String> {
    let has = |name: &str| features.iter().any(|feature| feature == name);
    // The wider form of VNNI serves for the narrower.
    let covered = |name| has(name) || (name == "AVX_VNNI" && has("AVX512_VNNI"));
    let missing: Vec<_> = instructions
        .iter()
        .copied()
        .filter(|&name| !covered(name))
        .collect();
    (!missing.is_empty()).then(|| {
        format!(
            "was built without {}, which this CPU has, and is slower than llama.cpp can be; \
             build it with -DGGML_NATIVE=ON",
            missing.join(", ")
        )
    })
}

/// Those of this CPU that ggml's dot products use, by ggml's names.
fn vector_instructions() -> Vec<&'static str> {
    let known: &[(&str, bool)] = &[
        #[cfg(target_arch = "x86_64")]
        ("AVX2", is_x86_feature_detected!("avx2")),
        #[cfg(target_arch = "x86_64")]
        ("FMA", is_x86_feature_detected!("fma")),
        #[cfg(target_arch = "x86_64")]
        ("F16C", is_x86_feature_detected!("f16c")),
        #[cfg(target_arch = "x86_64")]
        ("AVX_VNNI", is_x86_feature_detected!("avxvnni")),
        #[cfg(target_arch = "x86_64")]
        ("AVX512", is_x86_feature_detected!("avx512f")),
        #[cfg(target_arch = "x86_64")]
        ("AVX512_VNNI", is_x86_feature_detected!("avx512vnni")),
        #[cfg(target_arch = "aarch64")]
        (
            "DOTPROD",
            std::arch::is_aarch64_feature_detected!("dotprod"),
        ),
        #[cfg(target_arch = "aarch64")]
        (
            "MATMUL_INT8",
            std::arch::is_aarch64_feature_detected!("i8mm"),
        ),
    ];
    known
        .iter()
        .filter(|(_, present)| *present)
        .map(|(name, _)| *name)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_missing_instructions_are_named() {
        let features = ["AVX2", "AVX512_VNNI"].map(String::from);
        assert_eq!(lacking(&["AVX2", "AVX_VNNI"], &features), None);
        let warning = lacking(&["AVX2", "FMA", "F16C"], &features).unwrap();
        assert!(warning.contains("without FMA, F16C,"));
    }
}
