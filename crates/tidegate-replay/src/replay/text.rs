//! A replay's report for a terminal.

use console::{Alignment, measure_text_width, pad_str};
use tidegate_core::units::Span;

use super::summary::Summary;
use super::tables::{self, Column, Table};
use crate::logs::ReadReport;
use crate::wording::{counted, grouped, percent, time};

const MAX_BAR_WIDTH: u64 = 40;
const MAX_ROWS: usize = 10;
const MAX_STEPS: usize = 24;

/// Returns the report of a replay as lines of text. They quote the logs, so escape control
/// characters before printing them.
pub fn text_report(summary: &Summary) -> Vec<String> {
    let reasons: Vec<String> = summary
        .reasons
        .iter()
        .map(|(reason, count)| format!("{} {reason}", grouped(*count)))
        .collect();
    let reasons =
        if reasons.is_empty() { String::new() } else { format!(": {}", reasons.join(", ")) };
    let mut lines = vec![
        scope(summary),
        String::new(),
        counted(summary.requests, "request"),
        format!("{} allowed", grouped(summary.allowed)),
        format!(
            "{} refused ({}){reasons}",
            grouped(summary.refused),
            percent(summary.refused, summary.requests)
        ),
    ];
    if let Some(other) = &summary.against {
        lines.push(format!("{} refused under {}", grouped(other.refused), other.policy));
    }
    for table in tables::all(summary, MAX_ROWS).into_iter().chain([timeline(summary)]) {
        lines.extend([String::new(), table.title.clone()].into_iter().chain(table.lines()));
    }
    let caveats = caveats(summary);
    if !caveats.is_empty() {
        lines.push(String::new());
        lines.extend(caveats);
    }
    lines
}

/// Returns one line that names the logs, their time range and the policy.
pub(super) fn scope(summary: &Summary) -> String {
    let files = match &summary.read_report.files[..] {
        [first, _, _, _, ..] => format!("{first} and {} more", summary.read_report.files.len() - 1),
        few => few.join(", "),
    };
    format!(
        "{files}, from {} to {} UTC, under {}",
        time(summary.first),
        time(summary.last),
        summary.policy
    )
}

/// Returns lines that qualify a replay's figures, such as which log lines were left out.
pub fn caveats(summary: &Summary) -> Vec<String> {
    let ReadReport { unparsed, unparsed_lines, late, late_lines, late_allowance, .. } =
        &summary.read_report;
    let mut lines: Vec<String> =
        summary.warnings.iter().map(|warning| format!("warning: {warning}")).collect();
    for (count, shown, what) in [
        (*unparsed, unparsed_lines, "unparsed, and left out".into()),
        (
            *late,
            late_lines,
            format!(
                "more than {late_allowance} late, and may be replayed out of order (see --late-allowance)"
            ),
        ),
    ] {
        if count > 0 {
            lines.push(format!(
                "{} {} {what}:",
                grouped(count),
                if count == 1 { "line is" } else { "lines are" }
            ));
            lines.extend(
                ReadReport::describe_lines(shown, count).iter().map(|line| format!("  {line}")),
            );
        }
    }
    lines
}

fn timeline(summary: &Summary) -> Table {
    let merged = [1, 2, 4]
        .into_iter()
        .find(|merged| summary.timeline.len() <= merged * MAX_STEPS)
        .unwrap_or(6);
    let sums = summary.timeline.chunks(merged).map(|steps| {
        (
            steps[0].start,
            steps.iter().map(|step| step.allowed).sum::<u64>(),
            steps.iter().map(|step| step.refused).sum::<u64>(),
        )
    });
    let tallest = sums.clone().map(|(_, allowed, refused)| allowed + refused).max().unwrap_or(1);
    let bar =
        |mark: &str, count: u64| mark.repeat((count * MAX_BAR_WIDTH).div_ceil(tallest) as usize);
    let rows = sums.map(|(start, allowed, refused)| {
        vec![
            time(start),
            grouped(allowed),
            grouped(refused),
            bar("░", allowed) + &bar("█", refused),
        ]
    });
    Table {
        title: format!(
            "Timeline, in steps of {}",
            Span::from_millis(summary.timeline_step_ms * merged as u64)
        ),
        columns: vec![
            Column::text("from"),
            Column::number("allowed"),
            Column::number("refused"),
            Column::text(""),
        ],
        rows: rows.collect(),
    }
}

impl Table {
    fn lines(&self) -> Vec<String> {
        let heading: Vec<String> =
            self.columns.iter().map(|column| column.heading.into()).collect();
        let all = || self.rows.first().map(|_| &heading).into_iter().chain(&self.rows);
        let widths: Vec<usize> = (0..heading.len())
            .map(|column| all().map(|row| measure_text_width(&row[column])).max().unwrap_or(0))
            .collect();
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&widths).zip(&self.columns);
            let cells = cells.map(|((cell, width), column)| {
                let alignment = if column.is_numeric { Alignment::Right } else { Alignment::Left };
                format!("  {}", pad_str(cell, *width, alignment, None))
            });
            cells.collect::<String>().trim_end().to_owned()
        };
        all().map(line).collect()
    }
}
