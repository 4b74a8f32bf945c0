//! Builds a step of products, one vector operation at a time, and answers questions about such a step.

use std::ops::Range;

use super::header::{Experts, Matrix, Op, Operation, Softmax, Step};
use super::operand::Operand;
use super::product::Shape;
use super::seeded;

impl Experts {
    /// Whether the router may choose experts other than those with the largest logits.
    pub fn ranks_anew(&self) -> bool {
        self.bias.is_some() || self.groups > 0
    }
}

impl Step {
    /// A step that multiplies the job's x by the products from number `first` on, which have `shapes`.
    pub fn products(first: usize, shapes: &[Shape]) -> Self {
        let matrix = |(index, shape): (usize, &Shape)| Matrix {
            w: Operand::Weights(index),
            y: Operand::Y {
                index,
                len: shape.y_len(),
            },
            rows: shape.rows as i32,
            row_bytes: shape.row_bytes() as i32,
            type_id: shape.format.id as i32,
            unused: 0,
        };
        let strides = |len, routed| {
            [len * shapes[0].batch, len].map(|len| if routed { 0 } else { len as i32 })
        };
        let experts = shapes[0].experts.map(|experts| Experts {
            chosen: Operand::Chosen(first),
            stored: experts.stored as i32,
            used: experts.used as i32,
            routed: experts.routed.into(),
            own_x: experts.own_x.into(),
            stride: experts.used as i32,
            x_strides: strides(shapes[0].cols, experts.routed),
            y_strides: strides(shapes[0].rows, experts.routed),
            ..Experts::default()
        });
        Self {
            tokens: shapes[0].batch as i32,
            x: Operand::X {
                len: shapes[0].x_len(),
            },
            cols: shapes[0].cols as i32,
            matrices: Vec::from_iter((first..).zip(shapes).map(matrix)).into(),
            experts: experts.unwrap_or_default(),
            ..Self::default()
        }
    }

    pub fn reading(self, x: Operand) -> Self {
        Self { x, ..self }
    }

    /// Adds an RMS norm of the input. In place of the job's x, the step then reads a vector that the
    /// norm turns into that x, so its products have the same reference as they would without a norm.
    pub fn normed(self) -> Self {
        self.normed_and_scaled(1.0)
    }

    /// Like `normed`, with a factor `alpha` after the norm: a power of two, which the norm's
    /// weights undo.
    pub fn normed_and_scaled(mut self, alpha: f32) -> Self {
        let cols = self.cols as usize;
        let weights = Vec::from_iter(seeded::norm_weights(cols).iter().map(|own| own / alpha));
        if let Operand::X { len } = self.x {
            self.x = Operand::Unnormed { len, cols };
        }
        self.before.push(Operation {
            kind: Op::RmsNorm,
            operand: Operand::weights(self.own_products().start, &weights),
            alpha,
            epsilon: seeded::EPSILON,
            ..Operation::default()
        });
        self
    }

    /// With a scale for each of the matrices at these places.
    pub fn scaled(self, places: &[usize]) -> Self {
        places.iter().fold(self, |step, &place| {
            let index = step.own_products().start + place;
            let scales = seeded::scales(index, step.stored());
            step.with(Op::Scale, place, Operand::weights(index, &scales))
        })
    }

    /// With a bias for each of the matrices at these places.
    pub fn biased(self, places: &[usize]) -> Self {
        places.iter().fold(self, |step, &place| {
            let index = step.own_products().start + place;
            let bias = seeded::bias(index, step.stored() * step.matrices[place].rows as usize);
            step.with(Op::Bias, place, Operand::weights(index, &bias))
        })
    }

    /// Adds a gated activation. Gate and up are the two matrices, or the halves of a single matrix.
    /// The clamped gate has gpt-oss's constants.
    pub fn gated(mut self, kind: Op) -> Self {
        let last = self.matrices.len() - 1;
        match &mut self.matrices[0].y {
            Operand::Y { len, .. } if last == 0 => *len /= 2,
            y => *y = Operand::None,
        }
        self = self.with(kind, last, Operand::None);
        for op in self.after.iter_mut().filter(|op| op.kind == Op::Clamped) {
            (op.alpha, op.limit) = (1.702, 7.0);
        }
        self
    }

