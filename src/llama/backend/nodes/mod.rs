//! Builds a job's steps as ggml nodes, in the form and order that llama.cpp's `llama-graph.cpp`
//! gives them. A back end fuses only the patterns that it knows in that form.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Result, bail, ensure};

use self::routing::Route;
use super::prepared::PreparedJob;
use crate::llama::ggml::Engine;
use crate::llama::ggml::api::{Api, Handle, TYPE_F32, Tensor};
use crate::llama::ggml::library::text;
use crate::llama::ggml::tensor::{Context, x_lengths};
use crate::step::{Kind, Op, Operand, Operation, Shape, Step};
use crate::support::{LACKING, UNCONFIRMED, Unsupported};

/// Calls an optional ggml function, or returns an error if the build lacks it. Builds from before
/// 0.26, or before the release after `since`, are excused as too old.
macro_rules! call {
    ($nodes:expr, $name:ident($($argument:expr),*)) => {
        call!($nodes, since V0_26, $name($($argument),*))
    };
    ($nodes:expr, since $release:ident, $name:ident($($argument:expr),*)) => {{
        let release = crate::llama::ggml::release::Release::$release;
        let lacking = || release.lacks($nodes.api, concat!("ggml_", stringify!($name)));
        let function = $nodes.api.$name.ok_or_else(lacking)?;
        // SAFETY: the context and its tensors are live, and ggml checks their shapes.
        unsafe { function($($argument),*) }
    }};
}

/// Makes a node, with no memory yet.
macro_rules! node {
    ($nodes:expr, $name:ident($($argument:expr),*)) => {
        call!($nodes, $name($nodes.context.raw, $($argument),*))
    };
}

/// Makes an intermediate node, and gives it memory with `keep`.
macro_rules! kept {
    ($nodes:expr, $name:ident($($argument:expr),*)) => {{
        let node = node!($nodes, $name($($argument),*));
        $nodes.keep(node)?
    }};
}

// These come after the macros, which they use.
mod attention;
mod heads;
pub mod lone;
mod recurrence;
mod routing;
mod vectors;

pub struct Nodes<'a> {
    api: &'static Api,
    context: &'a Context,
    prepared: &'a PreparedJob,
    /// The nodes to add to the graph, in order. Each comes after any of its sources not yet added.
    order: Vec<Tensor>,
    /// For each y that cannot hold its node directly, the CPY of the node's last value. These copies
    /// end the graph, so that each costs a timed graph one launch, and not one for each pass.
    copies: HashMap<Operand, Tensor>,
    /// Each product, its weights and x, and the last node of the previous step, which it must wait for.
    waits: Vec<(Tensor, [Tensor; 2], Tensor)>,
    /// Leaves by offset and shape, reused since ggml fuses only products whose input is the same tensor.
    leaves: HashMap<(usize, [usize; 3]), Tensor>,
    /// For each given list of experts: an ARGSORT node that stands for it, and that node's scores.
    sorts: HashMap<Operand, [Tensor; 2]>,
    /// The current pass's nodes for each result, each input's norm, and each router's choice of experts.
    results: HashMap<usize, Tensor>,
    norms: HashMap<Operand, Tensor>,
    routes: HashMap<Operand, Route>,
    /// The index of the current step, and how many temporaries it has taken so far.
    temporary: (usize, usize),
    /// If the current step is one of the job's mixers: the pass, and the mixer's index.
    mixer: Option<(usize, usize)>,
    /// The leaves in the current mixer's caches and states.
    carried: HashMap<(Operand, [usize; 3]), Tensor>,
}

impl<'a> Nodes<'a> {
    pub fn new(context: &'a Context, prepared: &'a PreparedJob) -> Self {
        Self {
            api: prepared.shared.engine.api,
            context,
            prepared,
            order: Vec::new(),
            copies: HashMap::new(),
            waits: Vec::new(),
            leaves: HashMap::new(),
            sorts: HashMap::new(),
            results: HashMap::new(),
            norms: HashMap::new(),
            routes: HashMap::new(),
            temporary: (0, 0),
            mixer: None,
            carried: HashMap::new(),
        }
    }

