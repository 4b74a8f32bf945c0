//! Filling a context's cache, and taking it back to that depth after a generation.
//!
//! A deep cache takes long to compute and has gigabytes. So each build computes it once, into a
//! file in the parent process's memory, and each of its contexts reads that file once. After that
//! only what a generation overwrites is restored: sliding windows and recurrent states.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, ensure};
use memmap2::MmapMut;

use super::batch::Token;
use super::context::{Context, Filled};
use super::failure;
use super::vet::Vet;

/// Values of `llama_state_seq_flags`.
const WHOLE: u32 = 0;
const PARTIAL: u32 = 1;

impl Context<'_> {
    /// Gives each sequence a prompt of `depth` tokens, restored from the file `saved`. If that is empty,
    /// computes the prompt and saves it there first, and in a watched context vets the last batch.
    pub fn fill(&mut self, depth: usize, saved: &Path, vet: &mut Vet) -> Result<()> {
        self.filled = None;
        self.rewind()?;
        if depth == 0 {
            return Ok(());
        }
        let file = File::options().read(true).write(true).open(saved)?;
        let is_new = file.metadata()?.len() == 0;
        if is_new {
            let token = |position| Token {
                wants_logits: position + 1 == depth,
                ..self.model.token(position, 0)
            };
            let prompt = Vec::from_iter((0..depth).map(token));
            for batch in prompt.chunks(self.size(self.model.api.llama_n_batch)) {
                let is_last = batch[batch.len() - 1].wants_logits;
                let watcher = &mut |node: &_, computed| is_last && vet.watch(node, computed);
                self.watching(watcher, || self.submit(batch))?;
            }
            file.set_len(self.state_size(WHOLE) as u64)?;
        }
        // SAFETY: the file belongs to this build, which has one worker at a time.
        let mut whole = unsafe { MmapMut::map_mut(&file) }?;
        if is_new {
            self.save(&mut whole, WHOLE)?;
        }
        for sequence in usize::from(is_new)..self.layout.sequences {
            self.restore(&whole, sequence, WHOLE)?;
        }
        // If the cache has no partial state, older builds return the size of the whole state.
        let size = self.state_size(PARTIAL);
        let mut partial = Vec::new();
        if size < whole.len() || self.model.window() > 0 {
            partial.resize(size, 0);
            self.save(&mut partial, PARTIAL)?;
        }
        self.next.set(depth);
        self.filled = Some(Filled {
            depth,
            whole,
            partial,
        });
        Ok(())
    }

    /// Takes the cache back to where [`Self::fill`] left it, or empties it if it was never filled.
    pub fn rewind(&self) -> Result<()> {
        let Some(filled) = &self.filled else {
            // SAFETY: the memory lives as long as its context.
            unsafe { (self.model.api.llama_memory_clear)(self.memory, false) };
            self.next.set(0);
            return Ok(());
        };
        for sequence in 0..self.layout.sequences {
            if !filled.partial.is_empty() {
                self.restore(&filled.partial, sequence, PARTIAL)?;
            }
            if !self.truncate(sequence, filled.depth) {
                self.restore(&filled.whole, sequence, WHOLE)?;
            }
        }
        self.next.set(filled.depth);
        Ok(())
    }

    /// Rewinds, decodes one throwaway step, and rewinds again. A prompt is long enough to skip that step.
    pub fn warm_up(&self) -> Result<()> {
        self.rewind()?;
        self.generate(usize::from(!self.is_prompt()))?;
        self.rewind()
    }

    /// Cuts a sequence back to its first `length` tokens. Returns false if llama.cpp cannot.
    pub fn truncate(&self, sequence: usize, length: usize) -> bool {
        let (sequence, length) = (sequence as i32, length as i32);
        // SAFETY: the memory lives as long as its context.
        let agreed =
            unsafe { (self.model.api.llama_memory_seq_rm)(self.memory, sequence, length, -1) };
        agreed && self.last_position(sequence) == length - 1
    }

    fn state_size(&self, flags: u32) -> usize {
        // SAFETY: the context is live.
        unsafe { (self.model.api.llama_state_seq_get_size_ext)(self.raw, 0, flags) }
    }

    /// Saves the state of the first sequence into `state`.
    fn save(&self, state: &mut [u8], flags: u32) -> Result<()> {
        let get = self.model.api.llama_state_seq_get_data_ext;
        // SAFETY: the context is live, and llama.cpp writes no more than the length given.
        let saved = unsafe { get(self.raw, state.as_mut_ptr(), state.len(), 0, flags) };
        let is_whole = saved == state.len();
        ensure!(is_whole, failure("llama.cpp cannot save its cache"));
        Ok(())
    }

    fn restore(&self, state: &[u8], sequence: usize, flags: u32) -> Result<()> {
        let set = self.model.api.llama_state_seq_set_data_ext;
        // SAFETY: the context is live, and llama.cpp reads no more than the length given.
        let read = unsafe {
            set(
                self.raw,
                state.as_ptr(),
                state.len(),
                sequence as i32,
                flags,
            )
        };
        ensure!(read > 0, failure("llama.cpp cannot restore its cache"));
        Ok(())
    }
}
