//! Tests of the run layer on a device with virtual time, whose kernels have the classic faults.

use std::time::Duration;

use anyhow::{Result, bail};

use super::{Bench, Filter, Plan, Setup, check, measure_on};
use crate::backend::{
    Backend, Device, Job, Lineup, Output, POISON, Precision, Stream, Target, Timed, Unsupported,
    Workload,
};
use crate::matrix::{Product, Shape};
use crate::model::Model;
use crate::observer::Silent;
use crate::quant::{Q4_0, Q8_0};
use crate::record::{Clock, DeviceInfo, DeviceKind, Kernel, Origin, Row, Run};
use crate::verify::Reference;
use crate::verify::cases::cases;

const ROOF_GBPS: f64 = 1000.0;

const KERNELS: [&str; 13] = [
    "half-roof",
    "q4-only",
    "cached",
    "nan",
    "nothing",
    "last-row",
    "nibbles",
    "overrun",
    "decays",
    "early",
    "crashes",
    "starved",
    "read",
];

struct Fake {
    free_bytes: usize,
}

impl Backend for Fake {
    fn kernels(&self) -> Vec<Kernel> {
        let kernel = |name: &str| Kernel {
            name: name.to_owned(),
            about: String::new(),
            origin: if name == "read" {
                Origin::ReadOnly
            } else {
                Origin::Ladder
            },
            fuses: false,
        };
        KERNELS.map(kernel).into()
    }

    fn supports(&self, kernel: usize, shape: Shape) -> Result<Precision> {
        if KERNELS[kernel] == "q4-only" && shape.format != &Q4_0 {
            bail!(Unsupported("only for q4_0".into()));
        }
        Ok(Precision::Int8)
    }

    fn repacks(&self, kernel: usize) -> bool {
        KERNELS[kernel] == "half-roof"
    }

    fn prepare(&self, job: &Job, lineups: &[Lineup]) -> Vec<Result<Box<dyn Workload>>> {
        let prepare = |lineup: &Lineup| {
            Ok(Box::new(FakeWorkload {
                job: job.clone(),
                kernels: lineup.iter().map(|&kernel| KERNELS[kernel]).collect(),
                x: Vec::new(),
                passes: 1,
                runs_since_load: 0,
            }) as Box<dyn Workload>)
        };
        lineups.iter().map(prepare).collect()
    }
}

impl Device for Fake {
    fn info(&self) -> DeviceInfo {
        DeviceInfo {
            kind: DeviceKind::Cuda,
            name: "fake".into(),
            arch: String::new(),
            units: 1,
            cache_bytes: 1,
            memory_bytes: self.free_bytes,
            pin_gbps: None,
            driver: None,
            compiler: None,
        }
    }

    fn readers(&self, clock: Clock) -> Result<Vec<Stream>> {
        let mut slower = self.copier(clock)?;
        slower.bytes /= 2;
        Ok(vec![slower, self.copier(clock)?])
    }

    fn copier(&self, _: Clock) -> Result<Stream> {
        let (name, bytes) = ("stream".into(), ROOF_GBPS as usize * 1_000_000);
        let timed = Box::new(Milliseconds(1));
        Ok(Stream { name, bytes, timed })
    }

    fn evict(&self) -> Result<()> {
        Ok(())
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.free_bytes)
    }
}

/// One for each pass.
struct Milliseconds(usize);

impl Timed for Milliseconds {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        self.0 = wanted;
        Ok(wanted)
    }

    fn run(&mut self) -> Result<Duration> {
        Ok(Duration::from_millis(self.0 as u64))
    }
}

struct FakeWorkload {
    job: Job,
    kernels: Vec<&'static str>,
    x: Vec<f32>,
    passes: usize,
    runs_since_load: usize,
}

impl Timed for FakeWorkload {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        self.passes = wanted;
        Ok(wanted)
    }

    fn run(&mut self) -> Result<Duration> {
        self.runs_since_load += 1;
        let mut seconds = 0.0;
        for (&kernel, shape) in self.kernels.iter().zip(self.job.shapes()) {
            let share_of_roof = match kernel {
                "crashes" => bail!("illegal address"),
                "half-roof" | "starved" => 0.5,
                "q4-only" | "read" => 0.8,
                _ => 2.0,
            };
            seconds += shape.read_bytes() as f64 / (share_of_roof * ROOF_GBPS * 1e9);
        }
        Ok(Duration::from_secs_f64(seconds * self.passes as f64))
    }
}

