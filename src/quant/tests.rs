use statrs::statistics::Statistics;

use super::*;

// Hashes of what ggml gives for `noise`, with each NaN set to 0, and of the `gguf` Python package's
// `quants.quantize` of `noise` as signed thousandths.
const DECODED: [(&Format, u64); 29] = [
    (&Q4_0, 0x07ce_42e5_06ae_c053),
    (&Q4_1, 0x007f_276f_a4ec_82ca),
    (&Q5_0, 0x24fa_d2bc_7ace_5104),
    (&Q5_1, 0x79ea_8f5d_e1ab_ecbf),
    (&Q8_0, 0xb217_10fd_cce1_0db9),
    (&Q2_K, 0x7867_2e97_7a16_c1a6),
    (&Q3_K, 0x311a_3cec_59d7_5b56),
    (&Q4_K, 0x3273_1f29_ca33_3dd4),
    (&Q5_K, 0x0a04_5733_74e4_f3f3),
    (&Q6_K, 0x6e53_2242_faf8_2276),
    (&IQ4_NL, 0x862c_9818_0456_4d25),
    (&IQ4_XS, 0xd494_24d0_2531_f92c),
    (&MXFP4, 0xf4c3_cd09_86b9_72ca),
    (&F16, 0x4cbc_d4ff_9183_74f7),
    (&BF16, 0xc5c9_3bfb_7048_07d8),
    (&F32, 0x47d2_282a_c956_1005),
    (&IQ1_S, 0x429f_c772_fa26_2cc1),
    (&IQ1_M, 0x13d1_f699_395c_c2d5),
    (&IQ2_XXS, 0xd104_488a_04ed_9617),
    (&IQ2_XS, 0x7a50_ab6a_ea9d_b4ee),
    (&IQ2_S, 0xa888_f292_bbd4_5083),
    (&IQ3_XXS, 0x69ba_9390_0002_163d),
    (&IQ3_S, 0x0a65_0799_1632_cb6c),
    (&TQ1_0, 0x27e1_4acf_444b_7f28),
    (&TQ2_0, 0x9c09_75a9_8b65_5071),
    (&NVFP4, 0x5a93_9e97_14b2_df79),
    (&Q1_0, 0xbfad_bf6a_b4b6_36a5),
    (&Q2_0, 0xb2a9_33d8_3878_a746),
    (&F8_E4M3, 0xf125_e112_8546_2236),
];
const QUANTIZED: [(&Format, u64); 4] = [
    (&Q4_0, 0xdbf2_cca3_65bc_603e),
    (&Q8_0, 0x2e55_156e_0a00_22f2),
    (&F16, 0x0a6f_6220_0bca_ce4f),
    (&BF16, 0x50a5_9710_b7aa_dae1),
];
const WEIGHTS: usize = 32768;

fn noise(bytes: usize) -> Vec<u8> {
    let mut state = 1u32;
    let next = |_| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 24) as u8
    };
    (0..bytes).map(next).collect()
}