    /// Makes the step choose its experts from a router's logits, and not from a list.
    pub fn routed(mut self, logits: Operand, softmax: Softmax, scale: f32) -> Self {
        let chosen = Operand::None;
        self.experts = Experts {
            chosen,
            logits,
            softmax,
            // llama.cpp keeps the sum of the weights above the smallest normal f16.
            least_sum: f32::from(softmax == Softmax::Normalized) / 16384.0,
            scale,
            ..self.experts
        };
        self
    }

    /// Adds the weighted sum of each token's experts. For a step with a router, call `routed` first.
    pub fn summed(mut self) -> Self {
        let (last, index) = (self.matrices.len() - 1, self.own_products().end - 1);
        let len = (self.tokens * self.matrices[last].rows) as usize;
        self.matrices[last].y = Operand::Y { index, len };
        let weights = match self.experts.logits {
            Operand::None => Operand::of(&seeded::expert_weights(self.tokens * self.experts.used)),
            _ => Operand::None,
        };
        self.with(Op::Sum, last, weights)
    }

    /// Adds a sigmoid gate with one value for each token, as a shared expert has.
    pub fn weighed(self) -> Self {
        let (last, gates) = (
            self.matrices.len() - 1,
            seeded::residual(self.tokens as usize),
        );
        self.with(Op::Sigmoid, last, Operand::of(&gates))
    }

    /// Adds `residual` to the result, or seeded values if `residual` is `None`.
    pub fn plus(self, residual: Option<Operand>) -> Self {
        let seeded = || Operand::of(&seeded::residual(self.y().len()));
        let (last, residual) = (self.matrices.len() - 1, residual.unwrap_or_else(seeded));
        self.with(Op::Add, last, residual)
    }

    /// Stores y over the residual or, if the step has no residual, over the input.
    pub fn in_place(mut self) -> Self {
        let home = self.find(Op::Add).map_or(&self.x, |op| &op.operand).clone();
        assert_eq!(home.len(), self.y().len());
        self.matrices.last_mut().expect("it has a product").y = home;
        self
    }

    /// Has this step hand its y over to `next` in quantized form, if that y is the x of `next`.
    pub fn hand_over(&mut self, next: &mut Self) {
        let len = next.x.len();
        if *self.y() == next.x
            && self.tokens == next.tokens
            && len == (next.tokens * next.cols) as usize
        {
            let (index, len) = (self.own_products().end - 1, len / 2);
            self.handover.y = Operand::Quantized { index, len };
            next.handover.x = self.handover.y.clone();
            self.handover.norm =
                (next.before.first()).map_or(Operand::None, |norm| norm.operand.clone());
        }
    }

    /// Adds an operation, in llama.cpp's order: each matrix's scale and bias, and then the rest.
    fn with(mut self, kind: Op, place: usize, operand: Operand) -> Self {
        let matrix = place as i32;
        self.after.push(Operation {
            kind,
            matrix,
            operand,
            ..Operation::default()
        });
        self.after
            .sort_by_key(|op| (op.kind > Op::Bias, op.matrix, op.kind));
        self
    }

    fn stored(&self) -> usize {
        self.experts.stored.max(1) as usize
    }

    /// The numbers of the step's products within the job. The range is empty for other kinds of step.
    pub fn own_products(&self) -> Range<usize> {
        match self.matrices.first().map(|matrix| &matrix.w) {
            Some(&Operand::Weights(first)) => first..first + self.matrices.len(),
            _ => 0..0,
        }
    }

    /// The y of the step's last product.
    pub fn y(&self) -> &Operand {
        &self.matrices.last().expect("it has a product").y
    }

    /// The step's first operation of this kind.
    pub fn find(&self, kind: Op) -> Option<&Operation> {
        (self.before.iter().chain(self.after.iter())).find(|op| op.kind == kind)
    }

    /// The earlier product whose y holds this step's logits.
    pub fn router(&self) -> Option<usize> {
        self.experts.logits.result()
    }

    /// Whether the matrices multiply the job's x, either as given or as the result of the step's norm.
    pub fn takes_x(&self) -> bool {
        matches!(
            (&self.x, self.before.len()),
            (Operand::X { .. }, 0) | (Operand::Unnormed { .. }, 1)
        )
    }

    /// Whether the step is *direct*: its products depend on the job's x alone, and on no other step.
    pub fn is_direct(&self) -> bool {
        self.takes_x() && self.router().is_none() && !self.experts.ranks_anew()
    }
}
