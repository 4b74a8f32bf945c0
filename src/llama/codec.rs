//! A build's decoders and quantizers, served from a child that loads only its libggml-base.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::backend::Target;
use crate::llama::ggml::{Libraries, TypeTable};
use crate::quant::foreign::{BuildCodec, Codec, TypeEntry};
use crate::worker::{Parent, Process, Timeouts};

/// Each comes with its input, and is answered with its output.
#[derive(Serialize, Deserialize)]
enum Request {
    Decode { id: u32 },
    Quantize { id: u32, cols: usize },
}

struct Remote {
    folder: PathBuf,
    timeouts: Timeouts,
    /// Started when it is needed, and again after a fault.
    process: Mutex<Option<Process>>,
}

/// The codec of the build in `folder`, and its table of types.
pub fn open(label: &str, folder: &Path) -> Result<(BuildCodec, Vec<TypeEntry>)> {
    let remote = Remote {
        folder: folder.to_owned(),
        timeouts: Timeouts::from_env(Target::Cpu { threads: 1 })?,
        process: Mutex::default(),
    };
    let (_, (identity, types)) = remote.start()?;
    let build = BuildCodec {
        label: label.to_owned(),
        identity,
        codec: Box::new(remote),
        failure: Default::default(),
    };
    Ok((build, types))
}

impl Remote {
    fn start(&self) -> Result<(Process, (String, Vec<TypeEntry>))> {
        let mut process = Process::start(&["--codec"]).context("cannot start a worker")?;
        let (found, _) = process.call(&self.folder.as_os_str(), &[], self.timeouts.opening())?;
        Ok((process, found))
    }

    fn call(&self, request: &Request, input: &[u8]) -> Result<Vec<u8>> {
        let mut kept = self.process.lock().expect("no holder of the lock panics");
        let mut process = match kept.take() {
            Some(process) => process,
            None => self.start()?.0,
        };
        let ((), mut output) = process.call(request, &[input], self.timeouts.opening())?;
        *kept = Some(process);
        output.pop().context("the worker sent nothing")
    }
}

impl Codec for Remote {
    fn decode(&self, id: u32, blocks: &[u8], weights: &mut [f32]) -> Result<()> {
        let decoded = self.call(&Request::Decode { id }, blocks)?;
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(weights);
        ensure!(decoded.len() == bytes.len(), "the build has changed");
        bytes.copy_from_slice(&decoded);
        Ok(())
    }

    fn quantize(&self, id: u32, cols: usize, weights: &[f32], blocks: &mut [u8]) -> Result<()> {
        let made = self.call(
            &Request::Quantize { id, cols },
            bytemuck::cast_slice(weights),
        )?;
        ensure!(made.len() == blocks.len(), "the build has changed");
        blocks.copy_from_slice(&made);
        Ok(())
    }
}

/// The child's side: serves the parent until it goes away.
pub fn serve_codec() -> Result<()> {
    let parent = Parent::connect()?;
    let Some((folder, _)) = parent.receive::<std::ffi::OsString>()? else {
        return Ok(());
    };
    let open = || -> Result<_> {
        let (base, path) = Libraries::base(folder.as_ref())?;
        let identity = format!("{path:?} {:?}", path.metadata()?.modified()?);
        Ok((identity, TypeTable::read(base)?))
    };
    let (identity, types) = match open() {
        Ok(opened) => opened,
        Err(error) => return Ok(parent.reply::<()>(Err(error))?),
    };
    parent.reply(Ok((identity, Vec::from_iter(types.listed()))))?;
    while let Some((request, input)) = parent.receive()? {
        let input = input.concat();
        match request {
            Request::Decode { id } => parent.reply_with_blob(types.decode(id, &input)),
            Request::Quantize { id, cols } => {
                let weights = bytemuck::pod_collect_to_vec(&input);
                parent.reply_with_blob(types.quantize(id, cols, &weights))
            }
        }?;
    }
    Ok(())
}
