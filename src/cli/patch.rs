//! `qgemv patch`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use super::{Status, Ui};
use crate::backend::cuda::{Sweep, UserKernels, top_rungs};
use crate::quant::Types;

/// Print a diff that makes llama.cpp decode on CUDA with qgemv's fastest kernels, or with yours
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  qgemv patch llama.cpp | tee qgemv.diff | git -C llama.cpp apply
  git -C llama.cpp apply -R < qgemv.diff      takes it out again
  qgemv patch llama.cpp --cu mine.cu -D WARPS=8 > mine.diff

Then build llama.cpp as usual. GGML_CUDA_QGEMV=0 turns the patch off at run time.")]
pub struct Args {
    /// llama.cpp's source tree, which is only read
    #[arg(value_name = "LLAMA_CPP_DIR")]
    tree: PathBuf,
    /// Put your own kernel there in place of qgemv's
    #[arg(long, value_name = "FILE.cu")]
    cu: Option<PathBuf>,
    /// Define a macro in the --cu kernel; repeatable
    #[arg(short = 'D', value_name = "NAME=VALUE", requires = "cu")]
    define: Vec<Sweep>,
}

pub(super) fn run(args: Args, ui: &Ui) -> Result<Status> {
    let kernels = match &args.cu {
        Some(path) => UserKernels::from_file(path, &args.define, &Types::default())?.sources,
        None => top_rungs().into(),
    };
    ensure!(
        args.cu.is_none() || kernels.len() == 1,
        "a patch holds one kernel, so give each -D one value"
    );
    if let Some(role) = &kernels[0].kernel.role {
        bail!("a patch takes your kernel only for products, and this one is for {role}");
    }
    ui.print(crate::llama::patch::diff(&args.tree, &kernels)?)?;
    if args.cu.is_some() {
        ui.tell(
            "Your kernel was not compiled or checked; `qgemv check --cu` does that. The diff also has qgemv's attention, delta net and operations on vectors. To measure your kernel alone, run with \
             GGML_CUDA_QGEMV_WITHOUT=attention,state,vectors",
        );
    }
    Ok(Status::Fine)
}
