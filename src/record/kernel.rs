//! The kernels that took part in a run.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "Stored", from = "Stored")]
pub struct Kernel {
    /// Unique in a run. The name is for people, and no code parses it.
    pub name: String,
    /// The kernel's one idea, in a line. The line says so if the kernel repacks the weights.
    pub about: String,
    pub origin: Origin,
    /// The label of the ggml build that it belongs to.
    pub build: Option<String>,
    pub variant: Variant,
    /// The type of a converted copy that the kernel reads in place of the weights, as cuBLAS reads f16.
    pub converts_to: Option<String>,
    /// `attention`, `state` or `vectors`, for a kernel that takes such steps and no products.
    pub role: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// A rung of qgemv's ladder.
    Ladder,
    /// The token replay that takes the fastest rung for each tensor.
    Best,
    /// Reads the weights and computes nothing. It has no rows; its time is `read_us` in other rows.
    ReadOnly,
    /// From `--cu`.
    User,
    Ggml,
    Triton,
    Cublas,
}

impl Origin {
    pub fn is_ours(self) -> bool {
        matches!(self, Self::Ladder | Self::Best)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Variant {
    /// A launch for each tensor, on the file's layout.
    Plain,
    /// A launch for each tensor, on the kernel's own layout.
    Repacked,
    /// Merges neighbouring products, on any layout, and so appears in the token replay alone.
    Fused,
}

impl Variant {
    /// What follows a build's label in the name of its kernel.
    fn suffix(self) -> &'static str {
        match self {
            Self::Plain => "",
            Self::Repacked => "-repacked",
            Self::Fused => "-fused",
        }
    }
}

impl Kernel {
    pub fn new(name: &str, about: &str, origin: Origin, variant: Variant) -> Self {
        Self {
            name: name.to_owned(),
            about: about.to_owned(),
            origin,
            build: None,
            variant,
            converts_to: None,
            role: None,
        }
    }

    /// A kernel of the ggml build that has this label.
    pub fn of_build(label: &str, about: &str, variant: Variant) -> Self {
        let name = format!("{label}{}", variant.suffix());
        Self {
            build: Some(label.to_owned()),
            ..Self::new(&name, about, Origin::Ggml, variant)
        }
    }

    pub fn is_in(&self, build: &str) -> bool {
        self.build.as_deref() == Some(build)
    }

    pub fn fuses(&self) -> bool {
        self.variant == Variant::Fused
    }

    /// Whether the kernel reads the model's own bytes. A kernel that does not is only shown beside the
    /// others: it is never the best, and has no part in the token replay, the coverage or `check`.
    pub fn competes(&self) -> bool {
        self.converts_to.is_none()
    }

    /// Whether `other` runs the tensors that this one does not take: llama.cpp repacks those that
    /// it can, and multiplies the rest with the same build's plain kernel.
    pub fn falls_back_to(&self, other: &Self) -> bool {
        let same_build = self.build.is_some() && self.build == other.build;
        same_build && (self.variant, other.variant) == (Variant::Repacked, Variant::Plain)
    }

    /// Whether `baseline` is a kernel of `build` that this one may be compared with. Between two
    /// builds the variants must be equal; otherwise both must fuse, or neither.
    pub fn compares_with(&self, baseline: &Self, build: &str) -> bool {
        let comparable = match &self.build {
            Some(own) => own != build && self.variant == baseline.variant,
            None => self.fuses() == baseline.fuses(),
        };
        comparable && baseline.is_in(build)
    }
}

/// A kernel as JSON holds it. Files of release 0.1.0 have only the first four fields.
#[derive(Serialize, Deserialize)]
struct Stored {
    name: String,
    about: String,
    origin: Origin,
    fuses: bool,
    build: Option<String>,
    variant: Option<Variant>,
    converts_to: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    role: Option<String>,
}

impl From<Kernel> for Stored {
    fn from(kernel: Kernel) -> Self {
        Self {
            fuses: kernel.fuses(),
            name: kernel.name,
            about: kernel.about,
            origin: kernel.origin,
            build: kernel.build,
            variant: Some(kernel.variant),
            converts_to: kernel.converts_to,
            role: kernel.role,
        }
    }
}

impl From<Stored> for Kernel {
    fn from(stored: Stored) -> Self {
        // An old file has no variant. Infer it from the description, not the name, since a build's
        // label may itself end in `-repacked`.
        let variant = stored.variant.unwrap_or(match stored.fuses {
            true => Variant::Fused,
            false if stored.about.contains("repack") => Variant::Repacked,
            false => Variant::Plain,
        });
        let label = stored
            .name
            .strip_suffix(variant.suffix())
            .unwrap_or(&stored.name);
        let implied = |origin, value: &str| (stored.origin == origin).then(|| value.to_owned());
        Self {
            build: stored.build.or(implied(Origin::Ggml, label)),
            converts_to: stored.converts_to.or(implied(Origin::Cublas, "f16")),
            variant,
            origin: stored.origin,
            name: stored.name,
            role: stored.role,
            about: stored.about,
        }
    }
}
