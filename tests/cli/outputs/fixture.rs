//! Saved runs with invented times, so that every aggregate has a known answer.

use std::path::Path;

use serde_json::{Value, json};

const ROOF: f64 = 3000.0;

/// A name that a page, a spreadsheet and a terminal would each act on.
const HOSTILE: &str =
    "=1|</script><img src=x onerror=\"window.pwned=1\">'&amp;\u{1b}[2J\u{9b}\u{202e}\u{ffff}\n";

pub struct Saved(pub Value);

impl Saved {
    /// A run of `model` on a GPU, with these `(name, origin)` kernels and no rows yet.
    pub fn new(kernels: &[(&str, &str)]) -> Self {
        let kernel = |&(name, origin): &(&str, &str)| {
            let fuses = name == "grouped" || name.ends_with("-fused");
            json!({"name": name, "about": format!("The idea of {name}"), "origin": origin, "fuses": fuses})
        };
        let reader = json!({"name": "16-byte loads", "gbps": ROOF, "gbps_low": 2990.0, "gbps_high": 3010.0, "samples_gbps": [ROOF]});
        Self(json!({
            "schema": 1, "version": "0.1.0", "command": "model", "started": 1_700_000_000,
            "model": {"name": "toy", "weights": "generated", "token_bytes": 100_000_000, "unsized_tensors": 0},
            "device": {
                "kind": "cuda", "name": "Test GPU", "arch": "sm_90", "units": 132, "cache_bytes": 50 << 20,
                "memory_bytes": 80_u64 << 30, "pin_gbps": 3200.0, "driver": "580.1", "compiler": "NVRTC 13.0",
            },
            "settings": {"seed": 1, "clock": "event", "sample_us": 500.0, "tensors": [], "layers": null, "requantized": []},
            "peers": [], "kernels": kernels.iter().map(kernel).collect::<Vec<_>>(),
            "roofs": [{"threads": null, "read_gbps": ROOF, "copy_gbps": 2800.0, "readers": [reader]}],
            "conditions": [], "probes": [], "warnings": [], "interrupted": false, "rows": [],
        }))
    }

    /// Adds a cold q4_0 row of `mb` megabytes that took `us`, and returns it for changes.
    pub fn timed(&mut self, tensor: &str, mb: u64, kernel: &str, us: f64) -> &mut Value {
        let parts: Vec<_> = tensor.split('.').collect();
        let (layer, role) = match parts[..] {
            ["blk", layer, role] => (layer.parse::<u32>().ok(), role),
            _ => (None, tensor),
        };
        let (height, width) = if tensor == "token" {
            (0, 0)
        } else {
            (mb * 400, 4096)
        };
        let rows = self.0["rows"].as_array_mut().unwrap();
        rows.push(json!({
            "tensor": tensor, "layer": layer, "role": role, "type": "q4_0", "rows": height, "cols": width,
            "experts": 1, "bytes": mb * 1_000_000, "kernel": kernel, "cache": "cold", "threads": null,
            "status": "ok", "note": "", "us": us, "us_low": us * 0.999, "us_high": us * 1.001, "roof_gbps": ROOF,
            "read_us": mb as f64 * 1e3 / ROOF + 1.7, "nmse": 1.25e-14, "passes": 8, "samples_us": [us],
        }));
        rows.last_mut().unwrap()
    }

    /// Adds a row that is `wrong`, `failed` or `skipped`.
    pub fn untimed(&mut self, tensor: &str, mb: u64, kernel: &str, status: &str, note: &str) {
        let row = self.timed(tensor, mb, kernel, 1.0);
        set(row, json!({"status": status, "note": note, "us": null}));
    }

    pub fn save(&self, path: &Path) {
        std::fs::write(path, self.0.to_string()).unwrap();
    }

