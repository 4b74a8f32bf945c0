//! Divides a token's time among its GEMVs and the work between them.

use std::collections::HashSet;

use super::tie::{Work, tie};
use crate::llama::decode::graph::{Gemv, Graph};
use crate::llama::decode::protocol::{Steps, Trace};
use crate::model::Model;
use crate::record::{
    Cache, Conditions, Dimensions, Event, OperationTime, Outcome, Overhead, Profile, Row, Subject,
    TensorInfo, Timing,
};
use crate::stats::{self, median};
use crate::support::{distinct, grouped};

/// The most samples of a part. Each sample comes from a run of consecutive traced tokens.
const SAMPLES: usize = 8;

/// The clocks' resolution, and so the least time that a part is given.
const NANOSECOND_IN_US: f64 = 1e-3;

/// A part of a token's time, which becomes one row of the results.
struct Part {
    subject: Subject,
    type_name: String,
    bytes: u64,
    note: String,
    /// The part's time in each sample.
    us: Vec<f64>,
}

/// Divides the time of the row `token` into rows for its parts, which add up to that time.
pub fn divide(model: &Model, token: &Row, timing: &Timing, trace: &Trace) -> (Vec<Row>, Profile) {
    let (graph, works) = (&trace.graph, tie(trace));
    let passes = trace.tokens.len().div_ceil(SAMPLES);
    let charged = Vec::from_iter(trace.tokens.chunks(passes).map(typical));
    let mut parts = parts(model, trace, &works, &charged);
    let tied_bytes: u64 = parts.iter().map(|part| part.bytes).sum();
    let untied_bytes = graph.weight_bytes() - tied_bytes;
    let cache_bytes = token
        .bytes
        .unwrap_or(0)
        .saturating_sub(graph.weight_bytes() + graph.state_bytes());
    for part in &mut parts {
        match part.subject {
            Subject::Overhead(Overhead::Attention) => part.bytes = cache_bytes,
            Subject::Overhead(Overhead::State) => part.bytes = graph.state_bytes(),
            Subject::Overhead(Overhead::Untied) => part.bytes = untied_bytes,
            _ => {}
        }
    }

    let traced_us: f64 = parts.iter().map(|part| median(&part.us)).sum();
    // A GPU's trace holds the device's time alone, and the rest of the token is the host's.
    let host_is_left = matches!(trace.steps, Steps::Launches(_)) && traced_us < timing.us;
    let scale = if host_is_left {
        parts.push(Part {
            note: "the untraced token less the traced launches".into(),
            ..Part::overhead(Overhead::Host, vec![timing.us - traced_us])
        });
        1.0
    } else {
        timing.us / traced_us
    };
    let row = |part: Part| {
        let scaled = |us: f64| (us * scale).max(NANOSECOND_IN_US);
        let samples_us: Vec<f64> = part.us.into_iter().map(scaled).collect();
        Row {
            subject: part.subject,
            type_name: part.type_name,
            bytes: Some(part.bytes),
            kernel: token.kernel.clone(),
            conditions: Conditions {
                cache: Cache::Decode,
                ..token.conditions
            },
            outcome: Outcome::Ok(Box::new(Timing {
                note: part.note,
                ..stats::timing(samples_us, passes, timing.roof_gbps)
            })),
        }
    };
    let profile = Profile {
        steps: works.len(),
        traced_us,
        scale,
        weight_bytes: graph.weight_bytes(),
        tied_bytes,
        timeline: timeline(model, trace, &works),
        operations: operations(trace, &works, &charged, scale),
    };
    (parts.into_iter().map(row).collect(), profile)
}

impl Part {
    fn overhead(overhead: Overhead, us: Vec<f64>) -> Self {
        Self {
            subject: Subject::Overhead(overhead),
            type_name: String::new(),
            bytes: 0,
            note: String::new(),
            us,
        }
    }
}

