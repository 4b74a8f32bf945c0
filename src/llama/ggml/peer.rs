//! Describes a build for the record: its version, its features, and warnings about what may slow it.

use super::engine::Engine;
use super::library::text;
use super::{release, replays};
use crate::record::Peer;

/// What qgemv has observed of a CUDA build while running it.
#[derive(Clone, Copy, Default)]
pub struct Seen {
    pub computed: bool,
    /// Whether a gate's own result was written, which shows that the gate was not fused.
    pub unfused: bool,
}

pub fn describe(label: &str, engine: &Engine, seen: Seen) -> Peer {
    let api = engine.api;
    // SAFETY: it takes nothing and returns a static C string.
    let commit = api.commit.and_then(|get| unsafe { text(get()) });
    let (features, on_cuda) = (engine.features(), engine.is_cuda());
    let mut warnings = Vec::from_iter(engine.libraries.warning.clone());
    match &features {
        _ if !engine.plain.on_host => {}
        Some(features) => warnings.extend(lacking(&vector_instructions(), features)),
        None => warnings.push(
            "does not list its features, so it may lack this CPU's vector instructions".into(),
        ),
    }
    let mut cuda_graphs = None;
    if on_cuda && seen.computed {
        let (used, warning) = graphs(replays::seen(), features.as_deref());
        cuda_graphs = used;
        warnings.extend(warning.map(String::from));
    }
    if on_cuda && seen.unfused {
        warnings.push("did not fuse every gate with its up product".into());
    }
    Peer {
        label: label.to_owned(),
        version: release::version(api),
        commit: commit.filter(|commit| !commit.is_empty() && commit != "unknown"),
        features: features.into_iter().flatten().chain(switches()).collect(),
        env: Vec::new(),
        cuda_graphs,
        warnings,
    }
}

/// Whether a CUDA build uses graphs, and any warning. `seen` says whether it launched a graph.
fn graphs(seen: Option<bool>, features: Option<&[String]>) -> (Option<bool>, Option<&'static str>) {
    let has_them = features.map(|all| all.iter().any(|feature| feature == "USE_GRAPHS"));
    let (used, warning) = match (seen, has_them) {
        (Some(true), _) => return (seen, None),
        (Some(false), _) => (
            seen,
            "launched no CUDA graph: a setting turns them off, or the GPU or the graph rules them out",
        ),
        (None, Some(false)) => (
            Some(false),
            "was built without CUDA graphs; build it with -DGGML_CUDA_GRAPHS=ON",
        ),
        (None, _) => (
            None,
            "may or may not use CUDA graphs: it does not take cudaGraphLaunch from a shared \
             library, so its launches cannot be seen",
        ),
    };
    (used, Some(warning))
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

/// The vector instructions of this CPU that ggml's dot products use, under ggml's names.
fn vector_instructions() -> Vec<&'static str> {
    #[cfg(target_arch = "x86_64")]
    let known = [
        ("AVX2", is_x86_feature_detected!("avx2")),
        ("FMA", is_x86_feature_detected!("fma")),
        ("F16C", is_x86_feature_detected!("f16c")),
        ("AVX_VNNI", is_x86_feature_detected!("avxvnni")),
        ("AVX512", is_x86_feature_detected!("avx512f")),
        ("AVX512_VNNI", is_x86_feature_detected!("avx512vnni")),
    ];
    #[cfg(target_arch = "aarch64")]
    let known = {
        use std::arch::is_aarch64_feature_detected as has;
        [("DOTPROD", has!("dotprod")), ("MATMUL_INT8", has!("i8mm"))]
    };
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let known = [];
    let present = |(name, is_present): (_, bool)| is_present.then_some(name);
    known.into_iter().filter_map(present).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn graphs_are_unknown_only_if_the_build_has_them_and_cannot_be_watched() {
        let with = ["USE_GRAPHS".to_owned()];
        assert_eq!(graphs(Some(true), Some(&with)), (Some(true), None));
        assert_eq!(graphs(Some(false), Some(&with)).0, Some(false));
        assert_eq!(graphs(None, Some(&[])).0, Some(false));
        assert!(matches!(graphs(None, Some(&with)), (None, Some(_))));
    }

    #[test]
    fn only_missing_instructions_are_named() {
        let features = ["AVX2", "AVX512_VNNI"].map(String::from);
        assert_eq!(lacking(&["AVX2", "AVX_VNNI"], &features), None);
        let warning = lacking(&["AVX2", "FMA", "F16C"], &features).unwrap();
        assert!(warning.contains("without FMA, F16C,"));
    }
}
