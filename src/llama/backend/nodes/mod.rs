//! A job's steps as ggml's nodes, in the form and order that llama.cpp's `llama-graph.cpp` gives
//! them. A back end fuses only what it knows in that form.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Result, bail};

use self::routing::Route;
use super::staged::Staged;
use crate::backend::guards::Words;
use crate::llama::ggml::api::{Api, Handle, TYPE_F32, TYPE_I32, Tensor};
use crate::llama::ggml::library::text;
use crate::llama::ggml::tensor::{Context, x_lengths};
use crate::step::{Gate, Step, Vector, seeded};
use crate::support::{LACKING, Unsupported};

/// Calls a function that a build may lack if it is from before 0.26, or the release that is named.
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

/// Makes a node that only passes values on to another.
macro_rules! kept {
    ($nodes:expr, $name:ident($($argument:expr),*)) => {{
        let node = node!($nodes, $name($($argument),*));
        $nodes.keep(node)?
    }};
}

// These come after the macros, which they use.
mod attention;
mod routing;

pub struct Nodes<'a> {
    api: &'static Api,
    context: &'a Context,
    staged: &'a Staged,
    /// Each comes next in the graph, after whatever it needs that is not there yet.
    order: Vec<Tensor>,
    /// Each product with its weights and x, and the last node of the step before it.
    waits: Vec<(Tensor, [Tensor; 2], Tensor)>,
    /// ggml fuses only products whose inputs are the very same tensors.
    leaves: HashMap<(usize, [usize; 3]), Tensor>,
    /// Of the present pass: each product's y, each input's norm, and each choice of experts.
    results: HashMap<usize, Tensor>,
    norms: HashMap<Words, Tensor>,
    routes: HashMap<Words, Route>,
    /// The present step, and how many temporaries it has had.
    temporary: (usize, usize),
}

impl<'a> Nodes<'a> {
    pub fn new(context: &'a Context, staged: &'a Staged) -> Self {
        Self {
            api: staged.shared.engine.api,
            context,
            staged,
            order: Vec::new(),
            waits: Vec::new(),
            leaves: HashMap::new(),
            results: HashMap::new(),
            norms: HashMap::new(),
            routes: HashMap::new(),
            temporary: (0, 0),
        }
    }

    /// Nodes and leaves. Timed graphs hold thousands of steps, all of the smaller kind.
    pub fn most_tensors(step: &Step) -> usize {
        let small = !step.norm && !step.sum && step.routing.is_none();
        match small && step.residual.is_none() && [step.scales, step.biases] == [[false; 3]; 2] {
            true => 4 * step.products.len(),
            false => 128,
        }
    }

    /// CUDA's stream and the CPU's threads finish a node before they start the next. Vulkan and
    /// others wait only for a node's sources, and would run independent steps side by side.
    pub fn into_graph(self, size: usize) -> Result<Handle> {
        let (graph, engine) = (
            self.context.graph(size, &self.order),
            &self.staged.shared.engine,
        );
        // Steps that read each other's results must be ordered by the build alone.
        if engine.is_other() && !self.staged.vectors.starts_afresh {
            for (product, operands, earlier) in self.waits {
                self.context.order_after(product, operands, earlier)?;
            }
        }
        Ok(graph)
    }

    /// These steps, on the weights of this place in the ring.
    pub fn add_pass(&mut self, pass: usize, steps: Range<usize>) -> Result<()> {
        self.norms.clear();
        self.routes.clear();
        for index in steps {
            self.temporary = (index, 0);
            // Independent steps share the memory of x, but not its tensor. Or a build could join
            // products that in decode must wait for each other.
            if !self.staged.vectors.starts_afresh {
                self.leaves.clear();
            }
            self.add_step(index, self.staged.weights.of_pass(pass))?;
        }
        Ok(())
    }

    fn add_step(&mut self, index: usize, weights: &[Tensor]) -> Result<()> {
        let Staged {
            steps,
            shapes,
            vectors,
            ..
        } = self.staged;
        let (step, operands) = (&steps[index], &vectors.layout.operands[index]);
        let shape = shapes[step.products.start];
        let route = self.route(index)?;
        let (x, ids) = (self.input(index)?, route.map(|route| route.ids));

        let mut ys = Vec::new();
        for (place, product) in step.products.clone().enumerate() {
            let mut y = self.context.product(weights[product], x, ids);
            let wait = |&earlier| (y, [weights[product], x], earlier);
            self.waits.extend(self.order.last().map(wait));
            if let Some(scales) = &operands.scales[place] {
                y = self.scaled(y, scales, shape.stored(), ids)?;
            }
            if let Some(bias) = &operands.biases[place] {
                let bias = self.weights(bias, [shapes[product].rows, shape.stored(), 1]);
                y = self.keep(y)?;
                y = match ids {
                    Some(ids) => node!(self, add_id(y, bias, ids)),
                    None => node!(self, add(y, bias)),
                };
            }
            ys.push(y);
        }
        if let Some(attention) = &step.attention {
            let y = self.attend(index, attention, &ys)?;
            return self.finish(step.products.start, y);
        }

        let mut y = ys.pop().expect("a step has a product");
        if let Some(kind) = step.gate {
            let gate = vectors.place(ys.remove(0), &vectors.gates[&index]);
            let up = self.keep(y)?;
            y = match kind {
                Gate::Silu => node!(self, swiglu_split(gate, up)),
                Gate::Gelu => node!(self, geglu_split(gate, up)),
                Gate::Clamped { alpha, limit } => node!(self, swiglu_oai(gate, up, alpha, limit)),
            };
        }
        if let Some(weights) = route.and_then(|route| route.weights).filter(|_| step.sum) {
            y = self.weighted_sum(y, weights, shape)?;
        }
        if let Some((source, words)) = step.residual.zip(operands.residual.as_ref()) {
            let (addend, residual) = (
                self.keep(y)?,
                self.vector(source, words, [words.len(), 1, 1]),
            );
            y = node!(self, add(addend, residual));
        }
        ys.push(y);
        for (product, y) in (step.products.end - ys.len()..).zip(ys) {
            self.finish(product, y)?;
        }
        Ok(())
    }

