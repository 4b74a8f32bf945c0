//! Microbenchmarks of a device. Each probe measures curves and reads findings, such as sizes, from them.

mod cpu;
mod curve;
mod gpu;

use anyhow::Result;
use itertools::Itertools;

use crate::backend::cuda::probe::Prober;
use crate::backend::{Target, Unsupported};
use crate::record::{Finding, Probe, Run, Series};
use crate::support::{Observer, Unit};
use curve::Point;

/// One probe of a `Device`.
struct Spec<Device> {
    name: &'static str,
    title: &'static str,
    /// The labels of x and y.
    axes: [&'static str; 2],
    log_x: bool,
    /// Adds curves and findings to the probe. Whatever was added before an error is kept.
    measure: fn(&Device, &mut Probe) -> Result<()>,
}

/// The probes that `target` has, in the order that they run in.
pub fn names(target: Target) -> Vec<&'static str> {
    match target {
        Target::Cuda { .. } => gpu::PROBES.iter().map(|spec| spec.name).collect(),
        Target::Cpu { .. } => cpu::PROBES.iter().map(|spec| spec.name).collect(),
        Target::Ggml { .. } => Vec::new(),
    }
}

/// Runs the `chosen` probes of `target` and adds them to `run`, which must hold that device's
/// roofs. If the observer interrupts, `run` keeps the probes that have finished.
pub fn add(run: &mut Run, target: Target, chosen: &[&str], observer: &dyn Observer) -> Result<()> {
    if observer.interrupted() {
        run.interrupted = true;
        return Ok(());
    }
    observer.stage("probes", chosen.len() as u64, Unit::Items);
    match target {
        Target::Cuda { ordinal, arch } => {
            let prober = Prober::open(ordinal, arch)?;
            each(run, &prober, gpu::PROBES, chosen, observer);
        }
        Target::Cpu { .. } => {
            let host = cpu::Host::new(run);
            each(run, &host, cpu::PROBES, chosen, observer);
        }
        Target::Ggml { .. } => {}
    }
    Ok(())
}

fn each<D>(run: &mut Run, device: &D, specs: &[Spec<D>], chosen: &[&str], observer: &dyn Observer) {
    for spec in specs.iter().filter(|spec| chosen.contains(&spec.name)) {
        if observer.interrupted() {
            run.interrupted = true;
            break;
        }
        let mut probe = Probe {
            name: spec.name.into(),
            title: spec.title.into(),
            x_label: spec.axes[0].into(),
            y_label: spec.axes[1].into(),
            log_x: spec.log_x,
            ..Probe::default()
        };
        match (spec.measure)(device, &mut probe) {
            Ok(()) => {}
            Err(error) if error.is::<Unsupported>() => probe.remark(format!("skipped: {error}")),
            Err(error) => {
                probe.remark(format!("failed: {error:#}"));
                let warning = format!("the {} probe failed: {error:#}", spec.name);
                observer.warn(&warning);
                run.warnings.push(warning);
            }
        }
        run.probes.push(probe);
        observer.advance(1);
    }
}

impl Probe {
    fn draw(&mut self, name: impl Into<String>, points: &[Point]) {
        let (name, points) = (name.into(), points.to_vec());
        self.series.push(Series { name, points });
    }

    fn find(&mut self, name: impl Into<String>, value: f64, unit: &str) {
        let (name, unit) = (name.into(), unit.into());
        self.findings.push(Finding { name, value, unit });
    }

    fn remark(&mut self, text: impl Into<String>) {
        let mut parts = self.note.take().into_iter().chain([text.into()]);
        self.note = Some(parts.join("; "));
    }

    #[cfg(test)]
    fn value(&self, name: &str) -> Option<f64> {
        let found = self.findings.iter().find(|finding| finding.name == name);
        found.map(|finding| finding.value)
    }
}
