//! Makes the Rust types of `kernels/step.h`, so that Rust and C++ share one definition of a step.
//!
//! It reads only the forms of declaration that the header uses. A struct that holds addresses
//! becomes generic in them, with a `map` that turns each into another kind of address.

use std::collections::HashSet;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

const HEADER: &str = "kernels/step.h";

/// A member of a struct, with the expression that gives its value in `map`.
struct Field {
    name: String,
    rust: String,
    mapped: String,
}

fn main() {
    // The crate embeds the whole folder, so a new file there must rebuild it too.
    println!("cargo::rerun-if-changed=kernels");
    let header = fs::read_to_string(HEADER).expect("the header is in the package");
    let lines = header.lines().flat_map(|line| line.split("//").next());
    let code = Vec::from_iter(lines.flat_map(str::split_whitespace)).join(" ");
    let (_, mut rest) = code
        .split_once("items[Most]; };")
        .expect("List comes first");

    let (mut out, mut generic) = (String::new(), HashSet::new());
    while let Some((word, after)) = rest.trim_start().split_once(' ') {
        let end = if word == "constexpr" { ";" } else { "};" };
        let Some((item, later)) = after.split_once(end) else {
            break;
        };
        let (head, body) = item.split_once(['{', '=']).expect("an item has a body");
        let head = Vec::from_iter(head.split_whitespace());
        match (word, &head[..]) {
            ("constexpr", [kind, name]) => {
                _ = writeln!(out, "pub const {name}: {} = {body};", scalar(kind));
            }
            ("enum", ["class", name, ":", "int"]) => {
                out += "#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, \
                        Serialize, Deserialize)] #[repr(i32)]";
                _ = writeln!(out, "pub enum {name} {{ #[default] {body} }}");
            }
            ("struct", [name]) => {
                let declarations = body.split(';').filter(|each| !each.trim().is_empty());
                let fields = Vec::from_iter(declarations.flat_map(|each| fields(each, &generic)));
                if structure(&mut out, name, &fields) {
                    generic.insert(name.to_owned());
                }
            }
            _ => panic!("{HEADER}: cannot read `{word} {item}`"),
        }
        rest = later;
    }
    let folder = env::var_os("OUT_DIR").expect("cargo sets it");
    fs::write(Path::new(&folder).join("step.rs"), out).expect("OUT_DIR can be written");
}

/// Those of one declaration, such as `const float *q, *k` or `List<Matrix, 8> matrices`.
fn fields(declaration: &str, generic: &HashSet<&str>) -> Vec<Field> {
    let declaration = declaration.trim().trim_start_matches("const ");
    let ends_type = if declaration.starts_with("List<") {
        '>'
    } else {
        ' '
    };
    let (kind, names) = declaration
        .split_once(ends_type)
        .expect("a type, then names");
    let field = |name: &str| {
        let is_address = kind.ends_with('*') || name.contains('*');
        let name = name.trim_matches([' ', '*', ']']);
        let (name, length) = name
            .split_once('[')
            .map_or((name, None), |(a, b)| (a, Some(b)));
        let list = kind
            .strip_prefix("List<")
            .and_then(|list| list.split_once(','));
        let (rust, mapped) = match (list, length) {
            _ if is_address => ("P".into(), format!("f(&self.{name})")),
            (Some((item, most)), _) => (
                format!("List<{item}<P>, {most}>"),
                format!("self.{name}.map(|each| each.map(f))"),
            ),
            _ if generic.contains(kind) => (format!("{kind}<P>"), format!("self.{name}.map(f)")),
            (_, Some(length)) => (
                format!("[{}; {length}]", scalar(kind)),
                format!("self.{name}"),
            ),
            _ => (scalar(kind).into(), format!("self.{name}")),
        };
        let name = name.into();
        Field { name, rust, mapped }
    };
    names.split(',').map(field).collect()
}

/// Returns whether it holds addresses.
fn structure(out: &mut String, name: &str, fields: &[Field]) -> bool {
    let each = |text: fn(&Field) -> String| String::from_iter(fields.iter().map(text));
    let members = each(|field| format!("pub {}: {},", field.name, field.rust));
    if !fields
        .iter()
        .any(|field| field.mapped.contains("f(") || field.mapped.contains("(f)"))
    {
        out.push_str("#[derive(Clone, Copy, Pod, Zeroable)] #[repr(C)]");
        _ = writeln!(out, "pub struct {name} {{ {members} }}");
        return false;
    }
    let mapped = each(|field| format!("{}: {},", field.name, field.mapped));
    let sizes = each(|field| format!("+ size_of::<{}>()", field.rust));
    _ = writeln!(
        out,
        "#[derive(Clone, Debug, Default, Serialize, Deserialize)] #[repr(C)]
        #[serde(bound = \"P: Serialize + DeserializeOwned\")]
        pub struct {name}<P: Clone + Default = Operand> {{ {members} }}
        impl<P: Clone + Default> {name}<P> {{
            pub fn map<Q: Clone + Default>(&self, f: &mut impl FnMut(&P) -> Q) -> {name}<Q> {{ {name} {{ {mapped} }} }}
        }}
        const _: () = {{
            type P = u64;
            assert!(size_of::<{name}<P>>() == {}, \"{name} has padding\");
        }};",
        &sizes[1..]
    );
    true
}

fn scalar(kind: &str) -> &str {
    match kind {
        "int" => "i32",
        "float" => "f32",
        "uint8_t" => "u8",
        "uint64_t" => "u64",
        other => other,
    }
}
