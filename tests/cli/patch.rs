//! `qgemv patch`, on a tree that has only the lines which it looks for. `.ci/patch` has the real one.

use std::fs;
use std::process::Command;

use crate::support::Workspace;

const BACK_END: &str = "tree/ggml/src/ggml-cuda/ggml-cuda.cu";
const FOLDER: &str = "tree/ggml/src/ggml-cuda/qgemv";

const HOOKED: &str = "#include \"ggml-cuda/common.cuh\"
static size_t ggml_backend_cuda_buffer_type_get_alignment(buft) {
    return 128;
}
ggml_backend_cuda_context::~ggml_backend_cuda_context() {
    if (copy_event != nullptr) {}
}
static void * ggml_backend_cuda_comm_init(backends, n_backends) {
    auto * ret = new ggml_backend_cuda_comm_context;
}
static void ggml_cuda_graph_evaluate_and_capture(cuda_ctx, cgraph) {
    int prev_i = 0;
        if (i >= chunk_end) {}
        int n = ggml_cuda_try_fuse(cuda_ctx, cgraph, i);
}
static void ggml_backend_cuda_graph_optimize(backend, cgraph, params) {
    static bool enable_graph_optimization;
}";

const SCHEDULER: &str = "#include \"ggml-impl.h\"
static void ggml_backend_sched_copy_input(sched, split, input) {
    if (input->flags & GGML_TENSOR_FLAG_INPUT) {}
}";

const VERSION: &str = "tree/ggml/CMakeLists.txt";
const DECLARING: &str = "tree/ggml/src/ggml-impl.h";

const TREE: [(&str, &str); 10] = [
    ("tree/ggml/src/ggml-backend.cpp", SCHEDULER),
    (BACK_END, HOOKED),
    (VERSION, "set(GGML_VERSION_MAJOR 1)\n"),
    (
        "tree/ggml/src/ggml-cuda/CMakeLists.txt",
        "target_compile_options(ggml-cuda PRIVATE)\n",
    ),
    ("tree/ggml/include/ggml.h", ""),
    ("tree/ggml/include/ggml-backend.h", ""),
    ("tree/ggml/include/ggml-cuda.h", ""),
    ("tree/ggml/src/ggml-backend-impl.h", ""),
    ("tree/ggml/src/ggml-cuda/common.cuh", ""),
    ("tree/ggml/src/ggml-cuda/graph.cuh", ""),
];

/// A text that has every name which the added code uses, as it is that code.
fn all_names() -> String {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/llama")).unwrap();
    folder
        .map(|file| fs::read_to_string(file.unwrap().path()).unwrap())
        .collect()
}

const MINE: &str = "// qgemv-interface: 1\n// qgemv-types: q8_0\n";

fn with_tree(line_ending: &str) -> Workspace {
    let workspace = Workspace::new();
    for (path, text) in TREE {
        fs::create_dir_all(workspace.path(path).parent().unwrap()).unwrap();
        workspace.write(path, text.replace('\n', line_ending));
    }
    workspace.write(DECLARING, all_names());
    workspace
}