/// The parts for the GEMVs in order, then for each kind of overhead. Only the GEMVs have `bytes` set.
fn parts(model: &Model, trace: &Trace, works: &[Work], charged: &[Charges]) -> Vec<Part> {
    let subjects: Vec<_> = (works.iter())
        .map(|work| subject(model, &trace.graph, work))
        .collect();
    let mut counted = HashSet::new();
    let mut parts = Vec::new();
    for (_, steps) in grouped(0..works.len(), |&step| subjects[step].name()) {
        let nodes = steps.iter().flat_map(|&step| works[step].nodes());
        let types = gemvs(&trace.graph, nodes.clone()).map(|gemv| gemv.type_name);
        let uncounted = nodes.filter(|&&node| counted.insert(node));
        let total = |(us, _): &Charges| steps.iter().map(|&step| us[step]).sum();
        let kernels = steps.iter().filter_map(|&step| kernel(trace, step));
        parts.push(Part {
            subject: subjects[steps[0]].clone(),
            type_name: distinct(types).join("+"),
            bytes: gemvs(&trace.graph, uncounted)
                .map(|gemv| gemv.bytes())
                .sum(),
            note: distinct(kernels).join(", "),
            us: charged.iter().map(total).collect(),
        });
    }
    if let Steps::Launches(_) = trace.steps {
        let idle = charged.iter().map(|&(_, idle)| idle).collect();
        parts.push(Part::overhead(Overhead::Idle, idle));
    }
    parts.sort_by_key(|part| part.subject.kind());
    parts
}

fn operations(
    trace: &Trace,
    works: &[Work],
    charged: &[Charges],
    scale: f64,
) -> Vec<OperationTime> {
    let kind = |&step: &usize| {
        let (part, node) = match works[step] {
            Work::Gemvs(ref nodes) => ("gemv", Some(nodes[0])),
            Work::Overhead(overhead, node) => (overhead.into(), node),
        };
        let kernel = kernel(trace, step);
        let name = node.map(|node| &*trace.graph.nodes[node].op).or(kernel);
        (
            name.unwrap_or(part),
            part,
            kernel.is_some_and(|own| own.contains("qgemv")),
        )
    };
    let time = |((name, part, patched), steps): ((&str, &str, _), Vec<usize>)| {
        let tokens = charged
            .iter()
            .map(|(us, _)| steps.iter().map(|&step| us[step]).sum());
        OperationTime {
            name: name.into(),
            part: part.into(),
            patched,
            steps: steps.len(),
            us: scale * median(&Vec::from_iter(tokens)),
        }
    };
    let mut all = Vec::from_iter(grouped(0..works.len(), kind).into_iter().map(time));
    all.sort_by(|a, b| b.us.total_cmp(&a.us));
    all
}

/// The microseconds charged to each step, and the microseconds in which no step ran.
type Charges = (Vec<f64>, f64);

/// Each step's median over some tokens. A stall may hit every token, but seldom one step twice.
fn typical(tokens: &[Vec<[u64; 2]>]) -> Charges {
    let (steps, idle): (Vec<_>, Vec<_>) = tokens.iter().map(|spans| charge(spans)).unzip();
    let of_step = |step: usize| median(&Vec::from_iter(steps.iter().map(|us| us[step])));
    ((0..steps[0].len()).map(of_step).collect(), median(&idle))
}

/// Divides one token's time among launches that may overlap. Each is charged up to its end, from the
/// previous end of any launch or from its own start, whichever is later. So no moment is charged twice.
fn charge(spans: &[[u64; 2]]) -> Charges {
    let mut by_end: Vec<usize> = (0..spans.len()).collect();
    by_end.sort_by_key(|&step| spans[step][1]);
    let (mut charged, mut idle) = (vec![0.0; spans.len()], 0.0);
    let mut now = spans.iter().map(|&[start, _]| start).min().unwrap_or(0);
    for step in by_end {
        let [start, end] = spans[step];
        idle += start.saturating_sub(now) as f64 / 1e3;
        charged[step] = end.saturating_sub(start.max(now)) as f64 / 1e3;
        now = end;
    }
    (charged, idle)
}

