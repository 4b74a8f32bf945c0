//! A fused piece of decode: up to three products of one input, with what comes before and after.
//!
//! A [`Step`] is only a description. `verify` works out its value in f64, the CUDA back end makes
//! one launch of it, and the ggml back end makes the nodes that llama.cpp would.

mod attention;
pub mod seeded;

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::matrix::{Link, Place, Product, Shape};
pub use attention::{Attention, CellList, Rope, Yarn};

/// The most products in a step.
pub const GROUP: usize = 3;

/// What a kernel can do in a launch, besides one product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Fusion {
    /// Several products of one x.
    Groups,
    /// Biases and the residual.
    Addends,
    /// A factor for each matrix, or for each of its experts.
    Scales,
    Gate,
    Norm,
    /// A group of several quantized types.
    Mixed,
    /// The weighted sum of experts.
    Sum,
    /// Choosing experts from logits.
    Router,
}

impl Fusion {
    pub fn name(self) -> &'static str {
        match self {
            Self::Groups => "groups",
            Self::Addends => "addends",
            Self::Scales => "scales",
            Self::Gate => "gate",
            Self::Norm => "norm",
            Self::Mixed => "mixed",
            Self::Sum => "experts",
            Self::Router => "router",
        }
    }
}

/// Where a step finds one of its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Vector {
    /// The job's x. A step with a norm is given [`seeded::before_norm`] of it.
    X,
    /// The y of an earlier product.
    Y(usize),
    /// Values from [`seeded`].
    Seeded,
}

/// The activation that makes one y of a gate and its up product.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Gate {
    Silu,
    /// In its tanh form.
    Gelu,
    /// gpt-oss's: `g * sigmoid(alpha * g) * (1 + u)`, with g at most `limit` and u within it.
    Clamped {
        alpha: f32,
        limit: f32,
    },
}

/// How experts, and their weights, come from a router's logits. The largest are chosen.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Routing {
    /// Seeded ones agree with [`Product::chosen`]. Others take its place.
    pub logits: Vector,
    /// Whether seeded logits have ties, of which the lower number must win.
    pub tied: bool,
    pub softmax: Softmax,
    /// A factor of every weight.
    pub scale: f32,
}

/// The last two differ in their graphs, and not in their values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Softmax {
    OfAll,
    /// Of all, and then divided by the sum of the chosen.
    Normalized,
    OfChosen,
}

impl Routing {
    pub fn new(logits: Vector, softmax: Softmax) -> Self {
        Self {
            logits,
            tied: false,
            softmax,
            scale: 1.0,
        }
    }
}

/// The fields are in the order in which they apply.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    /// Within the job's. With a gate: the gate, then up.
    pub products: Range<usize>,
    pub input: Vector,
    /// An RMS norm of the input, with [`seeded::norm_weights`].
    pub norm: bool,
    /// Without it, experts come from a list and their weights are seeded.
    pub routing: Option<Routing>,
    /// Which of the products are multiplied by [`seeded::scales`].
    pub scales: [bool; GROUP],
    /// Which of the products have a bias.
    pub biases: [bool; GROUP],
    pub gate: Option<Gate>,
    /// The weighted sum of the experts' results.
    pub sum: bool,
    pub residual: Option<Vector>,
    /// The products are q, k and v. q's y is the result, and the others' are their rows in the cache.
    pub attention: Option<Attention>,
    /// The operand whose memory y takes: the residual, or an x that has been normed.
    pub overwrites: Option<Vector>,
}

impl Step {
    /// These products of x, and nothing else.
    pub fn bare(products: Range<usize>) -> Self {
        Self {
            products,
            input: Vector::X,
            norm: false,
            routing: None,
            scales: [false; GROUP],
            biases: [false; GROUP],
            gate: None,
            sum: false,
            residual: None,
            attention: None,
            overwrites: None,
        }
    }

    /// The product whose y holds the result, if there is only one.
    pub fn last(&self) -> usize {
        self.products.end - 1
    }

    /// The floats in the y of one of its products: none for a gate.
    pub fn y_len(&self, product: usize, shape: Shape) -> usize {
        match self.gate {
            Some(_) if product != self.last() => 0,
            _ if self.sum => shape.rows,
            _ => shape.y_len(),
        }
    }

    /// The earlier product whose y holds this step's logits.
    pub fn router(&self) -> Option<usize> {
        match self.routing?.logits {
            Vector::Y(product) => Some(product),
            _ => None,
        }
    }

    /// Whether its products depend on the job's x alone.
    pub fn is_direct(&self) -> bool {
        self.input == Vector::X && self.router().is_none()
    }

    /// Whether its logits were there before `previous`, the step before it, could begin.
    pub fn is_routed_early(&self, previous: &Self) -> bool {
        self.sum && self.routing.is_some() && self.routing == previous.routing
    }

    /// What a kernel must have to take it in one launch. `products` are the job's.
    pub fn fusions(&self, products: &[Product]) -> impl Iterator<Item = Fusion> + use<> {
        let own = &products[self.products.clone()];
        let mixed = own.iter().any(|p| p.shape.format != own[0].shape.format);
        let addends = self.residual.is_some() || self.biases.contains(&true);
        let needs = [
            (Fusion::Groups, own.len() > 1 && self.gate.is_none()),
            (Fusion::Addends, addends),
            (Fusion::Scales, self.scales.contains(&true)),
            (Fusion::Gate, self.gate.is_some()),
            (Fusion::Norm, self.norm),
            (Fusion::Mixed, mixed),
            (Fusion::Sum, self.sum),
            (Fusion::Router, self.routing.is_some()),
        ];
        (needs.into_iter()).filter_map(|(fusion, needed)| needed.then_some(fusion))
    }

