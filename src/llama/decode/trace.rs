//! Times each step of a token in place: by CUPTI on a GPU, and by the eval callback on the CPU.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::time::Instant;

use anyhow::{Context as _, Result, bail, ensure};

use super::api::Api;
use super::context::Context;
use super::nodes::describe;
use crate::backend::cuda::cupti::{Call, Cupti, Execution};
use crate::backend::{Target, Unsupported};
use crate::llama::decode::graph::Graph;
use crate::llama::decode::protocol::{Launch, Steps, Trace};
use crate::llama::ggml::text;

/// Tokens to trace, from the middle of the generation, where attention takes its mean time.
const TOKENS: usize = 32;

/// Steps that run first and whose traces are discarded, enough for ggml to capture a CUDA graph.
const WARM_UP: usize = 3;

/// Decodes and traces the next step. Returns `None` if the step's records do not match its launches.
pub type Tracer = Box<dyn FnMut(&Context) -> Result<Option<Trace>>>;

pub fn tracer(target: Target) -> Result<Tracer> {
    Ok(match target {
        Target::Cpu { .. } => Box::new(|context| by_callback(context).map(Some)),
        Target::Ggml { .. } => bail!(Unsupported("only cuda and cpu can be traced".into())),
        Target::Cuda { .. } => {
            let cupti = Cupti::start().map_err(|why| Unsupported(format!("{why:#}")))?;
            let mut calls = Vec::new();
            Box::new(move |context| by_cupti(&cupti, &mut calls, context))
        }
    })
}

/// Traces part of a generation of `steps` steps, in a watched context.
pub fn trace(context: &Context, tracer: &mut Tracer, steps: usize) -> Result<Trace> {
    let traced = steps.min(TOKENS);
    let first = (steps - traced) / 2;
    let mut traces = Vec::new();
    for round in 0..WARM_UP + TOKENS.div_ceil(traced) {
        context.rewind()?;
        for step in 0..if round < WARM_UP { 1 } else { first + traced } {
            let trace = tracer(context)?;
            traces.extend(trace.filter(|_| round >= WARM_UP && step >= first));
        }
    }
    // The graph changes whenever the filled part of the cache passes a multiple of 256 cells.
    let alike =
        traces.chunk_by(|a, b| a.graph == b.graph && a.tokens[0].len() == b.tokens[0].len());
    let alike = alike.max_by_key(|alike| alike.len());
    let alike = alike.context("CUPTI's records of kernels do not match the calls that it saw")?;
    Ok(Trace {
        tokens: alike.iter().flat_map(|one| one.tokens.clone()).collect(),
        ..alike[alike.len() - 1].clone()
    })
}

fn by_callback(context: &Context) -> Result<Trace> {
    let api = context.model.api;
    let (mut nodes, mut steps, mut spans) = (Vec::new(), Vec::new(), Vec::new());
    let start = Instant::now();
    let mut end_step = |node: Option<usize>| {
        let previous = spans.last().map_or(0, |&[_, end]: &[u64; 2]| end);
        spans.push([previous, start.elapsed().as_nanos() as u64]);
        steps.push(node);
    };
    context.watch(&mut |tensor, computed| {
        if computed {
            end_step(Some(nodes.len() - 1));
        } else if api.computes(tensor) {
            if nodes.is_empty() {
                end_step(None);
            }
            nodes.push(std::ptr::from_ref(tensor));
            // Stopping after the norm would keep it from being fused with the MUL by its weights.
            return api.op(tensor) != b"RMS_NORM";
        }
        false
    })?;
    end_step(None);
    // SAFETY: a context keeps its graph until it decodes again.
    let nodes = nodes
        .into_iter()
        .map(|node| context.model.node(unsafe { &*node }));
    Ok(Trace {
        graph: Graph {
            nodes: nodes.collect(),
        },
        steps: Steps::Nodes(steps),
        tokens: vec![spans],
    })
}

/// Traces one step on a GPU. A step that replays a CUDA graph makes no launch calls, so `calls` keeps
/// those of the last step that made any. Returns `None` if the kernels that ran do not match `calls`.
fn by_cupti(cupti: &Cupti, calls: &mut Vec<Call>, context: &Context) -> Result<Option<Trace>> {
    cupti.take()?;
    let graph = describe(context)?;
    let (new_calls, executions) = cupti.take()?;
    ensure!(!executions.is_empty(), "CUPTI recorded no kernel");
    if !new_calls.is_empty() {
        *calls = new_calls;
    }
    let grids = executions.iter().map(|execution| execution.grid);
    if !grids.eq(calls.iter().map(|call| call.grid)) {
        return Ok(None);
    }
    let launch = |(call, execution): (&Call, &Execution)| Launch {
        kernel: short_name(context.model.api, &execution.name),
        addresses: call.words.iter().copied().filter(is_address).collect(),
    };
    let origin = executions.iter().map(|execution| execution.start).min();
    let span = |execution: &Execution| {
        [execution.start, execution.end].map(|time| time.saturating_sub(origin.unwrap_or(0)))
    };
    Ok(Some(Trace {
        graph,
        steps: Steps::Launches(calls.iter().zip(&executions).map(launch).collect()),
        tokens: vec![executions.iter().map(span).collect()],
    }))
}

/// CUDA maps its memory above 4 GiB, and no processor has addresses of more than 57 bits.
fn is_address(word: &u64) -> bool {
    (1 << 32..1 << 57).contains(word) && word.is_multiple_of(4)
}

/// A kernel's name without its template arguments and parameters.
fn short_name(api: &Api, mangled: &CStr) -> String {
    // SAFETY: given no buffer, this returns null or a C string from `malloc`.
    let plain = unsafe {
        let plain = (api.__cxa_demangle)(mangled.as_ptr(), null_mut(), null_mut(), null_mut());
        let copy = text(plain);
        libc::free(plain.cast());
        copy
    };
    let plain = plain.unwrap_or_else(|| mangled.to_string_lossy().into());
    let plain = plain.replace("(anonymous namespace)::", "");
    let name = plain.split(['<', '(']).next().unwrap_or_default();
    name.trim_start_matches("void ").to_owned()
}
