//! What a kernel can fuse into a launch besides one product, and how a job then divides into steps.

use serde::{Deserialize, Serialize};

use super::header::{Op, Softmax, Step};
use super::operand::Operand;
use super::product::{Link, Place, Product, Shape};

/// The most products of one x that a kernel with [`Fusion::Groups`] is given, without
/// [`Fusion::General`] and with it.
const GROUPS: [usize; 2] = [3, 8];

/// Work that a kernel can fuse into a product's launch. The patch uses these names in lower case.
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
    /// Everything else that a step of products can describe.
    General,
}

impl Fusion {
    pub const ALL: [Self; 9] = {
        use Fusion::*;
        [
            Groups, Addends, Scales, Gate, Norm, Mixed, Sum, Router, General,
        ]
    };

    /// The feature by which a kernel file declares this fusion. A kernel that takes experts also
    /// sums them.
    pub fn feature(self) -> String {
        match self {
            Self::Sum => "experts".into(),
            _ => format!("{self:?}").to_lowercase(),
        }
    }
}

impl Step {
    /// The fusions that a kernel needs to run this step in one launch.
    pub fn fusions(&self) -> impl Iterator<Item = Fusion> {
        let has = |kinds: &[Op]| kinds.iter().any(|&kind| self.find(kind).is_some());
        let gated = has(&[Op::Silu, Op::Gelu, Op::Clamped]);
        Fusion::ALL.into_iter().filter(move |fusion| match fusion {
            Fusion::Groups => self.matrices.len() > 1 + usize::from(gated),
            Fusion::Addends => has(&[Op::Bias, Op::Add]),
            Fusion::Scales => has(&[Op::Scale]),
            Fusion::Gate => gated,
            Fusion::Norm => has(&[Op::RmsNorm]),
            Fusion::Mixed => (self.matrices.windows(2)).any(|two| two[0].type_id != two[1].type_id),
            Fusion::Sum => has(&[Op::Sum]),
            Fusion::Router => self.experts.logits.is_some(),
            Fusion::General => {
                self.matrices.len() > GROUPS[0]
                    || (gated && self.matrices.len() == 1)
                    || has(&[Op::Sigmoid])
                    || self.before.iter().any(|norm| norm.alpha != 1.0)
                    || self.experts.sigmoid != 0
                    || self.experts.ranks_anew()
            }
        })
    }
}

/// Returns how many of the leading `products` a kernel with `fusions` runs in one launch, and
/// whether they are a gate and up pair.
fn launched_together(products: &[Product], fusions: &[Fusion]) -> (usize, bool) {
    let (has, first) = (|fusion| fusions.contains(&fusion), products[0].shape);
    let is_up = |next: &Product| next.link == Link::Gated && next.shape == first;
    if has(Fusion::Gate) && products.get(1).is_some_and(is_up) {
        return (2, true);
    }
    let joins = |&&Product { shape, link, .. }: &&Product| {
        let quantized = first.format.block_len > 1 && shape.format.block_len > 1;
        has(Fusion::Groups)
            && link != Link::Follows
            && (first.experts, shape.experts, first.cols) == (None, None, shape.cols)
            && (first.format == shape.format || has(Fusion::Mixed) && quantized)
    };
    (
        1 + products[1..]
            .iter()
            .take(GROUPS[usize::from(has(Fusion::General))] - 1)
            .take_while(joins)
            .count(),
        false,
    )
}

/// Divides `products` into the steps of a kernel that applies `fusions` wherever decode allows.
/// With `chained`, each step reads the y of the step before it.
pub fn fuse(products: &[Product], fusions: &[Fusion], chained: bool) -> Vec<Step> {
    let has = |fusion| fusions.contains(&fusion);
    let (mut steps, mut product) = (Vec::<Step>::new(), 0);
    while let Some(&Product { shape, place, .. }) = products.get(product) {
        let (count, gated) = launched_together(&products[product..], fusions);
        let shapes: Vec<Shape> = products[product..][..count]
            .iter()
            .map(|p| p.shape)
            .collect();
        let mut step = Step::products(product, &shapes);
        if let Some(before) = steps.last().filter(|_| chained) {
            step = step.reading(before.y().clone());
        }
        if place == Place::AfterNorm && has(Fusion::Norm) {
            step = step.normed();
        }
        if gated {
            step = step.gated(Op::Silu);
        }
        if shape.is_routed() && place != Place::Elsewhere && has(Fusion::Router) {
            step = step.routed(
                Operand::Logits {
                    product,
                    tied: false,
                },
                Softmax::Normalized,
                1.0,
            );
        }
        let sums = shape.is_routed() && has(Fusion::Sum);
        if place == Place::BeforeResidual && sums {
            step = step.summed();
        }
        let has_one_y = sums || shape.experts.is_none();
        if place == Place::BeforeResidual && has_one_y && has(Fusion::Addends) {
            step = step.plus(None);
        }
        steps.push(step);
        product += count;
    }
    steps
}

/// Lets a step that sums experts read the router's logits before it waits for the previous launch,
/// if the previous step is routed too. The two halves of a block of experts share one router.
pub fn mark_early(steps: &mut [Step]) {
    for index in 1..steps.len() {
        let is_routed = |step: &Step| step.experts.logits.is_some();
        if steps[index - 1..=index].iter().all(is_routed) && steps[index].find(Op::Sum).is_some() {
            (steps[index - 1].release_late, steps[index].experts.early) = (1, 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Fusion::*;
    use super::*;
    use crate::quant::{F32, Q4_0, Q8_0};
    use crate::step::ExpertUse;

    /// A layer with a dense feed-forward block and then a routed one, as a line for each launch.
    fn layer(fusions: &[Fusion]) -> Vec<String> {
        use {Link::*, Place::*};
        let product = |(format, routed, link, place): (_, bool, _, _)| {
            let experts = routed.then_some(ExpertUse {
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
            let names = step.fusions().map(|f| format!(" {f:?}").to_lowercase());
            format!("{:?}{}", step.own_products(), String::from_iter(names))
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
                "9..10 addends sum router"
            ]
        );
    }
}