impl Workload for FakeWorkload {
    fn load(&mut self, x: &[f32]) -> Result<()> {
        (self.x, self.runs_since_load) = (x.to_vec(), 0);
        Ok(())
    }

    fn output(&mut self) -> Result<Output> {
        let mut ys: Vec<Vec<f32>> = Vec::new();
        for (&kernel, product) in self.kernels.iter().zip(&self.job.products) {
            let previous = ys.last().filter(|_| self.job.chained && kernel != "early");
            let x = previous.unwrap_or(&self.x);
            let mut y = match kernel {
                "nibbles" => multiply(&with_nibbles_swapped(product), x),
                _ => multiply(product, x),
            };
            let last = y.len() - 1;
            match kernel {
                "nan" => y[last / 2] = f32::NAN,
                "nothing" => y.fill(f32::from_bits(POISON)),
                "last-row" => y[last] = f32::from_bits(POISON),
                "decays" if self.runs_since_load > 3 => y[0] += 1.0,
                _ => {}
            }
            ys.push(y);
        }
        let overrun = self.kernels.iter().position(|&kernel| kernel == "overrun");
        Ok(Output { y: ys, overrun })
    }

    fn idle_starts(&mut self) -> Result<f64> {
        Ok(if self.kernels[0] == "starved" {
            0.5
        } else {
            0.1
        })
    }
}

fn multiply(product: &Product, x: &[f32]) -> Vec<f32> {
    let reference = Reference::of(product, &[x]).remove(0);
    reference.y.iter().map(|row| row.value as f32).collect()
}

fn with_nibbles_swapped(product: &Product) -> Product {
    let mut bytes = product.weights.to_vec();
    for block in bytes.chunks_mut(product.shape.format.block_bytes) {
        block[2..]
            .iter_mut()
            .for_each(|byte| *byte = byte.rotate_left(4));
    }
    let weights = bytes.into();
    Product {
        weights,
        ..product.clone()
    }
}

fn bench(kernels: &[&str], free_bytes: usize) -> Bench {
    let kernels: Vec<String> = kernels.iter().map(|name| name.to_string()).collect();
    let setup = Setup {
        target: Target::Cuda {
            ordinal: 0,
            arch: None,
        },
        guests: Vec::new(),
        kernels: Filter::new(&kernels).unwrap(),
        clock: None,
    };
    Bench::new(Box::new(Fake { free_bytes }), Vec::new(), &setup).unwrap()
}

/// Measures three q4_0 tensors of 9,216 bytes and a q8_0 one of 8,704, then their token.
fn measure(kernels: &[&str], free_bytes: usize) -> Run {
    let mut model = Model::generated(&[(64, 256), (128, 128), (256, 64)], &[&Q4_0]).unwrap();
    model
        .tensors
        .extend(Model::generated(&[(32, 256)], &[&Q8_0]).unwrap().tensors);
    let plan = Plan {
        models: vec![model],
        each_tensor: true,
        token: true,
        ..Plan::default()
    };
    measure_on(&plan, [Ok(bench(kernels, free_bytes))], &Silent).unwrap()
}

fn rows<'a>(run: &'a Run, kernel: &'a str) -> impl Iterator<Item = &'a Row> {
    run.rows.iter().filter(move |row| row.kernel == kernel)
}

fn token<'a>(run: &'a Run, kernel: &'a str) -> &'a Row {
    rows(run, kernel).find(|row| row.is_token()).unwrap()
}

#[test]
fn wrong_kernels_are_caught_and_have_no_time() {
    let run = measure(&[], 1 << 30);
    for (kernel, status, note) in [
        ("nan", "wrong", "got NaN"),
        ("nothing", "wrong", "row 0: got nothing"),
        ("last-row", "wrong", "got nothing"),
        ("nibbles", "wrong", "row 0: got"),
        ("overrun", "wrong", "wrote outside y"),
        ("decays", "wrong", "row 0: got"),
        ("crashes", "failed", "illegal address"),
    ] {
        assert_eq!(rows(&run, kernel).count(), 5);
        for row in rows(&run, kernel) {
            assert_eq!(
                (row.outcome.status(), row.pct_roof()),
                (status, None),
                "{kernel}"
            );
            assert!(
                row.outcome.note().contains(note),
                "{kernel}: {}",
                row.outcome.note()
            );
        }
    }
    assert!(rows(&run, "half-roof").all(|row| row.timing().is_some()));
}

