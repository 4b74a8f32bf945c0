//! `qgemv patch`, on a tree that has only the lines which it looks for. `.ci/patch` has the real one.

use std::fs;
use std::process::Command;

use crate::support::Workspace;

const BACK_END: &str = "tree/ggml/src/ggml-cuda/ggml-cuda.cu";
const FOLDER: &str = "tree/ggml/src/ggml-cuda/qgemv";

const TREE: [(&str, &str); 5] = [
    (
        BACK_END,
        "// ggml-cuda/common.cuh
    return 128;
    if (copy_event != nullptr) {}
    int prev_i = 0;
        int n = ggml_cuda_try_fuse(cuda_ctx, cgraph, i);
    static bool enable_graph_optimization;",
    ),
    (
        "tree/ggml/src/ggml-cuda/CMakeLists.txt",
        "target_compile_options(ggml-cuda PRIVATE)\n",
    ),
    (
        "tree/ggml/include/ggml.h",
        "GGML_PREC_Q8 GGML_TENSOR_FLAG_COMPUTE",
    ),
    ("tree/ggml/src/ggml-impl.h", "ggml_node_get_use_count"),
    ("tree/ggml/src/ggml-backend-impl.h", "add_alloc_dep"),
];

const MINE: &str = "// qgemv-interface: 1\n// qgemv-types: q8_0\n";

fn with_tree(line_ending: &str) -> Workspace {
    let workspace = Workspace::new();
    for (path, text) in TREE {
        fs::create_dir_all(workspace.path(path).parent().unwrap()).unwrap();
        workspace.write(path, text.replace('\n', line_ending));
    }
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
        assert!(added(&workspace, "instances/batch_iq2_xs.cu").contains("QGEMV_BATCH 1"));
        for absent in [
            "01-naive.cu",
            "instances/tq2_0.cu",
            "instances/batch_f32.cu",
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
fn a_tree_that_does_not_fit_is_refused_with_all_that_it_lacks() {
    let workspace = with_tree("\n");
    workspace.refuses("patch tree/ggml", "is not llama.cpp's source");
    let twice = TREE[0].1.replace("prev_i", "other") + "\nggml-cuda/common.cuh";
    workspace.write(BACK_END, twice);
    workspace.write(TREE[4].0, "");
    for cause in [
        "ggml-cuda.cu has no `int prev_i = 0;`",
        "`ggml-cuda/common.cuh` more than once",
        "ggml-backend-impl.h has no `add_alloc_dep`",
    ] {
        workspace.refuses("patch tree", cause);
    }
}

#[test]
fn a_user_s_kernel_brings_its_headers_and_macros() {
    let workspace = with_tree("\n");
    fs::create_dir(workspace.path("parts")).unwrap();
    let text = format!("\u{feff}{MINE}#include \"parts/own.cuh\"").replace('\n', "\r\n");
    workspace.write("mine.cu", text);
    workspace.write("parts/own.cuh", "#include \"ptx.cuh\"\n");
    workspace.write("parts/ptx.cuh", "// an edited copy\n");
    patch(&workspace, "patch tree --cu mine.cu -D WARPS=8");
    assert!(added(&workspace, "user/qgemv-kernel.cu").starts_with(MINE));
    assert_eq!(
        added(&workspace, "user/parts/ptx.cuh"),
        "// an edited copy\n"
    );
    assert!(added(&workspace, "parts/ptx.cuh").contains("griddepcontrol"));
    assert!(added(&workspace, "instances/q8_0.cu").contains("#define WARPS 8\n"));
    let config = added(&workspace, "llama/config.h");
    assert!(config.contains("QGEMV_FUSIONS \"\"\n") && config.contains("(X) X(q8_0)\n"));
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