    /// A 70B model's shapes under 16 kernels, cold and hot, with all that a run can hold.
    pub fn full(layers: u32) -> Self {
        let rungs = "naive warp smem-x soa split2 split4 soa-smem fast-unpack padded dp4a ring pipeline prefetch overlap";
        let mut kernels: Vec<_> = rungs.split(' ').map(|name| (name, "ladder")).collect();
        kernels.extend([("mine", "user"), ("ggml", "ggml")]);
        let efficiency = [
            0.05, 0.07, 0.19, 0.08, 0.1, 0.11, 0.21, 0.22, 0.5, 0.74, 0.8, 0.88, 0.9, 0.97, 0.6,
            0.7,
        ];
        let extra = [
            ("best", "best"),
            ("grouped", "ladder"),
            ("ggml-fused", "ggml"),
        ];
        let mut saved = Self::new(&[&kernels[..], &extra].concat());
        let roles = [
            ("attn_q", 38),
            ("attn_k", 5),
            ("attn_v", 5),
            ("attn_output", 38),
            ("ffn_gate", 132),
            ("ffn_up", 132),
            ("ffn_down", 133),
        ];
        let tensors = (0..layers)
            .flat_map(|layer| roles.map(|(role, mb)| (format!("blk.{layer}.{role}"), mb)));
        let tensors: Vec<_> = tensors.chain([("output".into(), 591)]).collect();
        let token_mb: u64 = tensors.iter().map(|(_, mb)| mb).sum();
        let mut rng = fastrand::Rng::with_seed(1);
        for ((kernel, _), efficiency) in kernels.iter().zip(efficiency) {
            let mut token_us = 0.0;
            for (tensor, mb) in &tensors {
                let us = (*mb as f64 * 1e3 / ROOF / efficiency + 1.6) * (1.0 + 0.03 * rng.f64());
                token_us += us;
                saved.timed(tensor, *mb, kernel, us * 0.8)["cache"] = json!("hot");
                let limit = if *mb < 50 {
                    "latency"
                } else if efficiency > 0.85 {
                    "memory"
                } else {
                    "compute"
                };
                let details = json!({
                    "nmse": 3e-5 * (1.0 + rng.f64()),
                    "resources": {"registers": 40, "spill_bytes": 0, "shared_bytes": 0, "occupancy": 0.5},
                    "diagnosis": {"limit": limit, "evidence": format!("it takes {us:.1} us"), "advice": "try the next rung"},
                    "energy": {"watts": 500.0, "idle_watts": 100.0, "millijoules": us * 0.5},
                });
                set(saved.timed(tensor, *mb, kernel, us), details);
            }
            saved.timed("token", token_mb, kernel, token_us);
        }
        for ((kernel, _), efficiency) in extra.iter().zip([0.92, 0.95, 0.71]) {
            saved.timed(
                "token",
                token_mb,
                kernel,
                token_mb as f64 * 1e3 / ROOF / efficiency,
            );
        }
        let latency = |power: i32| {
            json!([
                2f64.powi(power),
                33.0 + 240.0 * f64::from(power > 17) + 400.0 * f64::from(power > 25)
            ])
        };
        saved.0["model"]["token_bytes"] = json!(token_mb * 1_000_000);
        saved.0["peers"] = json!([{"label": "ggml", "version": "0.26.0", "commit": "0a1b2c3", "features": [], "cuda_graphs": true, "warnings": []}]);
        saved.0["probes"] = json!([{
            "name": "latency", "title": "Latency by footprint", "x_label": "footprint, bytes", "y_label": "latency, cycles",
            "log_x": true, "series": [{"name": "pointer chase", "points": (12..30).map(latency).collect::<Vec<_>>()}],
            "findings": [{"name": "L2 latency", "value": 273.0, "unit": "cycles"}], "note": null,
        }]);
        saved
    }

    /// A run in which every text that could come from a file is hostile.
    pub fn hostile() -> Self {
        let mut saved = Self::new(&[(HOSTILE, "user")]);
        let names = json!({"layer": 0, "type": HOSTILE, "note": HOSTILE});
        set(saved.timed(HOSTILE, 30, HOSTILE, 20.0), names.clone());
        set(saved.timed("token", 30, HOSTILE, 20.0), names);
        saved.untimed(HOSTILE, 30, "", "skipped", HOSTILE);
        saved.0["model"]["name"] = json!(HOSTILE);
        saved.0["device"]["name"] = json!(HOSTILE);
        saved.0["warnings"] = json!([HOSTILE]);
        saved.0["probes"] = json!([{
            "name": "../up", "title": HOSTILE, "x_label": HOSTILE, "y_label": HOSTILE, "log_x": false,
            "series": [{"name": HOSTILE, "points": [[0.0, 1.0]]}], "findings": [], "note": HOSTILE,
        }]);
        saved
    }
}

/// Overwrites some fields of an object.
pub fn set(object: &mut Value, fields: Value) {
    for (key, value) in fields.as_object().unwrap() {
        object[key] = value.clone();
    }
}
