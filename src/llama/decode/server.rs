//! Uses the model as llama-server does: several sequences come and go in one unified cache.
//!
//! A use is one way in which a server treats a sequence. In each use one sequence, the probe, decodes the
//! tokens that the CPU reference decoded alone in a fresh cache, so that reference and its control apply.
//! The others have other tokens, and the probe is so short that reading any of their cells would show.

use anyhow::{Result, ensure};

use super::batch::Token;
use super::context::Context;
use super::failure;
use super::model::Model;
use super::params::CacheLayout;
use crate::llama::decode::protocol::{CHECKED_TOKENS, KvRows, Served};

/// As many sequences as llama-server has by default.
const LAYOUT: CacheLayout = CacheLayout {
    cells: 512,
    sequences: 4,
    unified: true,
    draft: 1,
};

/// The sequence ids. In a batch the probe stands between two others, and so is neither first nor last.
const BEFORE: usize = 0;
const PROBE: usize = 1;
const AFTER: usize = 2;
const LONG: usize = 3;

/// The prompt length of `LONG`. It pushes the other sequences past the first 256 cells, so that a
/// sequence's list of cells is shorter than the part of the cache that is in use.
const LONG_PROMPT: usize = 256;

/// The answer to [`Request::Serve`](crate::llama::decode::protocol::Request::Serve).
pub fn serve(model: &Model) -> Result<(Served, Vec<Vec<f32>>)> {
    let kv_rows = kv_rows(model)?;
    let mut server = Server {
        context: Context::new(model, LAYOUT, false)?,
        lengths: [0; LAYOUT.sequences],
        logits: Vec::new(),
    };
    // A table of learned positions ends at the trained context length.
    let long = LONG_PROMPT.min(model.longest_text().max(CHECKED_TOKENS));
    for (sequence, length) in [(LONG, long), (BEFORE, 9), (AFTER, 5)] {
        server.step(&vec![sequence; length])?;
    }
    let (mut uses, mut logits) = (Vec::new(), Vec::new());
    let mut end = |server: &mut Server, name: &str| {
        uses.push(name.to_owned());
        logits.push(std::mem::take(&mut server.logits));
        server.remove(PROBE)
    };

    (0..CHECKED_TOKENS).try_for_each(|_| server.step(&[PROBE]))?;
    end(&mut server, "decoded alone while others are in the cache")?;

    (0..CHECKED_TOKENS).try_for_each(|_| server.step(&[BEFORE, PROBE, AFTER]))?;
    end(&mut server, "decoded in one batch with others")?;

    server.step(&[&[BEFORE][..], &[PROBE; CHECKED_TOKENS], &[AFTER]].concat())?;
    end(&mut server, "given as a prompt while others generate")?;

    // The probe's later cells now lie before its first one, and between those of another sequence.
    server.step(&[PROBE])?;
    server.remove(LONG)?;
    (1..CHECKED_TOKENS).try_for_each(|_| server.step(&[AFTER]).and(server.step(&[PROBE])))?;
    end(&mut server, "decoded alone after another has been removed")?;
    Ok((Served { uses, kv_rows }, logits))
}

struct Server<'a> {
    context: Context<'a>,
    /// The tokens that each sequence has in the cache.
    lengths: [usize; LAYOUT.sequences],
    /// The probe's logits in the current use.
    logits: Vec<f32>,
}

impl Server<'_> {
    /// Decodes one batch, which has the next token of each of `sequences`.
    fn step(&mut self, sequences: &[usize]) -> Result<()> {
        let model = self.context.model;
        let next = |(index, &sequence): (usize, &usize)| {
            self.lengths[sequence] += 1;
            Token {
                sequence: sequence as i32,
                wants_logits: sequence == PROBE || sequences.get(index + 1) != Some(&sequence),
                // Only the probe gets text 0, which is that of the reference's first sequence.
                ..model.token(self.lengths[sequence] - 1, sequence ^ PROBE)
            }
        };
        let tokens = Vec::from_iter(sequences.iter().enumerate().map(next));
        self.context.submit(&tokens)?;
        for index in (0..sequences.len()).filter(|&index| sequences[index] == PROBE) {
            self.logits.extend(self.context.logits_of(index)?);
        }
        Ok(())
    }

    fn remove(&mut self, sequence: usize) -> Result<()> {
        self.lengths[sequence] = 0;
        let why = || failure("llama.cpp cannot remove a sequence from its cache");
        ensure!(self.context.truncate(sequence, 0), why());
        Ok(())
    }
}

/// Reads from a server's graph whether attention is given a list of each sequence's cells.
fn kv_rows(model: &Model) -> Result<KvRows> {
    const KV_ROWS: usize = 5;
    let (mut attends, mut has_rows) = (false, false);
    Context::new(model, LAYOUT, true)?.watch(&mut |node, _| {
        if model.api.op(node) == b"FLASH_ATTN_EXT" {
            attends = true;
            has_rows |= node.source(KV_ROWS).is_some();
        }
        false
    })?;
    // SAFETY: the function is not called.
    let is_offered = unsafe { model.library.function::<fn()>("ggml_flash_attn_ext_rows") }.is_ok();
    Ok(match (has_rows, attends && is_offered) {
        (true, _) => KvRows::Reached,
        (false, true) => KvRows::Missed,
        (false, false) => KvRows::Absent,
    })
}
