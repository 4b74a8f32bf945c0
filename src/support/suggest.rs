//! "Did you mean" for misspelt names.

/// `; did you mean X?` for the name nearest to `typed`, or nothing if none is near.
pub fn nearest<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    let typed = typed.to_lowercase();
    let likeness =
        |name: &str| strsim::normalized_damerau_levenshtein(&typed, &name.to_lowercase());
    names
        .into_iter()
        .map(|name| (likeness(name), name))
        .filter(|&(likeness, _)| likeness >= 0.5)
        .reduce(|best, next| if next.0 > best.0 { next } else { best })
        .map_or(String::new(), |(_, name)| {
            format!("; did you mean {name:?}?")
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggests_only_what_is_near() {
        let names = ["naive", "soa", "soa-smem"];
        assert_eq!(nearest("soa_smem", names), "; did you mean \"soa-smem\"?");
        assert_eq!(nearest("triton", names), "");
    }
}
