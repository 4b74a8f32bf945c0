//! What ggml's back ends and their devices are called.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// Devices that are not named after their back end's library.
const ALIASES: [(&str, &str); 4] = [
    ("rocm", "hip"),
    ("mtl", "metal"),
    ("gpuopencl", "opencl"),
    ("htp", "hexagon"),
];

/// A ggml back end, named as in its library's file name, and the index of one of its devices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DeviceName {
    // Spelling out the path of `str` keeps serde from trying to borrow this field from its input.
    pub backend: &'static std::primitive::str,
    pub ordinal: usize,
}

/// Reads `vulkan`, `vulkan:1`, or ggml's own `Vulkan1` and `ROCm0`.
impl FromStr for DeviceName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.to_lowercase();
        let rest = text.trim_start_matches(|c: char| c.is_ascii_lowercase());
        let name = &text[..text.len() - rest.len()];
        let ordinal = match rest {
            "" => Some(0),
            rest => rest.strip_prefix(':').unwrap_or(rest).parse().ok(),
        };
        let ordinal = (ordinal.filter(|_| !name.is_empty()))
            .context("expected cuda, cuda:N, cpu, or a device of ggml such as vulkan:0 or ROCm0")?;
        let alias = ALIASES.iter().find(|alias| alias.0 == name);
        Ok(Self {
            backend: alias.map_or_else(|| &*name.to_owned().leak(), |alias| alias.1),
            ordinal,
        })
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.backend, self.ordinal)
    }
}

impl TryFrom<String> for DeviceName {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<DeviceName> for String {
    fn from(name: DeviceName) -> Self {
        name.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_goes_by_its_library_or_by_ggml_s_name() {
        let parse = |text: &str| text.parse::<DeviceName>().ok().map(String::from);
        for (text, name) in [
            ("vulkan", "vulkan:0"),
            ("vulkan:12", "vulkan:12"),
            ("SYCL1", "sycl:1"),
            ("ROCm0", "hip:0"),
        ] {
            assert_eq!(parse(text).as_deref(), Some(name));
        }
        for text in ["", "0", "cuda:", "cuda:x", "../vulkan", "vulkan:-1"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
