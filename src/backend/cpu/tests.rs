//! Every rung on every instruction set, through the device, against the f64 product.

use fastrand::Rng;

use super::ladder::Rung;
use super::layout::Layout;
use super::*;
use crate::backend::cold::HOST_GAP;
use crate::quant::{FORMATS, Format, Q4_0, Q8_0};
use crate::step::{ExpertUse, Product};
use crate::support::normal;

/// The rungs that compute: all but `read`.
const RUNGS: std::ops::Range<usize> = 0..LADDER.len() - 1;

fn job(products: Vec<Product>) -> Job {
    Job::cold(products, Clock::Host)
}

fn outputs(cpu: &Cpu, job: &Job, assignments: &[Assignment], x: &[f32]) -> Vec<Vec<Vec<f32>>> {
    let output = |workload: Result<Box<dyn Workload>>| {
        let mut workload = workload.unwrap();
        assert_eq!(workload.set_passes(2).unwrap(), 2);
        workload.load(x).unwrap();
        workload.compute().unwrap();
        let output = workload.output().unwrap();
        assert_eq!(output.overrun, None);
        output.y
    };
    cpu.prepare(job, assignments)
        .into_iter()
        .map(output)
        .collect()
}

/// Checks each element of y, allowing for f32 rounding and, if `rounds` is set, for rounding x to int8.
fn assert_product(product: &Product, x: &[f32], rounds: bool, y: &[f32], what: &str) {
    let largest = f64::from(x.iter().fold(0.0f32, |largest, x| largest.max(x.abs())));
    let x_error = if rounds { largest / 254.0 } else { 0.0 };
    let shape = product.shape;
    let mut weights = vec![0.0; shape.cols];
    assert_eq!(y.len(), shape.y_len());
    for (index, &got) in y.iter().enumerate() {
        shape.format.decode(product.row(index), &mut weights);
        let (mut wanted, mut bound) = (0.0, 0.0);
        for (&weight, &x) in weights.iter().zip(&x[shape.x_start(index / shape.rows)..]) {
            let (weight, x) = (f64::from(weight), f64::from(x));
            wanted += weight * x;
            bound += weight.abs() * (4e-6 * x.abs() + x_error);
        }
        let error = (f64::from(got) - wanted).abs();
        assert!(
            error <= bound,
            "{what}, {shape:?}, row {index}: {got}, not {wanted}"
        );
    }
}

/// Checks every rung. An `exact` x loses nothing as int8.
fn check(cpu: &Cpu, product: &Product, x: &[f32], exact: bool) {
    let rungs = match product.shape.batch {
        1 => RUNGS,
        _ => RUNGS.end - 2..RUNGS.end,
    };
    let assignments: Vec<_> = rungs.map(|rung| vec![rung]).collect();
    let ys = outputs(cpu, &job(vec![product.clone()]), &assignments, x);
    for (rung, y) in assignments.iter().map(|own| own[0]).zip(ys) {
        let rounds = !exact && cpu.supports(rung, product.shape).unwrap() == Precision::Int8;
        assert_product(product, x, rounds, &y[0], &format!("{:?}", LADDER[rung]));
    }
}

/// An x that is exact in int8: integers with a ±127 in every 32, times a power of two that changes
/// every 256 columns.
fn exact_x(rng: &mut Rng, shape: Shape) -> Vec<f32> {
    let value = |index: usize| {
        let col = index % shape.cols;
        let integer = if col.is_multiple_of(32) {
            [-127, 127][rng.usize(..2)]
        } else {
            rng.i32(-127..=127)
        };
        integer as f32 / (16 << (col / 256 % 3)) as f32
    };
    (0..shape.x_len()).map(value).collect()
}

fn random_shapes(cpu: &Cpu, format: &'static Format, rng: &mut Rng) {
    for (rows, blocks) in [
        (1, 1),
        (3, 3),
        (33, 9),
        (rng.usize(34..150), rng.usize(1..40)),
    ] {
        let experts = ExpertUse {
            stored: 5,
            used: 3,
            own_x: rng.bool(),
            routed: true,
        };
        let experts = (rows % 3 == 0).then_some(experts);
        // Make the rows of float types end with a partial vector.
        let cols = blocks
            * if format.block_len == 1 {
                33
            } else {
                format.block_len
            };
        let shape = Shape {
            experts,
            ..Shape::dense(format, rows, cols)
        };
        let product = Product::generated(shape, rng.u64(..));
        check(cpu, &product, &exact_x(rng, shape), true);
        let x: Vec<_> = (0..shape.x_len()).map(|_| normal(rng)).collect();
        check(cpu, &product, &x, false);
        if rows <= 33 {
            let batch = product.in_batch(rng.usize(2..=8), rng.u64(..));
            check(cpu, &batch, &exact_x(rng, batch.shape), true);
        }
    }
}

