//! A device that only a build can drive: a stub's, and a real Vulkan one.

use assert_cmd::Command;

use super::stub::Stub;
use super::{measured, outcomes, statuses};
use crate::outputs::assert_says;
use crate::support::{Workspace, exits, qgemv, rows};

fn on(stub: &Stub, line: &str) -> Command {
    let mut command = qgemv(&Vec::from_iter(line.split(' ')));
    command.args(["--ggml", stub.folder()]);
    command.env("STUB_LOG", stub.file("log"));
    command
}

const SHAPE: &str = "shape 256x1024 --type q8_0 --device vulkan";

#[test]
fn a_model_is_measured_with_each_product_behind_the_one_before() {
    let (stub, folder) = (
        Stub::new("0.1").with_device(&[]),
        Workspace::with_model("q8_0"),
    );
    let (list, _) = exits(&mut on(&stub, "list devices"), 0);
    assert_says(&list, &["vulkan:0 a stub Stub0 1"]);

    let model = folder.path("m.gguf");
    let line = format!("token {} --batch 1,3 --device Vulkan0", model.display());
    let run = measured(&mut on(&stub, &line), 0);
    assert_eq!(statuses(&run, "ggml"), ["ok"; 2]);
    assert!(!stub.events("waited").is_empty() && stub.events("beside").is_empty());
    assert_eq!(run["device"]["kind"], "ggml");
    assert_eq!(run["roofs"][0]["basis"], "lower_bound");

    let (summary, _) = exits(&mut on(&stub, SHAPE), 0);
    assert_says(&summary, &["GB/s, a lower bound", "cache assumed to be"]);
    let check = "check --type q8_0 --case first --device vulkan";
    exits(&mut on(&stub, check), 0);
    let (report, _) = exits(on(&stub, check).env("STUB_FAULT", "overrun"), 1);
    assert_says(&report, &["wrote outside y", "--device vulkan:0"]);
}

#[test]
fn metal_is_found_by_the_names_that_it_has_on_a_mac() {
    let stub = Stub::new("0.1");
    let rename = "-Dggml_backend_vk_reg=ggml_backend_metal_reg";
    stub.link("device.c", "libggml-metal.0.dylib", &[rename]);
    assert_says(&exits(&mut on(&stub, "list devices"), 0).0, &["metal:0"]);
    let run = measured(&mut on(&stub, &SHAPE.replace("vulkan", "MTL0")), 0);
    assert_eq!(statuses(&run, "ggml"), ["ok"]);
}

#[test]
fn a_given_roof_counts_unless_the_device_beats_it() {
    let stub = Stub::new("0.1").with_device(&[]);
    let run = measured(on(&stub, SHAPE).args(["--roof", "5000"]), 0);
    assert_eq!(run["roofs"][0]["basis"], "given");
    assert_eq!(rows(&run)[0]["roof_gbps"], 5000.0);
    let run = measured(&mut on(&stub, "roof --device vulkan --roof 0.0001"), 0);
    assert_eq!(run["roofs"][0]["basis"], "lower_bound");
    assert_says(&run["warnings"].to_string(), &["is not used"]);
}

#[test]
fn each_way_to_have_no_device_gives_its_cause() {
    let stub = Stub::new("0.1").with_device(&[]);
    let refuses = |command: &mut Command, cause| assert_says(&exits(command, 2).1, &[cause]);
    let device = |name| on(&stub, &SHAPE.replace("vulkan", name));
    refuses(&mut device("vulkan:1"), "no device vulkan:1: it has 1");
    refuses(&mut device("ROCm0"), "-DGGML_HIP=ON");
    refuses(&mut device("sycl"), "it has cpu, vulkan");
    refuses(device("cpu").arg("--roof=9"), "--roof is not for");
    refuses(device("vulkan").arg("--triton"), "need a CUDA device");
    refuses(&mut qgemv(&["roof", "--device=vulkan"]), "--ggml DIR");
    let no_driver = [("STUB_NO_DRIVER", "1")];
    refuses(device("vulkan").envs(no_driver), "its driver is missing");

    let run = measured(device("vulkan").env("STUB_FAULT", "lost"), 1);
    let (status, note) = outcomes(&run, "ggml")[0];
    assert!(status == "failed" && note.contains("device lost"), "{note}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_missing_vulkan_loader_is_named() {
    let stub = Stub::new("1");
    stub.compile("cpu.c", "loader", &["-Wl,-soname,libvulkan.so.99"]);
    let loader = stub.file("loader").display().to_string();
    let stub = stub.with_device(&["-Wl,--no-as-needed", &loader]);
    let (_, errors) = exits(&mut on(&stub, SHAPE), 2);
    assert_says(&errors, &["install Vulkan's loader"]);
}

/// With lavapipe, set `GGML_VK_VISIBLE_DEVICES=0` too. It then takes some minutes.
#[test]
#[ignore = "needs a Vulkan device, and a build of llama.cpp for it in QGEMV_GGML_VULKAN"]
fn stock_llama_cpp_passes_the_check_through_vulkan() {
    let build = std::env::var("QGEMV_GGML_VULKAN").unwrap();
    let mut check = qgemv(&["check", "--quick", "--device", "vulkan", "--ggml", &build]);
    assert_says(&exits(&mut check, 0).0, &["ggml ok", "ggml-fused ok"]);
}