#[test]
fn rows_are_held_to_the_best_reader() {
    let run = measure(&["half-roof"], 1 << 30);
    assert_eq!(run.roofs[0].read_gbps, ROOF_GBPS);
    assert_eq!(run.rows.len(), 5);
    for row in &run.rows {
        assert!((row.pct_roof().unwrap() - 50.0).abs() < 0.01);
        let read_us = row.timing().unwrap().read_us.unwrap();
        assert!((row.roof_us().unwrap() / read_us - 0.8).abs() < 0.001);
    }
    assert!(run.warnings.is_empty());
}

#[test]
fn a_cold_row_above_the_roof_is_kept_as_it_is_with_a_warning() {
    let run = measure(&["cached"], 1 << 30);
    assert!((run.rows[0].pct_roof().unwrap() - 200.0).abs() < 0.1);
    assert!(run.rows[0].outcome.note().contains("faster than the roof"));
    assert_eq!(run.warnings.len(), 1);
}

#[test]
fn a_row_that_often_waited_for_the_host_says_so() {
    let run = measure(&["half-roof", "starved"], 1 << 30);
    assert!(rows(&run, "starved").all(|row| row.outcome.note() == "timed from an idle GPU"));
    assert!(rows(&run, "half-roof").all(|row| row.outcome.note().is_empty()));
    assert!(run.warnings[0].contains("ratios to them too high"));
}

#[test]
fn a_token_is_compared_over_what_all_support_and_best_takes_no_wrong_kernel() {
    let run = measure(&["half-roof", "q4-only", "nibbles"], 1 << 30);
    for kernel in ["half-roof", "q4-only", "best"] {
        assert_eq!(token(&run, kernel).bytes, Some(3 * 9216));
        assert_eq!(
            token(&run, kernel).outcome.note(),
            "76.1% of a token's bytes"
        );
    }
    assert!((token(&run, "best").pct_roof().unwrap() - 80.0).abs() < 0.01);
}

#[test]
fn each_requantized_model_s_replay_is_a_share_of_its_own_token() {
    let model = |format| Model::generated(&[(64, 256), (192, 256)], &[format]).unwrap();
    let plan = Plan {
        models: vec![model(&Q4_0), model(&Q8_0)],
        tensors: Filter::new(&["64x256".into()]).unwrap(),
        token: true,
        ..Plan::default()
    };
    let run = measure_on(&plan, [Ok(bench(&["half-roof"], 1 << 30))], &Silent).unwrap();
    let notes: Vec<_> = run.rows.iter().map(|row| row.outcome.note()).collect();
    assert_eq!(notes, ["25.0% of a token's bytes"; 2]);
}

#[test]
fn a_model_that_does_not_fit_is_replayed_in_part_and_says_so() {
    let run = measure(&["half-roof"], 45_000);
    let row = token(&run, "half-roof");
    assert_eq!(row.bytes, Some(2 * 9216));
    assert!(
        row.outcome
            .note()
            .contains("does not fit in memory: replayed up to 128x128")
    );
}

#[test]
fn a_kernel_that_does_not_repack_needs_room_for_the_model_once() {
    let run = measure(&["cached"], 45_000);
    assert_eq!(token(&run, "cached").bytes, Some(3 * 9216 + 8704));
}

#[test]
fn only_the_chain_shows_a_launch_that_reads_x_too_early() {
    let mut cases = cases(&Q4_0);
    cases.retain(|case| ["first", "one-hot-16", "chain"].contains(&case.name.as_str()));
    let verdicts = check::check(&bench(&["half-roof", "early"], 1 << 30), &cases, 0, &Silent);
    let faults = verdicts.iter().filter(|verdict| verdict.is_fatal());
    let faults: Vec<_> = faults
        .map(|fault| (&*fault.kernel.name, &*fault.case))
        .collect();
    assert_eq!((verdicts.len(), faults), (6, vec![("early", "chain")]));
}
