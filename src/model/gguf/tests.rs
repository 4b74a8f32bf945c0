use std::io::Write;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tempfile::NamedTempFile;

use super::*;
use crate::quant::{FORMATS, Types};

/// Up to five tensors of any format and rank.
fn tensors() -> impl Strategy<Value = Vec<Planned>> {
    let dims = prop::collection::vec(1..4usize, 1..=4);
    let tensor = ("\\PC{0,20}", select(FORMATS), dims).prop_map(|(name, format, mut dims)| {
        dims[0] *= format.block_len;
        Planned::new(name, dims, format)
    });
    prop::collection::vec(tensor, 0..6)
}

/// Bytes that tell a tensor from its neighbours, and from padding.
fn contents(tensor: &Planned) -> Vec<u8> {
    vec![1 + tensor.type_id as u8 + tensor.name.len() as u8; tensor.bytes]
}

fn encode(title: &str, tensors: &[Planned]) -> Vec<u8> {
    let (mut file, metadata) = (Vec::new(), [("title", Value::text(title))]);
    let fill = |tensor: &Planned, out: &mut dyn Write| Ok(out.write_all(&contents(tensor))?);
    write(&mut file, &metadata, tensors, fill).unwrap();
    file
}

fn read(bytes: &[u8]) -> anyhow::Result<Header> {
    let mut file = NamedTempFile::new()?;
    file.write_all(bytes)?;
    Header::read(file.path(), &Types::default())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn what_is_written_is_read_back(title in "\\PC{0,40}", tensors in tensors()) {
        let file = encode(&title, &tensors);
        let header = read(&file).unwrap();
        prop_assert_eq!(header.metadata.text("title").unwrap(), Some(title));
        prop_assert_eq!(header.tensors.len(), tensors.len());
        for (info, tensor) in header.tensors.iter().zip(&tensors) {
            prop_assert_eq!((&info.name, info.type_id), (&tensor.name, tensor.type_id));
            prop_assert!(info.dims.iter().map(|&dim| dim as usize).eq(tensor.dims.clone()));
            prop_assert_eq!(&file[info.extent.clone()], contents(tensor));
        }
    }

    #[test]
    fn a_truncated_file_is_called_so(tensors in tensors(), cut: Index) {
        let file = encode("", &tensors);
        let header = read(&file).unwrap();
        let end = header.tensors.last().map_or(24, |last| last.extent.end);
        let error = read(&file[..MAGIC.len() + cut.index(end - MAGIC.len())]).err().unwrap();
        prop_assert!(format!("{error:#}").contains("cut short"), "{error:#}");
    }

    #[test]
    fn a_damaged_file_is_refused_or_stays_in_bounds(tensors in tensors(), damage: [(Index, u8); 2]) {
        let mut file = encode("title", &tensors);
        let header_bytes = file.len().min(200);
        damage.iter().for_each(|(at, byte)| file[at.index(header_bytes)] = *byte);
        if let Ok(header) = read(&file) {
            _ = header.metadata.text("title");
            prop_assert!(header.tensors.iter().all(|info| info.extent.end <= file.len()));
        }
    }
}