    /// Takes in the next product, if a kernel with `fusions` has it in the same launch.
    fn join(&mut self, products: &[Product], fusions: &[Fusion]) -> bool {
        let has = |fusion| fusions.contains(&fusion);
        let (first, next) = (
            products[self.products.start].shape,
            &products[self.products.end],
        );
        let quantized = first.format.block_len > 1 && next.shape.format.block_len > 1;
        let gates = has(Fusion::Gate)
            && next.link == Link::Gated
            && self.products.len() == 1
            && next.shape == first;
        let groups = has(Fusion::Groups)
            && next.link != Link::Follows
            && self.products.len() < GROUP
            && self.gate.is_none()
            && (first.experts, next.shape.experts, first.cols) == (None, None, next.shape.cols)
            && (first.format == next.shape.format || has(Fusion::Mixed) && quantized);
        if gates {
            self.gate = Some(Gate::Silu);
        }
        self.products.end += usize::from(gates || groups);
        gates || groups
    }
}

/// The steps of a kernel that applies `fusions` wherever decode has them. With `chained`, each
/// reads the y of the one before it.
pub fn fuse(products: &[Product], fusions: &[Fusion], chained: bool) -> Vec<Step> {
    let has = |fusion| fusions.contains(&fusion);
    let mut steps: Vec<Step> = Vec::new();
    for (index, &Product { shape, place, .. }) in products.iter().enumerate() {
        if (steps.last_mut()).is_some_and(|step| step.join(products, fusions)) {
            continue;
        }
        let (ends, experts) = (place == Place::BeforeResidual, shape.experts.is_some());
        let sum = ends && shape.is_routed() && has(Fusion::Sum);
        let routed = shape.is_routed() && place != Place::Elsewhere && has(Fusion::Router);
        let before = index.checked_sub(1).filter(|_| chained);
        steps.push(Step {
            input: before.map_or(Vector::X, Vector::Y),
            norm: place == Place::AfterNorm && has(Fusion::Norm),
            routing: routed.then(|| Routing::new(Vector::Seeded, Softmax::Normalized)),
            sum,
            residual: (ends && sum == experts && has(Fusion::Addends)).then_some(Vector::Seeded),
            ..Step::bare(index..index + 1)
        });
    }
    steps
}

/// Whether a product's y only passes from one step of a routed block to another. A kernel may keep
/// that to itself.
pub fn is_internal(steps: &[Step], product: usize) -> bool {
    let reads = |step: &Step| step.router() == Some(product) || step.input == Vector::Y(product);
    (steps.iter()).any(|step| step.router().is_some() && reads(step))
}

#[cfg(test)]
mod tests {
    use super::Fusion::*;
    use super::*;
    use crate::matrix::Experts;
    use crate::quant::{F32, Q4_0, Q8_0};

    /// A layer with a dense feed-forward block and then a routed one, as a line for each launch.
    fn layer(fusions: &[Fusion]) -> Vec<String> {
        use {Link::*, Place::*};
        let product = |(format, routed, link, place): (_, bool, _, _)| {
            let experts = routed.then_some(Experts {
                stored: 4,
                used: 2,
                own_x: place == BeforeResidual,
                routed,
            });
            let shape = Shape {
                experts,
                ..Shape::dense(format, 2, 32)
            };
            Product {
                link,
                place,
                ..Product::generated(shape, 0)
            }
        };
        let products = [
            (&Q4_0, false, Follows, AfterNorm),
            (&Q4_0, false, SharesX, AfterNorm),
            (&Q8_0, false, SharesX, AfterNorm),
            (&Q4_0, false, Follows, AfterNorm),
            (&Q4_0, false, Gated, AfterNorm),
            (&Q4_0, false, Follows, BeforeResidual),
            (&F32, false, Follows, AfterNorm),
            (&Q4_0, true, Follows, AfterNorm),
            (&Q4_0, true, Gated, AfterNorm),
            (&Q4_0, true, Follows, BeforeResidual),
        ]
        .map(product);
        let line = |step: &Step| {
            let names = step.fusions(&products).map(|f| format!(" {}", f.name()));
            format!("{:?}{}", step.products, String::from_iter(names))
        };
        fuse(&products, fusions, false).iter().map(line).collect()
    }

    #[test]
    fn a_kernel_applies_the_fusions_that_it_has_and_no_others() {
        assert!(layer(&[]).iter().all(|line| !line.contains(' ')));
        assert_eq!(
            layer(&[Groups, Addends]).join(", "),
            "0..2 groups, 2..3, 3..5 groups, 5..6 addends, 6..7, 7..8, 8..9, 9..10"
        );
        assert_eq!(
            layer(&[Groups, Addends, Gate, Norm, Mixed, Sum, Router]),
            [
                "0..3 groups norm mixed",
                "3..5 gate norm",
                "5..6 addends",
                "6..7 norm",
                "7..9 gate norm router",
                "9..10 addends experts router"
            ]
        );
    }
}