impl Work {
    fn nodes(&self) -> &[usize] {
        match self {
            Self::Gemvs(nodes) => nodes,
            Self::Overhead(..) => &[],
        }
    }
}

fn gemvs<'a>(
    graph: &'a Graph,
    nodes: impl IntoIterator<Item = &'a usize>,
) -> impl Iterator<Item = Gemv<'a>> {
    nodes.into_iter().flat_map(|&node| graph.nodes[node].gemv())
}

fn kernel(trace: &Trace, step: usize) -> Option<&str> {
    match &trace.steps {
        Steps::Launches(launches) => Some(&launches[step].kernel),
        Steps::Nodes(_) => None,
    }
}

/// The subject of a step. A fused launch joins its tensors' names and roles by `+`, and sums their rows.
fn subject(model: &Model, graph: &Graph, work: &Work) -> Subject {
    if let Work::Overhead(overhead, _) = work {
        return Subject::Overhead(*overhead);
    }
    let listed = |gemv: &Gemv| model.tensors.iter().find(|tensor| tensor.name == gemv.name);
    let gemvs: Vec<_> = gemvs(graph, work.nodes()).collect();
    let joined = |text: &dyn Fn(&Gemv) -> String| Vec::from_iter(gemvs.iter().map(text)).join("+");
    Subject::Tensor(TensorInfo {
        name: joined(&|gemv| gemv.name.to_owned()),
        layer: listed(&gemvs[0]).and_then(|tensor| tensor.layer),
        role: joined(&|gemv| {
            listed(gemv)
                .map_or(gemv.name, |tensor| &tensor.role)
                .to_owned()
        }),
        dimensions: Dimensions {
            experts: gemvs[0].matrices as usize,
            rows: (gemvs.iter().map(|gemv| gemv.weights.lengths[1] as usize)).sum(),
            cols: gemvs[0].weights.lengths[0] as usize,
        },
    })
}

/// The steps of the middle layer, in the traced token of median length.
fn timeline(model: &Model, trace: &Trace, works: &[Work]) -> Vec<Event> {
    let subject = |step: usize| subject(model, &trace.graph, &works[step]);
    let layered = (0..works.len()).filter_map(|step| Some((step, subject(step).layer()?)));
    let layers = grouped(layered, |&(_, layer)| layer);
    let last_step = |index: usize| Some(layers.get(index)?.1.last()?.0);
    let middle = layers.len() / 2;
    let Some(last) = last_step(middle) else {
        return Vec::new();
    };
    let first = (middle.checked_sub(1).and_then(last_step)).map_or(0, |before| before + 1);
    let mut tokens: Vec<_> = trace.tokens.iter().collect();
    tokens.sort_by_key(|spans| spans.iter().map(|&[_, end]| end).max());
    let spans = tokens[tokens.len() / 2];
    let origin = (first..=last).map(|step| spans[step][0]).min().unwrap_or(0);
    let (charged, _) = charge(spans);
    let event = |step: usize| {
        let [start_us, end_us] = spans[step].map(|ns| ns.saturating_sub(origin) as f64 / 1e3);
        Event {
            name: subject(step).name().to_owned(),
            kernel: kernel(trace, step).map(String::from),
            start_us,
            end_us,
            charged_us: charged[step],
        }
    };
    (first..=last).map(event).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_moment_is_charged_twice() {
        // The second starts early and waits; the third follows a gap; the fourth runs beside it.
        let spans = [[1000, 3000], [2000, 6000], [7000, 12000], [8000, 9000]];
        assert_eq!(charge(&spans), (vec![2.0, 3.0, 3.0, 1.0], 2.0));
    }
}