    /// A product times the scale of its matrix, or of each of the experts `ids`.
    fn scaled(
        &mut self,
        y: Tensor,
        words: &Words,
        stored: usize,
        ids: Option<Tensor>,
    ) -> Result<Tensor> {
        let (y, mut scales) = (self.keep(y)?, self.weights(words, [stored, 1, 1]));
        if let Some(ids) = ids {
            scales = self.reshape(scales, [1, stored, 1])?;
            scales = kept!(self, repeat_4d(scales, 1, stored as i64, 1, 1));
            scales = kept!(self, get_rows(scales, ids));
        }
        Ok(node!(self, mul(y, scales)))
    }

    /// Makes `node` a product's y.
    fn finish(&mut self, product: usize, node: Tensor) -> Result<()> {
        let vectors = &self.staged.vectors;
        self.require(node)?;
        vectors.place(node, &vectors.layout.ys[product]);
        self.results.insert(product, node);
        self.order.push(node);
        Ok(())
    }

    /// What the step's products multiply.
    fn input(&mut self, index: usize) -> Result<Tensor> {
        let Staged {
            steps,
            shapes,
            vectors,
            ..
        } = self.staged;
        let (step, layout) = (&steps[index], &vectors.layout);
        let (shape, words) = (
            shapes[step.products.start],
            &layout.inputs[step.products.start],
        );
        let x = self.vector(step.input, words, x_lengths(shape));
        let Some(weights) = &layout.operands[index].norm else {
            return Ok(x);
        };
        // A router and its experts share one norm.
        if !self.norms.contains_key(words) {
            let weights = self.weights(weights, [shape.cols, 1, 1]);
            let normed = self.norm(x, weights, seeded::EPSILON)?;
            self.norms.insert(words.clone(), normed);
        }
        match shape.experts {
            Some(_) => self.reshape(self.norms[words], [shape.cols, 1, 1]),
            None => Ok(self.norms[words]),
        }
    }

    fn norm(&mut self, x: Tensor, weights: Tensor, epsilon: f32) -> Result<Tensor> {
        let normed = kept!(self, rms_norm(x, epsilon));
        Ok(kept!(self, mul(normed, weights)))
    }

    /// The step's experts, if it is routed.
    fn route(&mut self, index: usize) -> Result<Option<Route>> {
        let Staged {
            steps,
            shapes,
            vectors,
            ..
        } = self.staged;
        let (step, operands) = (&steps[index], &vectors.layout.operands[index]);
        let shape = shapes[step.products.start];
        if let Some((routing, words)) = step.routing.zip(operands.logits.as_ref()) {
            if !self.routes.contains_key(words) {
                let logits = self.vector(routing.logits, words, [words.len(), 1, 1]);
                let route = self.choose(logits, routing, shape)?;
                self.routes.insert(words.clone(), route);
            }
            return Ok(Some(self.routes[words]));
        }
        let listed = |chosen| Route {
            ids: self.leaf(chosen, TYPE_I32, [shape.used(), shape.batch, 1]),
            weights: (operands.weights.as_ref())
                .map(|weights| self.leaf(weights, TYPE_F32, [1, shape.used(), 1])),
        };
        let chosen = operands.chosen.as_ref().filter(|_| shape.is_routed());
        Ok(chosen.map(listed))
    }

    /// An earlier y, or else the floats at `words`.
    fn vector(&mut self, source: Vector, words: &Words, lengths: [usize; 3]) -> Tensor {
        match source {
            Vector::Y(product) => self.results[&product],
            _ => self.leaf(words, TYPE_F32, lengths),
        }
    }

    fn leaf(&mut self, words: &Words, type_id: u32, lengths: [usize; 3]) -> Tensor {
        let new = || (self.staged.vectors).place(self.context.tensor(type_id, lengths), words);
        *(self.leaves.entry((words.start, lengths))).or_insert_with(new)
    }

    /// Floats that are among a model's weights.
    fn weights(&mut self, words: &Words, lengths: [usize; 3]) -> Tensor {
        let vectors = &self.staged.vectors;
        let new = || vectors.place_weights(self.context.tensor(TYPE_F32, lengths), words);
        *(self.leaves.entry((words.start, lengths))).or_insert_with(new)
    }

    /// Gives a node the memory that it is a view of, or else some of its own.
    fn keep(&mut self, node: Tensor) -> Result<Tensor> {
        if call!(self, get_data(node)).is_null() {
            self.temporary.1 += 1;
            self.staged.vectors.place_temporary(node, self.temporary)?;
        } else {
            call!(self, backend_view_init(node));
        }
        self.require(node).map(|()| node)
    }

    /// ggml would abort on a node that the device lacks.
    fn require(&self, node: Tensor) -> Result<()> {
        if self.staged.shared.engine.supports(node) {
            return Ok(());
        }
        let name = call!(self, op_desc(node));
        // SAFETY: it is a static C string.
        let name = unsafe { text(name) }.unwrap_or_default();
        bail!(Unsupported(format!("{LACKING} such a {name}")))
    }

    fn reshape(&mut self, tensor: Tensor, lengths: [usize; 3]) -> Result<Tensor> {
        let [cols, rows, matrices] = lengths.map(|length| length as i64);
        Ok(kept!(self, reshape_3d(tensor, cols, rows, matrices)))
    }
}
