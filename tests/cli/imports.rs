//! The modules of `src` depend on each other in one direction only.

use std::collections::{BTreeMap, BTreeSet};

type Module = Vec<String>;

/// Every path that `text` begins with, where `a::{b, c::d}` is two.
fn paths(text: &mut &str, mut path: Module) -> Vec<Module> {
    if let Some(rest) = text.strip_prefix('{') {
        *text = rest;
        let mut found = Vec::new();
        loop {
            *text = text.trim_start();
            found.extend(paths(text, path.clone()));
            let (end, rest) = text[text.find([',', '}']).unwrap()..].split_at(1);
            *text = rest;
            if end == "}" {
                return found;
            }
        }
    }
    let end = text.find(|c: char| !c.is_alphanumeric() && c != '_');
    let (name, rest) = text.split_at(end.unwrap());
    match name {
        "crate" => path.clear(),
        "super" => _ = path.pop(),
        _ => path.push(name.into()),
    }
    *text = rest.strip_prefix("::").unwrap_or(rest);
    if rest.starts_with("::") {
        paths(text, path)
    } else {
        vec![path]
    }
}

#[test]
fn no_module_imports_a_sibling_that_imports_it() {
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/src/");
    let mut imports = BTreeMap::<Module, BTreeSet<Module>>::new();
    for file in glob::glob(&format!("{root}**/*.rs")).unwrap().flatten() {
        let name = &file.to_str().unwrap()[root.len()..];
        let name = name.trim_end_matches(".rs").trim_end_matches("/mod");
        let module: Module = name.split('/').map(String::from).collect();
        let text = std::fs::read_to_string(&file).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let code = code.lines();
        let code: String = code.filter(|line| !line.trim().starts_with("//")).collect();
        let starts = ["crate::", "super::"].map(|word| code.match_indices(word));
        for (at, _) in starts.into_iter().flatten() {
            if code[..at].ends_with(':') || name.ends_with("tests") {
                continue;
            }
            for path in paths(&mut &code[at..], module.clone()) {
                // An import counts between the two siblings at which the paths part.
                if let Some(depth) = module.iter().zip(&path).position(|(a, b)| a != b) {
                    let imported = imports.entry(module[..=depth].to_vec()).or_default();
                    imported.insert(path[..=depth].to_vec());
                }
            }
        }
    }
    assert!(imports[&vec!["run".into()]].contains(&vec!["backend".into()]));
    // Take away those that import nothing that is left, and those that nothing left imports.
    for _ in 0..imports.len() {
        let left = imports.clone();
        imports.retain(|module, imported| {
            imported.retain(|other| left.contains_key(other));
            !imported.is_empty() && left.values().any(|other| other.contains(module))
        });
    }
    assert!(imports.is_empty(), "these import in a circle: {imports:?}");
}
