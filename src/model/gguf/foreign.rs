//! Says what a file is when it is not GGUF.

const LEGACY: &str = "it is in a legacy ggml format (ggml, ggmf, ggjt or ggla), not GGUF; \
                      download the model as GGUF";

const SIGNATURES: &[(&[u8], &str)] = &[
    (
        b"version https://git-lfs",
        "it is a Git LFS pointer, not the model; run `git lfs pull`",
    ),
    (b"\x1f\x8b", "it is a gzip file, not GGUF; unpack it first"),
    (
        b"\x28\xb5\x2f\xfd",
        "it is a zstd file, not GGUF; unpack it first",
    ),
    (b"\xfd7zXZ", "it is an xz file, not GGUF; unpack it first"),
    (b"BZh", "it is a bzip2 file, not GGUF; unpack it first"),
    (
        b"PK\x03\x04",
        "it is a zip archive or a PyTorch checkpoint, not GGUF; unpack or convert it",
    ),
    (b"lmgg", LEGACY),
    (b"fmgg", LEGACY),
    (b"tjgg", LEGACY),
    (b"algg", LEGACY),
    (
        &[0; 8],
        "it starts with zeros, not with \"GGUF\": an unfinished download?",
    ),
];

/// Why a file that begins with `start` is refused.
pub fn describe(start: &[u8]) -> &'static str {
    let known = SIGNATURES
        .iter()
        .find(|(signature, _)| start.starts_with(signature));
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start);
    match (known, start) {
        (Some((_, description)), _) => description,
        (_, []) => "the file is empty",
        (_, [_, _, _, _, 0, 0, 0, 0, b'{', ..]) => {
            "it is a safetensors file, not GGUF; llama.cpp's convert_hf_to_gguf.py converts it"
        }
        _ if text.trim_ascii_start().starts_with(b"<") => {
            "it is an HTML page, not GGUF; download the file itself and not the page about it"
        }
        _ => "it is not a GGUF file: it does not start with \"GGUF\"",
    }
}