/// Checks blocks of one repeated byte, which have the largest codes and sub-scales (including q8_0's
/// -128) and subnormal scales. With an x of one sign, they overflow any sum that can overflow.
fn extremes(cpu: &Cpu, format: &'static Format) {
    let mut blocks = format.generate(6 * format.block_bytes, 1);
    let mut decoded = vec![0.0; format.block_len];
    let bytes = [0x00, 0x01, 0x7f, 0x80, 0xff];
    for (block, byte) in blocks.chunks_exact_mut(format.block_bytes).zip(bytes) {
        for index in 0..block.len() {
            let old = std::mem::replace(&mut block[index], byte);
            format.decode(block, &mut decoded);
            let summable = |w: &f32| *w == 0.0 || (1e-20..1e20).contains(&w.abs());
            if !decoded.iter().all(summable) {
                block[index] = old;
            }
        }
    }
    let rows = blocks.chunks_exact(format.block_bytes);
    let weights: Vec<u8> = rows
        .flat_map(|block| block.repeat(768 / format.block_len))
        .collect();
    let product = Product::new(Shape::dense(format, 6, 768), weights.into(), 0);
    for value in [0.0, 2100.0, -1.0] {
        check(cpu, &product, &[value; 768], true);
    }
}

fn check_isa(isa: Isa) {
    assert!(Isa::best() >= isa, "this processor has no {isa}");
    let cpu = Cpu::new(2, isa).unwrap();
    let mut rng = Rng::with_seed(6);
    for format in FORMATS {
        random_shapes(&cpu, format, &mut rng);
        extremes(&cpu, format);
    }
    for (scale, quant) in [(0x0001u16, 127), (0x3c00, -128i8)] {
        let block = [&scale.to_le_bytes()[..], &[quant as u8; 32]].concat();
        let product = Product::new(Shape::dense(&Q8_0, 1, 96), block.repeat(3).into(), 0);
        check(&cpu, &product, &[1.0; 96], true);
        check(&cpu, &product, &[-1.0; 96], true);
    }
    for (name, reader) in rungs::read::readers(isa) {
        let mut bytes = [0; 1500];
        assert!(!reader(&bytes));
        for index in 0..bytes.len() {
            bytes[index] = 1;
            assert!(reader(&bytes), "{name} leaves out byte {index}");
            bytes[index] = 0;
        }
    }
}

#[test]
fn portable_rungs_match_the_reference() {
    check_isa(Isa::Portable);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn avx2_rungs_match_the_reference() {
    check_isa(Isa::Avx2);
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs AVX-512 VNNI"]
fn avx512_rungs_match_the_reference() {
    check_isa(Isa::Avx512);
}

#[test]
#[cfg(target_arch = "aarch64")]
fn neon_rungs_match_the_reference() {
    check_isa(Isa::Neon);
}

#[test]
#[cfg(target_arch = "aarch64")]
fn dotprod_rungs_match_the_reference() {
    check_isa(Isa::Dotprod);
}

#[test]
fn a_chain_of_mixed_rungs_feeds_each_y_to_the_next_product() {
    let cpu = Cpu::new(3, Isa::best()).unwrap();
    let shapes = [
        (&Q4_0, 96, 64),
        (&Q8_0, 160, 96),
        (&Q4_0, 64, 160),
        (&Q8_0, 2, 64),
    ];
    let products =
        shapes.map(|(format, rows, cols)| Product::generated(Shape::dense(format, rows, cols), 2));
    let job = Job {
        chained: true,
        ..job(products.to_vec())
    };
    let x = exact_x(&mut Rng::with_seed(3), products[2].shape);
    let assignments = [vec![4, 0, 4, 3], vec![1, 4, 2, 4]];
    for y in outputs(&cpu, &job, &assignments, &x) {
        for ((product, x), y) in products.iter().zip([&x].into_iter().chain(&y)).zip(&y) {
            assert_product(product, x, true, y, "chain");
        }
    }
}

#[test]
fn every_cold_pass_has_a_copy_of_its_own() {
    let cpu = Cpu::new(1, Isa::best()).unwrap();
    let product = Product::generated(Shape::dense(&Q4_0, 3, 32), 0);
    let products = std::slice::from_ref(&product);
    let image = Image::new(&cpu.machine, products, &[Some(Layout::ROWS)]).unwrap();
    assert_eq!(image.multiply(2).unwrap(), 2);
    assert_eq!(image.multiply(5).unwrap(), 5);
    for copy in 1..5 {
        assert_eq!(image.bytes()[image.place(0, copy)], product.weights[..]);
        assert!(image.place(0, copy).start >= image.place(0, copy - 1).end + HOST_GAP);
    }
}

#[test]
fn a_rung_asks_for_room_for_a_second_layout_only_if_it_has_one() {
    let cpu = Cpu::new(1, Isa::best()).unwrap();
    for (kernel, rung) in LADDER.iter().enumerate() {
        let mut routines = FORMATS.iter().filter_map(|f| rung.routine(Isa::best(), f));
        let has_one = routines.any(|routine| routine.layout.is_repacked());
        assert_eq!(cpu.repacks(kernel), has_one, "{rung:?}");
    }
}

#[test]
fn read_writes_nothing() {
    let cpu = Cpu::new(2, Isa::best()).unwrap();
    let job = job(vec![Product::generated(Shape::dense(&Q8_0, 5, 96), 0)]);
    assert_eq!(LADDER[RUNGS.end], Rung::Read);
    let y = &outputs(&cpu, &job, &[vec![RUNGS.end]], &[1.0; 96])[0][0];
    assert!(y.iter().all(|y| y.to_bits() == crate::backend::POISON));
}

#[test]
fn no_room_is_unsupported() {
    let more_than_all = system::Memory::now().unwrap().total + 1;
    let grown =
        pages::Pages::with_capacity(more_than_all).and_then(|mut pages| pages.grow(more_than_all));
    assert!(grown.unwrap_err().is::<Unsupported>());
}
