//! Several runs, each against its own roof.

use super::cell;
use super::device::{subject, title};
use super::token::milliseconds;
use crate::output::Table;
use crate::output::analysis::{Analysis, Headline, KernelTotal};
use crate::output::document::Section;
use crate::output::units::{self, counted, figure, percent};

/// The headline of each of several runs.
pub fn side_by_side(analyses: &[Analysis]) -> Option<Section> {
    let mut table = Table::default()
        .right(["run"])
        .right(["roof"])
        .left(["measured", "kernel"])
        .right(["ms", "% roof", "vs ggml"]);
    let mut legend = Vec::new();
    for (index, analysis) in analyses.iter().enumerate() {
        let run = analysis.run;
        let threads = cell(analysis.conditions.threads, |threads| {
            format!(", {}", counted(threads, "thread"))
        });
        let interrupted = if run.interrupted {
            " (interrupted)"
        } else {
            ""
        };
        legend.push(format!(
            "{}: {}{threads}{interrupted}",
            index + 1,
            title(run).replacen(&subject(run), &analysis.name, 1)
        ));
        let about = [(index + 1).to_string()];
        let cells = |headline: &Headline| {
            let KernelTotal { kernel, total } = headline.leader();
            let what = match (analysis.decodes.is_empty(), headline.of_token) {
                (false, _) => "decode",
                (true, true) => "token",
                (true, false) => "tensors",
            };
            let ratios: Vec<_> = headline
                .versus_builds()
                .map(|(_, ratio)| units::ratio(ratio))
                .collect();
            [
                figure(total.roof_gbps()),
                format!(
                    "{} {what}, {}",
                    headline.type_name,
                    units::bytes(total.bytes)
                ),
                kernel.name.clone(),
                milliseconds(total.us),
                percent(total.pct_roof()),
                ratios.join(", "),
            ]
        };
        let mut headlines: Vec<_> = Headline::all(analysis).iter().map(cells).collect();
        if headlines.is_empty() {
            let roof = cell(analysis.roof(), |roof| figure(roof.read_gbps));
            headlines.push([&*roof, "", "", "", "", ""].map(String::from));
        }
        for headline in headlines {
            table.push(about.iter().chain(&headline));
        }
    }
    let mut section = Section::new("Each run against its own roof in GB/s (cold)");
    section.list(legend);
    section.table(table);
    section.filled()
}
