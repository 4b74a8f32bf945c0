//! A build's decoders and quantizers, served from a child that loads only its libggml-base.

use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use serde::{Deserialize, Serialize};

use super::Build;
use super::ggml::{Libraries, TypeTable};
use crate::backend::Target;
use crate::quant::foreign::{BuildCodec, Codec, TypeEntry};
use crate::worker::{Answer, Blobs, Service, Worker};

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered with the build's identity and its table of types.
    List,
    /// `Decode` and `Quantize` come with a blob of input, and are answered with a blob of output.
    Decode {
        id: u32,
    },
    Quantize {
        id: u32,
        cols: usize,
    },
}

pub struct CodecService {
    identity: String,
    types: TypeTable,
}

impl Service for CodecService {
    const NAME: &str = "codec";
    /// The build's folder.
    type Setup = PathBuf;
    type Request = Request;

    fn open(folder: PathBuf) -> Result<Self> {
        let (base, path) = Libraries::base(&folder)?;
        Ok(Self {
            identity: format!("{path:?} {:?}", path.metadata()?.modified()?),
            types: TypeTable::read(base)?,
        })
    }

    fn answer(&mut self, request: Request, input: Blobs) -> Result<Answer> {
        match request {
            Request::List => Answer::of((&self.identity, Vec::from_iter(self.types.entries()))),
            Request::Decode { id } => Answer::with(((), vec![self.types.decode(id, &input[0])?])),
            Request::Quantize { id, cols } => {
                let weights = bytemuck::pod_collect_to_vec(&input[0]);
                Answer::with(((), vec![self.types.quantize(id, cols, &weights)?]))
            }
        }
    }
}

/// The codec of a build, and its table of types.
pub fn open(Build { label, folder, .. }: Build) -> Result<(BuildCodec, Vec<TypeEntry>)> {
    let worker = || Worker::new(folder.clone(), Target::Cpu { threads: 1 });
    // Most runs need only the list, so this worker ends at once. Another starts if it is needed.
    let (identity, entries) = worker()?.ask(&Request::List)?;
    let build = BuildCodec {
        label,
        identity,
        codec: Box::new(Remote(Mutex::new(worker()?))),
        failure: OnceLock::new(),
    };
    Ok((build, entries))
}

struct Remote(Mutex<Worker<'static, CodecService>>);

impl Remote {
    fn call(&self, request: Request, input: &[u8], output: &mut [u8]) -> Result<()> {
        let worker = self.0.lock().expect("no holder of the lock panics");
        let ((), blobs) = worker.call(&request, &[input], worker.timeouts.opening())?;
        ensure!(blobs[0].len() == output.len(), "the build has changed");
        output.copy_from_slice(&blobs[0]);
        Ok(())
    }
}

impl Codec for Remote {
    fn decode(&self, id: u32, blocks: &[u8], weights: &mut [f32]) -> Result<()> {
        self.call(Request::Decode { id }, blocks, cast_slice_mut(weights))
    }

    fn quantize(&self, id: u32, cols: usize, weights: &[f32], blocks: &mut [u8]) -> Result<()> {
        self.call(Request::Quantize { id, cols }, cast_slice(weights), blocks)
    }
}
