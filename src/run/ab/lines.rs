//! What `ab` compares. Each line is one job for the two builds.

use itertools::{Itertools, chain, iproduct};

use super::AbPlan;
use crate::model::{Form, HEAD, Tensor};
use crate::record::{Pairing, Part, Run, Scenario, Variant};
use crate::run::Harness;
use crate::run::harness::KernelRef;
use crate::run::paired::KernelGroup;
use crate::run::tensors::dimensions;
use crate::step::Shape;
use crate::support::grouped;

/// One piece of work in one scenario, under one variant of the builds.
pub(super) struct Line<'a> {
    pub work: Work<'a>,
    pub at: Scenario,
    pub group: &'a KernelGroup<'a>,
}

pub(super) enum Work<'a> {
    /// A tensor of each dense shape of a type, or of each shape of its experts.
    Products(Vec<&'a Tensor>),
    /// A layer's attention, or its update of the gated delta net's state.
    Mixer(Form),
}

impl Line<'_> {
    pub fn tensors(&self) -> &[&Tensor] {
        match &self.work {
            Work::Products(tensors) => tensors,
            Work::Mixer(_) => &[],
        }
    }

    pub fn shapes(&self) -> impl Iterator<Item = Shape> {
        let shapes = self.tensors().iter().flat_map(|tensor| tensor.shape());
        shapes.map(|shape| shape.in_batch(self.at.batch))
    }

    pub fn part(&self) -> Part {
        match self.work {
            Work::Products(_) => part_of(self.shapes().next().expect("a line has a tensor")),
            Work::Mixer(form) => part_of_form(form),
        }
    }

    /// The line's record, with no samples yet.
    pub fn pairings(&self, run: &Run) -> Vec<Pairing> {
        let (at, part) = (self.at, self.part());
        let (sizes, type_name, bytes) = match &self.work {
            Work::Products(tensors) => (
                tensors.iter().map(|tensor| dimensions(tensor)).join(" "),
                &*tensors[0].type_name,
                self.shapes().map(|shape| shape.read_bytes() as u64).sum(),
            ),
            Work::Mixer(form) => (
                form.to_string(),
                form.type_name(at),
                form.read_bytes(at).unwrap_or(0),
            ),
        };
        let subject = match part {
            Part::Dense => sizes,
            _ => format!("{} {sizes}", part.name()),
        };
        self.group.lines(run, &subject, type_name, (at, bytes))
    }
}

fn part_of_form(form: Form) -> Part {
    if form.taps > 0 {
        Part::State
    } else {
        Part::Attention
    }
}

fn part_of(shape: Shape) -> Part {
    match shape.is_routed() {
        true => Part::Experts,
        false => Part::Dense,
    }
}

/// For each type, a list with a dense tensor of each shape, and another with an expert tensor of
/// each shape. The output head is left out of a type that the layers use too: beside just one
/// tensor of each shape it would outweigh them all, though it is a small part of a token.
pub(super) fn shapes_by_type(plan: &AbPlan) -> Vec<Vec<&Tensor>> {
    let own = plan.common.models[0].gemvs();
    let has_experts = (own.iter().flat_map(|tensor| tensor.shape())).any(|s| s.is_routed());
    let tensors = chain(own, plan.stand_ins.experts.iter().filter(|_| !has_experts));
    let measurable = tensors.filter_map(|t| Some((t.shape().ok()?, t)));
    let wanted = measurable.filter(|&(shape, _)| {
        plan.formats.contains(&shape.format) && plan.parts.contains(&part_of(shape))
    });
    let firsts = grouped(wanted, |&(shape, _)| shape).into_iter();
    let types = grouped(firsts.map(|(_, alike)| alike[0]), |(shape, _)| shape.format);
    let parts = (types.into_iter()).flat_map(|(_, own)| grouped(own, |&(shape, _)| part_of(shape)));
    let mut all = Vec::new();
    for (_, own) in parts {
        let tensors = own.iter().map(|&(_, tensor)| tensor);
        all.push(Vec::from_iter(
            tensors.filter(|t| t.role != HEAD || own.len() == 1),
        ));
    }
    all
}

/// The lines, in the order in which they are begun if time is short.
pub(super) fn all<'a>(
    plan: &'a AbPlan,
    harness: &Harness,
    groups: &'a [KernelGroup<'a>],
) -> Vec<Line<'a>> {
    let batches = plan.tokens();
    let mut lines = Vec::new();
    for tensors in shapes_by_type(plan) {
        // llama.cpp repacks whatever it can, so that variant comes first.
        for group in groups.iter().rev() {
            let at = |&batch: &usize| Line {
                work: Work::Products(tensors.clone()),
                at: Scenario {
                    batch,
                    ..Scenario::default()
                },
                group,
            };
            // If neither build repacks this type, the plain variant's lines already cover it.
            let is_own = |side: &&KernelRef| {
                let backend = &harness.backends[side.backend];
                (at(&1).shapes()).any(|shape| backend.supports(side.index, shape).is_ok())
            };
            if group.variant == Variant::Plain || group.sides.iter().any(is_own) {
                lines.extend(batches.iter().map(at));
            }
        }
    }
    // The mixers' lines are few, so they go right after the first type instead of waiting for all types.
    let first = lines.first().map(|line| &line.tensors()[0].type_name);
    let of_first = (lines.iter()).take_while(|line| Some(&line.tensors()[0].type_name) == first);
    let place = of_first.count();
    let plain = groups.iter().find(|group| group.variant == Variant::Plain);
    lines.splice(
        place..place,
        mixers(plan, plain.expect("every build has it")),
    );
    lines
}

/// The lines for each of the model's forms of attention and of the delta net, or for stand-ins.
fn mixers<'a>(plan: &'a AbPlan, group: &'a KernelGroup<'a>) -> Vec<Line<'a>> {
    let layers = plan.common.models[0].mixers.iter();
    let own = Vec::from_iter(layers.flat_map(|layer| layer.form.clone()).unique());
    let is_missing = |form: &Form| {
        own.iter()
            .all(|own| part_of_form(*own) != part_of_form(*form))
    };
    let forms = chain(
        own.clone(),
        plan.stand_ins.mixers.into_iter().filter(is_missing),
    );
    let forms = forms.filter(|&form| plan.parts.contains(&part_of_form(form)));
    let mut lines = Vec::new();
    for form in forms.sorted_by_key(|&form| part_of_form(form)) {
        let caches = plan
            .caches
            .iter()
            .map(|&kv| Some(kv).filter(|_| form.taps == 0));
        for (kv, at) in iproduct!(caches.dedup(), Vec::from_iter(plan.scenarios())) {
            let (work, at) = (Work::Mixer(form), Scenario { kv, ..at });
            lines.push(Line { work, at, group });
        }
    }
    lines
}
