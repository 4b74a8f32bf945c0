//! The lines that go into llama.cpp's own files, and whether a tree has room for them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const BACK_END: &str = "ggml/src/ggml-cuda/ggml-cuda.cu";
const BUILD: &str = "ggml/src/ggml-cuda/CMakeLists.txt";

/// A line to put before the one line of `file` that holds `anchor`.
struct Hook {
    file: &'static str,
    anchor: &'static str,
    line: &'static str,
}

const HOOKS: [Hook; 6] = [
    Hook {
        file: BUILD,
        anchor: "target_compile_options(ggml-cuda ",
        line: "include(qgemv/llama/sources.cmake)",
    },
    Hook {
        file: BACK_END,
        anchor: "ggml-cuda/common.cuh",
        line: "#include \"ggml-cuda/qgemv/llama/hooks.h\"",
    },
    Hook {
        file: BACK_END,
        anchor: "if (copy_event != nullptr)",
        line: "qgemv::release(*this);",
    },
    Hook {
        file: BACK_END,
        anchor: "int prev_i = 0;",
        line: "qgemv::Pass qgemv_pass(*cuda_ctx, cgraph);",
    },
    Hook {
        file: BACK_END,
        anchor: "= ggml_cuda_try_fuse(cuda_ctx, cgraph, i);",
        line: "if (qgemv_pass.compute(i)) continue;",
    },
    Hook {
        file: BACK_END,
        anchor: "static bool enable_graph_optimization",
        line: "qgemv::optimize(*cuda_ctx, cgraph, params);",
    },
];

/// Without this, a kernel that is promised 256 bytes would get about half of a model's weights.
const ALIGNMENT: Hook = Hook {
    file: BACK_END,
    anchor: "return 128;",
    line: "if (buft) return 256;  // the alignment that qgemv promises a kernel",
};

/// The newest things in ggml that the added code uses, each with its header.
const NEEDS: [(&str, &str); 4] = [
    ("ggml/include/ggml.h", "GGML_PREC_Q8"),
    ("ggml/include/ggml.h", "GGML_TENSOR_FLAG_COMPUTE"),
    ("ggml/src/ggml-impl.h", "ggml_node_get_use_count"),
    ("ggml/src/ggml-backend-impl.h", "add_alloc_dep"),
];

/// A file of the tree, without and with its hooks.
pub struct Edit {
    pub path: &'static str,
    pub before: String,
    pub after: String,
}

/// Fails with all that the tree lacks, or if it has `folder` or a hook already. With `aligns`,
/// ggml is made to align tensors to 256 bytes.
pub fn edits(tree: &Path, folder: &str, aligns: bool) -> Result<Vec<Edit>> {
    let shown = tree.display();
    let read = |path: &str| {
        fs::read_to_string(tree.join(path))
            .with_context(|| format!("{shown} is not llama.cpp's source: cannot read {path}"))
    };
    let (mut edits, mut missing) = (Vec::new(), Vec::new());
    for path in [BUILD, BACK_END] {
        let before = read(path)?;
        let mut lines: Vec<String> = before.split_inclusive('\n').map(String::from).collect();
        let hooks = HOOKS.iter().chain(aligns.then_some(&ALIGNMENT));
        for Hook { anchor, line, .. } in hooks.filter(|hook| hook.file == path) {
            ensure!(
                !before.contains(line),
                "{shown} is patched already: {path} has `{line}`. Take that diff out first, \
                 with `git apply -R`"
            );
            let found = (0..lines.len()).filter(|&at| lines[at].contains(anchor));
            match found.collect::<Vec<_>>()[..] {
                [at] => lines.insert(at, laid_out_as(&lines[at], line)),
                [] => missing.push(format!("{path} has no `{anchor}`")),
                _ => missing.push(format!("{path} has `{anchor}` more than once")),
            }
        }
        let after = lines.concat();
        edits.push(Edit {
            path,
            before,
            after,
        });
    }
    ensure!(
        !tree.join(folder).exists(),
        "{shown} is patched already, in part: it has {folder}. Remove that first"
    );
    for (path, name) in NEEDS {
        if !read(path)?.contains(name) {
            missing.push(format!("{path} has no `{name}`"));
        }
    }
    ensure!(
        missing.is_empty(),
        "the patch is for ggml 0.26, and does not fit {shown}:\n  {}",
        missing.join("\n  ")
    );
    Ok(edits)
}

/// `text` with the indentation and the line ending of `model`.
fn laid_out_as(model: &str, text: &str) -> String {
    let indentation = &model[..model.len() - model.trim_start().len()];
    let ending = &model[model.trim_end_matches(['\r', '\n']).len()..];
    format!("{indentation}{text}{ending}")
}