fn git_apply(workspace: &Workspace, flags: &[&str]) {
    let mut git = Command::new("git");
    git.arg("apply").args(flags).arg("../the.diff");
    let output = git.current_dir(workspace.path("tree")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

fn patch(workspace: &Workspace, line: &str) {
    workspace.write("the.diff", workspace.succeeds(line).0);
    assert!(!workspace.path(FOLDER).exists(), "it only reads the tree");
    git_apply(workspace, &[]);
}

fn added(workspace: &Workspace, name: &str) -> String {
    String::from_utf8(workspace.read(&format!("{FOLDER}/{name}"))).unwrap()
}

#[test]
fn the_diff_applies_and_reverts_with_either_line_ending() {
    for ending in ["\n", "\r\n"] {
        let workspace = with_tree(ending);
        let before = workspace.read(BACK_END);
        patch(&workspace, "patch tree");
        let hooked = String::from_utf8(workspace.read(BACK_END)).unwrap();
        let hook = format!("\n        if (qgemv_pass.compute(i)) continue;{ending}        int n");
        assert!(
            hooked.contains(&hook) && !hooked.contains("256"),
            "{hooked}"
        );
        assert_eq!(
            added(&workspace, "parts/ring.cuh"),
            include_str!("../../kernels/parts/ring.cuh")
        );
        assert!(added(&workspace, "instances/q4_K_q6_K.cu").contains("QGEMV_TYPES 12, 14"));
        assert!(added(&workspace, "instances/batch_q4_K.cu").contains("QGEMV_BATCH 1"));
        assert!(added(&workspace, "instances/pair_q4_K.cu").contains("28-pair.cu"));
        assert!(added(&workspace, "instances/batch_iq2_xs.cu").contains("QGEMV_BATCH 1"));
        for absent in [
            "01-naive.cu",
            "instances/tq2_0.cu",
            "instances/batch_f32.cu",
            "instances/pair_f16.cu",
            "instances/parts_q4_K_q6_K.cu",
        ] {
            assert!(!workspace.path(FOLDER).join(absent).exists());
        }

        workspace.refuses("patch tree", "is patched already");
        git_apply(&workspace, &["-R"]);
        assert_eq!(workspace.read(BACK_END), before);
        workspace.succeeds("patch tree");
    }
}

#[test]
fn libllama_is_mended_only_where_it_has_the_fault() {
    let graph = "tree/src/llama-graph.cpp";
    let test = "    if (use_rows != (attn_mask.rows != nullptr)) {}\n";
    for (body, is_faulty) in [(test, true), ("    return true;\n", false)] {
        let workspace = with_tree("\n");
        fs::create_dir(workspace.path("tree/src")).unwrap();
        workspace.write(graph, format!("bool can_reuse_attn_mask() {{\n{body}}}\n"));
        patch(&workspace, "patch tree");
        let after = String::from_utf8(workspace.read(graph)).unwrap();
        assert_eq!(after.contains("can_reuse_kq_mask"), is_faulty, "{after}");
    }
}

#[test]
fn a_mask_with_other_rules_is_left_to_libllama() {
    let (workspace, cache) = (with_tree("\n"), "tree/src/llama-kv-cache.cpp");
    let text = "#include \"llama-impl.h\"\nstatic void fill() {\n    \
        for (uint32_t jj = 0; jj < n_kv; ++jj) hide(jj);\n}\n";
    fs::create_dir(workspace.path("tree/src")).unwrap();
    workspace.write(cache, text);
    patch(&workspace, "patch tree");
    assert_eq!(workspace.read(cache), text.as_bytes());
}

#[test]
fn a_tree_that_does_not_fit_is_refused_with_all_that_it_lacks() {
    let workspace = with_tree("\n");
    workspace.refuses("patch tree/ggml", "is not llama.cpp's source");
    let moved =
        HOOKED.replace("    int prev_i = 0;\n", "") + "\nvoid other() {\n    int prev_i = 0;\n}";
    workspace.write(BACK_END, moved + "\n#include \"ggml-cuda/common.cuh\"");
    workspace.write(
        DECLARING,
        all_names().replace("yarn_corr_dims", "yarn_ramp"),
    );
    for cause in [
        "has no `int prev_i = 0;` in ggml_cuda_graph_evaluate_and_capture()",
        "common.cuh\"` more than once",
        "ggml's headers have no `ggml_rope_yarn_corr_dims`",
    ] {
        workspace.refuses("patch tree", cause);
    }
}

#[test]
fn only_one_major_version_of_ggml_is_patched() {
    let workspace = with_tree("\n");
    for (text, cause) in [
        ("set(GGML_VERSION_MAJOR 0)", "CHANGELOG.md"),
        ("set(GGML_VERSION_MAJOR 2)", "has ggml 2.x"),
        ("set(GGML_VERSION_MAJOR 10)", "has ggml 10.x"),
        ("project(ggml)", "cannot tell which ggml"),
    ] {
        workspace.write(VERSION, text);
        workspace.refuses("patch tree", cause);
    }
}

#[test]
fn a_tree_inside_another_repository_is_patched() {
    let workspace = with_tree("\n");
    let mut git = Command::new("git");
    assert!(
        git.args(["init", "-q"])
            .arg(workspace.path(""))
            .status()
            .unwrap()
            .success()
    );
    patch(&workspace, "patch tree");
    assert!(added(&workspace, "llama/config.h").contains("QGEMV_TITLE"));
    workspace.refuses("patch tree", "is patched already");
}

#[test]
fn bytes_that_are_not_utf_8_stay_as_they_are_beside_a_hook() {
    let workspace = with_tree("\n");
    let before = [b"// J\xfcrgen\rwas here\n", HOOKED.as_bytes()].concat();
    workspace.write(BACK_END, &before);
    let diff = workspace.command("patch tree").output().unwrap();
    workspace.write("the.diff", diff.stdout);
    git_apply(&workspace, &[]);
    assert!(
        workspace
            .read(BACK_END)
            .starts_with(b"// J\xfcrgen\rwas here\n#include \"ggml-cuda/qgemv")
    );
    git_apply(&workspace, &["-R"]);
    assert_eq!(workspace.read(BACK_END), before);
}

#[test]
fn a_user_s_kernel_brings_its_headers_and_macros() {
    let workspace = with_tree("\n");
    fs::create_dir(workspace.path("parts")).unwrap();
    let text = format!("\u{feff}{MINE}#include \"./parts//own.cuh\"").replace('\n', "\r\n");
    workspace.write("mine.cu", text);
    workspace.write("parts/own.cuh", "// old Mac\r#include \"ptx.cuh\"\r");
    workspace.write("parts/ptx.cuh", "// an edited copy\n");
    patch(&workspace, "patch tree --cu mine.cu -D WARPS=8");
    assert!(added(&workspace, "user/qgemv-kernel.cu").starts_with(MINE));
    assert_eq!(
        added(&workspace, "user/parts/ptx.cuh"),
        "// an edited copy\n"
    );
    assert_eq!(
        added(&workspace, "parts/ptx.cuh"),
        include_str!("../../kernels/parts/ptx.cuh")
    );
    assert!(added(&workspace, "parts/ptx_async.cuh").contains("griddepcontrol"));
    assert!(added(&workspace, "instances/q8_0.cu").contains("#define WARPS 8\n"));
    let config = added(&workspace, "llama/config.h");
    assert!(
        config.contains("QGEMV_FUSIONS \"\"\n")
            && config.contains("(X) X(q8_0) X(attend_wide64_")
            && config.contains("X(delta128_f32) X(vectors0_f32)\n")
    );
}

#[test]
fn tensors_are_aligned_as_a_user_s_kernel_is_promised() {
    for (features, is_raised) in [("int8", true), ("batch", false)] {
        let workspace = with_tree("\n");
        workspace.write("mine.cu", format!("{MINE}// qgemv-features: {features}\n"));
        patch(&workspace, "patch tree --cu mine.cu");
        let hooked = String::from_utf8(workspace.read(BACK_END)).unwrap();
        assert_eq!(hooked.contains("return 256;"), is_raised, "{hooked}");
    }
}

#[test]
fn a_kernel_that_cannot_go_in_is_refused() {
    let workspace = with_tree("\n");
    workspace.write("mine.cu", MINE);
    workspace.refuses("patch tree --cu mine.cu -D A=1,2", "one value");
    workspace.write("mine.cu", format!("{MINE}// qgemv-features: planar\n"));
    workspace.refuses("patch tree --cu mine.cu", "repacked weights");
    workspace.write("tree/mine.cu", format!("{MINE}#include \"../mine.cu\"\n"));
    workspace.refuses("patch tree --cu tree/mine.cu", "\"../mine.cu\"");
}
