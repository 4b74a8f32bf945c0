//! Which release of ggml a build is, and so whether it may lack what qgemv asks of it.

use anyhow::Error;

use super::api::Api;
use super::library::text;
use crate::support::{TOO_OLD, UNBUILT, Unsupported};

/// A major and a minor version.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(u32, u32);

impl Release {
    pub const V0_26: Self = Self(0, 26);
    pub const V1_0: Self = Self(1, 0);

    /// Whether this release is later than the build's version. A version that is not a number
    /// counts as new, since an old build is excused for what it lacks.
    pub fn is_after(self, api: &Api) -> bool {
        let Some(version) = version(api) else {
            // ggml had versions long before it had `ggml_prec_set_acc`.
            return api.prec_set_acc.is_none();
        };
        let mut numbers = version.split('.').map(str::parse);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) => Self(major, minor) < self,
            _ => false,
        }
    }

    /// The error for something that this release has, and that the build lacks.
    pub fn lacks(self, api: &Api, what: &str) -> Error {
        let Self(major, minor) = self;
        Unsupported(match self.is_after(api) {
            true => format!("{TOO_OLD} {what}, which {major}.{minor} has"),
            false => format!("{UNBUILT}: this ggml has no {what}, which {major}.{minor} has"),
        })
        .into()
    }
}

/// The build's version, or `None` if it is from before ggml had versions.
pub fn version(api: &Api) -> Option<String> {
    // SAFETY: it takes nothing and returns a static C string.
    unsafe { text(api.version?()) }
}