    /// An upper bound on a step's nodes and leaves. It is tighter for bare products, of which a
    /// timed graph holds thousands.
    pub fn most_tensors(step: &Step) -> usize {
        let is_bare = step.before.is_empty() && step.after.iter().all(|op| op.kind == Op::Silu);
        match step.kind == Kind::Products && is_bare && !step.experts.logits.is_some() {
            true => 4 * step.matrices.len(),
            false => 128,
        }
    }

    /// Builds the graph. CUDA and the CPU finish a node before they start the next. Vulkan and others
    /// wait only for a node's sources, so independent steps get extra edges that keep them in order.
    pub fn into_graph(self, size: usize) -> Result<Handle> {
        let (sorts, engine) = (self.sorts.values(), &self.prepared.shared.engine);
        let order = sorts.clone().map(|[sorted, _]| sorted).chain(&self.order);
        let order = order.chain(self.copies.values());
        let graph = self.context.graph(size, &Vec::from_iter(order.copied()));
        if self.prepared.reuses_memory {
            let allocator = call!(self, gallocr_new(engine.plain.raw));
            self.context.allocator.set(Some(allocator));
            let is_placed = call!(self, gallocr_alloc_graph(allocator, graph));
            ensure!(is_placed, "ggml could not allocate the graph");
        }
        // The lists of experts are in memory already, so the sorts must not run. Replace each sort in
        // the graph by its scores, which are no operation, as if an earlier split had computed it.
        for (index, &[sorted, scores]) in sorts.enumerate() {
            let nodes = call!(self, graph_nodes(graph));
            // SAFETY: the graph has at least so many nodes, and is ours.
            let node = unsafe { &mut *nodes.add(index) };
            ensure!(
                node.0 == sorted.0,
                "{UNCONFIRMED} the order of a graph's nodes"
            );
            *node = scores;
        }
        // Steps that read each other's results must be ordered by the build alone.
        if engine.is_other() && !self.prepared.vectors.starts_afresh {
            for (product, operands, earlier) in self.waits {
                self.context.order_after(product, operands, earlier)?;
            }
        }
        Ok(graph)
    }

    /// Adds one pass of `steps`, on the copy of the weights that `pass` selects in the ring.
    pub fn add_pass(&mut self, pass: usize, steps: Range<usize>) -> Result<()> {
        self.results.clear();
        self.norms.clear();
        self.routes.clear();
        for index in steps {
            let (step, mixer) = &self.prepared.steps[index];
            self.mixer = mixer.map(|number| (pass, number));
            self.carried.clear();
            // Mixers of one shape share their temporaries' memory, as they do under ggml's allocator.
            let is_alike = |(other, _): &(Step, _)| {
                other.kind == step.kind && other.results()[0].operand == step.results()[0].operand
            };
            let first = mixer.and_then(|_| self.prepared.steps.iter().position(is_alike));
            self.temporary = (first.unwrap_or(index), 0);
            // Independent steps share the memory of x, but each gets its own tensor. Otherwise a
            // build could merge products that in decode must wait for each other.
            if !self.prepared.vectors.starts_afresh {
                self.leaves.clear();
            }
            match step.kind {
                Kind::Products => self.multiply(step, self.prepared.weights.of_pass(pass))?,
                Kind::Attention => self.attend(&step.attention, step.tokens as usize)?,
                Kind::Recurrence => self.recur(&step.recurrence, step.tokens as usize)?,
                Kind::Vectors => self.act(&step.vectors, step.tokens as usize)?,
            }
        }
        Ok(())
    }