fn fnv1a(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

fn decoded(format: &Format, blocks: &[u8]) -> Vec<f32> {
    let mut weights = vec![f32::NAN; blocks.len() / format.block_bytes * format.block_len];
    format.decode(blocks, &mut weights);
    weights
}

fn quantized(format: &'static Format, weights: &[f32]) -> Vec<u8> {
    format
        .convert(&F32, bytemuck::cast_slice(weights), 32)
        .unwrap()
}

fn hash_without_nans(mut weights: Vec<f32>) -> u64 {
    let nans = weights.iter_mut().filter(|weight| weight.is_nan());
    nans.for_each(|weight| *weight = 0.0);
    fnv1a(bytemuck::cast_slice(&weights))
}

#[test]
fn decoders_give_the_known_weights() {
    assert_eq!(DECODED.map(|(format, _)| format), FORMATS);
    for (format, hash) in DECODED {
        let weights = decoded(format, &noise(format.row_bytes(WEIGHTS)));
        assert_eq!(hash_without_nans(weights), hash, "{format:?}");
    }
}

/// On enough blocks to meet every entry of each codebook.
#[test]
#[ignore = "needs the libggml-base.so of ggml 1.0 or later in QGEMV_GGML_BASE"]
fn decoders_equal_ggml_s() {
    type Decode = unsafe extern "C" fn(*const u8, *mut f32, i64);
    let path = std::env::var("QGEMV_GGML_BASE").expect("QGEMV_GGML_BASE names libggml-base.so");
    // SAFETY: loading ggml runs nothing of note.
    let base = unsafe { libloading::Library::new(path) }.unwrap();
    for format in FORMATS
        .iter()
        .filter(|format| ![&F16, &BF16, &F32].contains(format))
    {
        let mut theirs = vec![0.0; 1 << 19];
        let blocks = noise(format.row_bytes(theirs.len()));
        let name = format!("dequantize_row_{}", format.name);
        // SAFETY: the type is that of ggml-quants.h, and the buffers hold that many weights.
        unsafe {
            let decode = base.get::<Decode>(name.as_bytes()).unwrap();
            decode(blocks.as_ptr(), theirs.as_mut_ptr(), theirs.len() as i64);
        }
        let [ours, theirs] = [decoded(format, &blocks), theirs].map(hash_without_nans);
        assert_eq!(ours, theirs, "{format:?}");
    }
}

#[test]
fn quantizers_equal_the_gguf_package() {
    let thousandths = |byte| f32::from(byte as i8) / 1000.0;
    let weights: Vec<_> = noise(WEIGHTS).into_iter().map(thousandths).collect();
    for (format, hash) in QUANTIZED {
        assert_eq!(fnv1a(&quantized(format, &weights)), hash, "{format:?}");
    }
}

#[test]
fn zeros_of_either_sign_quantize_as_in_ggml() {
    for zeros in [[0.0; 32], [-0.0; 32]] {
        assert_eq!(quantized(&Q8_0, &zeros), [0; 34]);
        assert_eq!(
            quantized(&Q4_0, &zeros),
            [&[0, 0x80][..], &[0x88; 16]].concat()
        );
    }
}

#[test]
fn ties_break_as_in_ggml() {
    let mut weights = [0.0; 32];
    weights[..4].copy_from_slice(&[127.0, -127.0, 2.5, -2.5]);
    assert_eq!(
        decoded(&Q8_0, &quantized(&Q8_0, &weights))[..4],
        [127.0, -127.0, 3.0, -3.0]
    );
    assert_eq!(half_at(&quantized(&Q4_0, &weights)), 127.0 / -8.0);
}

#[test]
fn quantizing_hides_no_infinity_or_nan() {
    for (format, _) in QUANTIZED {
        for bad in [f32::NAN, f32::INFINITY] {
            let mut weights = [0.5; 32];
            weights[7] = bad;
            assert!(
                !decoded(format, &quantized(format, &weights))[7].is_finite(),
                "{format:?}"
            );
        }
    }
}

#[test]
fn generated_weights_look_trained() {
    for format in FORMATS {
        let weights = decoded(format, &format.generate(format.row_bytes(1 << 21), 1));
        let weights = || weights.iter().map(|w| f64::from(w / format.spread()));
        let (mean, spread) = (weights().mean(), weights().quadratic_mean());
        assert!(mean.abs() < 0.02, "{format:?} has mean {mean}");
        assert!((0.8..1.25).contains(&spread), "{format:?}: {spread}");
    }
}

#[test]
fn generated_blocks_hold_every_value() {
    for format in FORMATS.iter().filter(|format| format.block_len > 1) {
        let blocks = format.generate(format.block_bytes << 17, 1);
        let mut seen = vec![[false; 256]; format.block_bytes];
        for block in blocks.chunks(format.block_bytes) {
            seen.iter_mut()
                .zip(block)
                .for_each(|(seen, &byte)| seen[usize::from(byte)] = true);
        }
        // The exponents of the scales are held near the size of trained weights.
        let narrow = seen.iter().filter(|seen| seen.contains(&false)).count();
        let scales = if *format == &NVFP4 { 4 } else { 2 };
        assert!((1..=scales).contains(&narrow), "{format:?}");
    }
}

#[test]
fn a_borrowed_type_has_every_code_at_some_spread() {
    use super::foreign::{BuildCodec, Codec, TypeEntry};

    /// A build whose own type is f8_e4m3.
    struct Borrowed;
    impl Codec for Borrowed {
        fn decode(&self, _: u32, blocks: &[u8], weights: &mut [f32]) -> Result<()> {
            F8_E4M3.decode(blocks, weights);
            Ok(())
        }
        fn quantize(&self, _: u32, cols: usize, weights: &[f32], to: &mut [u8]) -> Result<()> {
            to.copy_from_slice(&F8_E4M3.convert(&F32, bytemuck::cast_slice(weights), cols)?);
            Ok(())
        }
    }
    let build = Box::leak(Box::new(BuildCodec {
        label: String::new(),
        identity: String::new(),
        codec: Box::new(Borrowed),
        failure: Default::default(),
    }));
    let entry = TypeEntry {
        id: 99,
        name: "mine".into(),
        ..F8_E4M3.entry()
    };
    let (format, mut seen) = (entry.to_format(Some(build)).unwrap(), [false; 256]);
    for power in -19..=13 {
        let mut codes = vec![0; 64 * 256];
        format.fill(&mut codes, 2_f32.powi(power), 0);
        codes
            .iter()
            .for_each(|&code| seen[usize::from(code)] = true);
    }
    assert_eq!(seen.iter().filter(|&&is_seen| is_seen).count(), 254);
}
