//! The lines that go into llama.cpp's own files, and where in them they go.

use std::hash::Hasher;

use fnv::FnvHasher;

const BACK_END: &str = "ggml/src/ggml-cuda/ggml-cuda.cu";
const BUILD: &str = "ggml/src/ggml-cuda/CMakeLists.txt";
const SCHEDULER: &str = "ggml/src/ggml-backend.cpp";
const CACHE: &str = "src/llama-kv-cache.cpp";

/// The files whose hooks are required. The patch is refused if one of those hooks has no place.
pub const FILES: [&str; 3] = [BUILD, BACK_END, SCHEDULER];

/// A line to put into `file`, before the one line that holds `anchor` within `function`.
pub struct Hook {
    pub file: &'static str,
    /// Part of the function's first line, or nothing to search the whole file.
    function: Option<&'static str>,
    anchor: &'static str,
    pub line: &'static str,
}

const EVALUATE: Option<&str> = Some("ggml_cuda_graph_evaluate_and_capture(");

pub const HOOKS: [Hook; 10] = [
    Hook {
        file: BUILD,
        function: None,
        anchor: "target_compile_options(ggml-cuda ",
        line: "include(qgemv/llama/sources.cmake)",
    },
    Hook {
        file: BACK_END,
        function: None,
        anchor: "#include \"ggml-cuda/common.cuh\"",
        line: "#include \"ggml-cuda/qgemv/llama/hooks.h\"",
    },
    Hook {
        file: BACK_END,
        function: Some("~ggml_backend_cuda_context("),
        anchor: "if (copy_event != nullptr)",
        line: "qgemv::release(*this);",
    },
    Hook {
        file: BACK_END,
        function: Some("ggml_backend_cuda_comm_init("),
        anchor: "= new ggml_backend_cuda_comm_context",
        line: "qgemv::leave_alone(backends, n_backends);",
    },
    Hook {
        file: BACK_END,
        function: EVALUATE,
        anchor: "int prev_i = 0;",
        line: "qgemv::Pass qgemv_pass(*cuda_ctx, cgraph);",
    },
    Hook {
        file: BACK_END,
        function: EVALUATE,
        anchor: "i >= chunk_end",
        line: "if (qgemv_pass.goes_on()) chunk_end = std::max(chunk_end, i + 1);",
    },
    Hook {
        file: BACK_END,
        function: EVALUATE,
        anchor: "= ggml_cuda_try_fuse(cuda_ctx, cgraph, i);",
        line: "if (qgemv_pass.compute(i)) continue;",
    },
    Hook {
        file: BACK_END,
        function: Some("ggml_backend_cuda_graph_optimize("),
        anchor: "static bool enable_graph_optimization",
        line: "qgemv::optimize(*cuda_ctx, cgraph, params);",
    },
    Hook {
        file: SCHEDULER,
        function: None,
        anchor: "#include \"ggml-impl.h\"",
        line: "#include \"ggml-cuda/qgemv/llama/inputs.h\"",
    },
    Hook {
        file: SCHEDULER,
        function: Some("ggml_backend_sched_copy_input("),
        anchor: "if (input->flags & GGML_TENSOR_FLAG_INPUT)",
        line: "if (qgemv::copy_inputs(sched, split_backend, input, split->inputs, split->n_inputs, \
               [&](ggml_tensor * t) { return sched->hv_tensor_requires_copy[hash_id(t)] ? \
               tensor_copy(t, split_backend_id, 0) : nullptr; })) return;",
    },
];

/// Raises ggml's alignment, or a kernel that is promised 256 bytes would get about half of the weights.
pub const ALIGNMENT: Hook = Hook {
    file: BACK_END,
    function: Some("ggml_backend_cuda_buffer_type_get_alignment("),
    anchor: "return 128;",
    line: "if (buft) return 256;  // the alignment that qgemv promises a kernel",
};

/// Lets libllama reuse an MLA model's graph in a shared cache. It expects every mask to have `kv_rows`,
/// and MLA's has none, so it rebuilds the graph for each step and the host takes longer than the GPU. A
/// mask without rows covers the whole cache, so its size alone decides whether it can be reused.
pub const GRAPH_REUSE: Hook = Hook {
    file: "src/llama-graph.cpp",
    function: Some("can_reuse_attn_mask("),
    anchor: "if (use_rows != (attn_mask.rows != nullptr))",
    line: "if (!attn_mask.rows) return can_reuse_kq_mask(attn_mask.raw, mctx, ubatch, cparams);",
};

/// Fills most of a token's row of the attention mask at once, as `kernels/llama/mask.h` describes.
pub const MASK: [Hook; 2] = [
    Hook {
        file: CACHE,
        function: None,
        anchor: "#include \"llama-impl.h\"",
        line: "#include \"../ggml/src/ggml-cuda/qgemv/llama/mask.h\"",
    },
    Hook {
        file: CACHE,
        function: None,
        anchor: "for (uint32_t jj = 0; jj < n_kv; ++jj)",
        line: "prev = prev || (!alibi && !swa && qgemv::fill_mask(cells, seq_id, seq_pos_min[seq_id], \
               rows, data + idst, n_kv, mask_keep, mask_drop, idxs));",
    },
];

/// Whether the function that fills the mask is ggml 1.0's, but for comments and spacing. [`MASK`]
/// keeps most cells from that function's loop, so it would ignore any rule that was added there.
pub fn knows_mask_rules(source: &str) -> bool {
    let Some((before, after)) = source.split_once(MASK[1].anchor) else {
        return false;
    };
    let start = before.rsplit("\nstatic").next().unwrap_or_default();
    let end = after.split("\n}").next().unwrap_or_default();
    let function = ["static", start, MASK[1].anchor, end].concat();
    let code = function.lines().flat_map(|line| line.split("//").next());
    let mut hasher = FnvHasher::default();
    (code.flat_map(str::split_whitespace)).for_each(|word| hasher.write(word.as_bytes()));
    hasher.finish() == 0x3bb8_2098_5552_b8ba
}

impl Hook {
    /// Puts the hook among a file's `lines`, or says why it has no place there.
    pub fn insert(&self, lines: &mut Vec<Vec<u8>>) -> Result<(), String> {
        let texts = Vec::from_iter(lines.iter().map(|line| String::from_utf8_lossy(line)));
        let mut is_within = self.function.is_none();
        let mut found = Vec::new();
        for (at, text) in texts.iter().enumerate() {
            // In ggml's style a definition's first and last lines are the only ones not indented.
            if let Some(function) = self.function
                && text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '}')
            {
                is_within = text.contains(function) && !text.trim_end().ends_with(';');
            }
            if is_within && text.contains(self.anchor) && !text.trim_start().starts_with("//") {
                found.push(at);
            }
        }
        let Self { file, anchor, .. } = self;
        let place = (self.function).map_or(String::new(), |name| format!(" in {name})"));
        match found[..] {
            [at] => lines.insert(at, laid_out_as(&texts[at], self.line).into()),
            [] => return Err(format!("{file} has no `{anchor}`{place}")),
            _ => return Err(format!("{file} has `{anchor}` more than once{place}")),
        }
        Ok(())
    }
}

/// `text` with the indentation and the line ending of `model`.
fn laid_out_as(model: &str, text: &str) -> String {
    let indentation = &model[..model.len() - model.trim_start().len()];
    let ending = &model[model.trim_end_matches(['\r', '\n']).len()..];
    format!("{indentation}{text}{ending}")
}
