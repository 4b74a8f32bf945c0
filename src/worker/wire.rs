//! Messages on a stream: a JSON value, and any number of byte strings beside it.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Byte strings sent raw beside the JSON: weights, and floats whose NaNs JSON would lose.
pub type Blobs = Vec<Vec<u8>>;

pub fn floats(blobs: &Blobs) -> Vec<Vec<f32>> {
    Vec::from_iter(blobs.iter().map(|blob| bytemuck::pod_collect_to_vec(blob)))
}

pub fn send(
    mut to: impl Write,
    value: &impl Serialize,
    blobs: &[impl AsRef<[u8]>],
) -> io::Result<()> {
    let lengths: Vec<usize> = blobs.iter().map(|blob| blob.as_ref().len()).collect();
    let json = serde_json::to_vec(&(value, lengths))?;
    to.write_all(&[&(json.len() as u64).to_le_bytes(), &json[..]].concat())?;
    blobs
        .iter()
        .try_for_each(|blob| to.write_all(blob.as_ref()))
}

pub fn receive<T: DeserializeOwned>(mut from: impl Read) -> io::Result<(T, Blobs)> {
    let mut length = [0; 8];
    from.read_exact(&mut length)?;
    let json = take(&mut from, u64::from_le_bytes(length) as usize)?;
    let (value, lengths): (T, Vec<usize>) = serde_json::from_slice(&json)?;
    let blobs = lengths.into_iter().map(|length| take(&mut from, length));
    Ok((value, blobs.collect::<io::Result<_>>()?))
}

fn take(from: impl Read, length: usize) -> io::Result<Vec<u8>> {
    // A child with corrupted memory may claim any length, so cap the allocation.
    let mut bytes = Vec::with_capacity(length.min(1 << 30));
    if from.take(length as u64).read_to_end(&mut bytes)? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_arrives_whole_or_not_at_all() {
        let mut stream = Vec::new();
        send(&mut stream, &"load", &[vec![0xff; 4], vec![]]).unwrap();
        let (value, blobs) = receive::<String>(&stream[..]).unwrap();
        assert_eq!((&*value, blobs), ("load", vec![vec![0xff; 4], vec![]]));
        for cut in 0..stream.len() {
            assert!(receive::<String>(&stream[..cut]).is_err());
        }
    }

    #[test]
    fn an_absurd_length_is_an_error() {
        assert!(receive::<String>(&[0xff; 8][..]).is_err());
    }
}