    fn multiply(&mut self, step: &Step, weights: &[Tensor]) -> Result<()> {
        let (first, vectors) = (step.own_products().start, &self.prepared.vectors);
        let shapes = &self.prepared.shapes[step.own_products()];
        let route = self.route(step, shapes[0])?;
        let (x, ids) = (self.input(step, shapes[0])?, route.map(|route| route.ids));

        let mut ys = Vec::new();
        for product in step.own_products() {
            let y = self.context.product(weights[product], x, ids);
            let wait = |&earlier| (y, [weights[product], x], earlier);
            self.waits.extend(self.order.last().map(wait));
            ys.push(y);
        }
        for op in step.after.iter() {
            let place = op.matrix as usize;
            let (y, shape) = (self.keep(ys[place])?, shapes[place]);
            let mut operand = |lengths| self.tensor(&op.operand, TYPE_F32, lengths);
            ys[place] = match (op.kind, ids) {
                (Op::Scale, _) => self.scaled(y, op, shape, ids)?,
                (Op::Bias, Some(ids)) => {
                    let bias = operand([shape.rows, shape.stored(), 1]);
                    node!(self, add_id(y, bias, ids))
                }
                (Op::Bias | Op::Add, _) => {
                    let addend = operand([shape.rows, op.operand.len() / shape.rows, 1]);
                    node!(self, add(y, addend))
                }
                (Op::Sum, _) => {
                    let routed = route.and_then(|route| route.weights);
                    let weights = routed.unwrap_or_else(|| operand([1, shape.used(), shape.batch]));
                    self.weighted_sum(y, weights, shape)?
                }
                (Op::Sigmoid, _) => {
                    let gate = operand([1, shape.batch, 1]);
                    let gate = kept!(self, sigmoid(gate));
                    node!(self, mul(y, gate))
                }
                (kind, _) => {
                    let (gate, y) = if place == 0 {
                        self.halves(y, shape)?
                    } else {
                        (ys[place - 1], y)
                    };
                    if place > 0 && !self.prepared.reuses_memory {
                        vectors.place(gate, &vectors.gates[&(first + place - 1)]);
                    }
                    match kind {
                        Op::Silu if op.limit > 0.0 => node!(self, swiglu_clamp(gate, y, op.limit)),
                        Op::Silu => node!(self, swiglu_split(gate, y)),
                        Op::Gelu => node!(self, geglu_split(gate, y)),
                        _ => node!(self, swiglu_oai(gate, y, op.alpha, op.limit)),
                    }
                }
            };
        }
        let mut stored = step
            .matrices
            .iter()
            .zip(ys)
            .filter(|(matrix, _)| matrix.y.is_some());
        stored.try_for_each(|(matrix, y)| self.finish(&matrix.y, y))
    }

    /// Views of the gate and up halves of `y`, the result of one matrix that holds both.
    fn halves(&mut self, y: Tensor, shape: Shape) -> Result<(Tensor, Tensor)> {
        let [a, b] = if shape.is_routed() {
            [shape.used(), shape.batch]
        } else {
            [shape.batch, 1]
        };
        let (lengths, strides) = (
            [shape.rows / 2, a, b, 1],
            heads::packed([shape.rows, a, b, 1]),
        );
        Ok((
            self.view(y, lengths, strides, 0)?,
            self.view(y, lengths, strides, 2 * shape.rows)?,
        ))
    }

    /// A product times the scale of its matrix, or of each of the experts `ids`.
    fn scaled(
        &mut self,
        y: Tensor,
        op: &Operation,
        shape: Shape,
        ids: Option<Tensor>,
    ) -> Result<Tensor> {
        let (stored, tokens) = (shape.stored(), shape.batch as i64);
        let mut scales = self.tensor(&op.operand, TYPE_F32, [stored, 1, 1]);
        if let Some(ids) = ids {
            scales = self.reshape(scales, [1, stored, 1])?;
            scales = kept!(self, repeat_4d(scales, 1, stored as i64, tokens, 1));
            scales = kept!(self, get_rows(scales, ids));
        }
        Ok(node!(self, mul(y, scales)))
    }

    /// Stores `node` in `y`.
    fn finish(&mut self, y: &Operand, node: Tensor) -> Result<()> {
        let vectors = &self.prepared.vectors;
        require(&self.prepared.shared.engine, node)?;
        self.results.extend(y.result().map(|index| (index, node)));
        let words = vectors.layout.at(y);
        // The allocator may give the node's memory to a later node, so the check reads a copy.
        let stored = if self.prepared.reuses_memory {
            let to = vectors.place(self.context.tensor(TYPE_F32, [y.len(), 1, 1]), &words);
            node!(self, cpy(node, to))
        } else {
            vectors.place(node, &words)
        };
        self.order.push(stored);
        Ok(())
    }

    /// What the step's products multiply.
    fn input(&mut self, step: &Step, shape: Shape) -> Result<Tensor> {
        if step.before.is_empty() {
            return Ok(self.tensor(&step.x, TYPE_F32, x_lengths(shape)));
        }
        // A router and its experts share one norm.
        if !self.norms.contains_key(&step.x) {
            let mut x = self.tensor(&step.x, TYPE_F32, [shape.cols, shape.batch, 1]);
            for norm in step.before.iter() {
                x = self.norm(x, &norm.operand, [norm.epsilon, norm.alpha])?;
            }
            self.norms.insert(step.x.clone(), x);
        }
        match shape.experts {
            Some(_) => self.reshape(self.norms[&step.x], x_lengths(shape)),
            None => Ok(self.norms[&step.x]),
        }
    }

    fn norm(&mut self, x: Tensor, weights: &Operand, [epsilon, scale]: [f32; 2]) -> Result<Tensor> {
        let weights = self.tensor(weights, TYPE_F32, [weights.len(), 1, 1]);
        let mut normed = kept!(self, rms_norm(x, epsilon));
        if scale != 1.0 {
            normed = kept!(self, scale(normed, scale));
        }
        Ok(kept!(self, mul(normed, weights)))
    }

    /// The step's experts, if it is routed.
    fn route(&mut self, step: &Step, shape: Shape) -> Result<Option<Route>> {
        let (chosen, logits) = (&step.experts.chosen, &step.experts.logits);
        if !logits.is_some() {
            let ids = shape.is_routed().then(|| self.listed(chosen, shape));
            return Ok(ids.transpose()?.map(|ids| Route { ids, weights: None }));
        }
        if !self.routes.contains_key(logits) {
            let route = self.choose(&step.experts, shape)?;
            self.routes.insert(logits.clone(), route);
        }
        Ok(Some(self.routes[logits]))
    }

    /// The tensor for `operand`: the node of an earlier result, or else a leaf of this type and shape.
    fn tensor(&mut self, operand: &Operand, type_id: u32, lengths: [usize; 3]) -> Tensor {
        if let Some(&node) = operand.result().and_then(|index| self.results.get(&index)) {
            return node;
        }
        let all = &self.prepared.weights.carried;
        if let Some((buffer, offset)) = self
            .mixer
            .and_then(|(pass, own)| all.locate(pass, own, operand))
        {
            let leaf = || buffer.place(self.context.tensor(type_id, lengths), offset);
            return *self
                .carried
                .entry((operand.clone(), lengths))
                .or_insert_with(leaf);
        }
        let (vectors, leaf) = (&self.prepared.vectors, || {
            self.context.tensor(type_id, lengths)
        });
        let words = vectors.layout.at(operand);
        *self
            .leaves
            .entry((words.start, lengths))
            .or_insert_with(|| match operand {
                Operand::None => Tensor::NONE,
                Operand::Given(given) if given.is_weights => vectors.place_weights(leaf(), &words),
                _ => vectors.place(leaf(), &words),
            })
    }

    /// Points a view at its source's memory, or gives any other node memory of its own.
    fn keep(&mut self, node: Tensor) -> Result<Tensor> {
        if self.prepared.reuses_memory {
            // The allocator does both, once it has the whole graph.
        } else if call!(self, get_data(node)).is_null() {
            self.temporary.1 += 1;
            self.prepared
                .vectors
                .place_temporary(node, self.temporary)?;
        } else {
            call!(self, backend_view_init(node));
        }
        require(&self.prepared.shared.engine, node).map(|()| node)
    }

    fn reshape(&mut self, tensor: Tensor, lengths: [usize; 3]) -> Result<Tensor> {
        let [cols, rows, matrices] = lengths.map(|length| length as i64);
        Ok(kept!(self, reshape_3d(tensor, cols, rows, matrices)))
    }
}

/// Refuses a node that the device does not support, since ggml would abort on it.
fn require(engine: &Engine, node: Tensor) -> Result<()> {
    if engine.supports(node) {
        return Ok(());
    }
    let name = call!(engine, op_desc(node));
    // SAFETY: it is a static C string.
    let name = unsafe { text(name) }.unwrap_or_default();
    bail!(Unsupported(format!("{LACKING} such a {name}")))
}
