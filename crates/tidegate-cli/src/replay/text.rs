//! A replay's report for a terminal, and the tables that the page has too.

use console::{Alignment, measure_text_width, pad_str};
use jiff::Timestamp;
use tidegate_core::units::Span;

use super::summary::{RuleSummary, Summary};
use super::tally::Ranking;
use crate::logs::Reading;

const BAR: u64 = 40;
const MOST_ROWS: usize = 10;
const MOST_STEPS: usize = 24;

pub(super) struct Table {
    pub title: String,
    /// Each with whether it holds numbers.
    pub columns: Vec<(&'static str, bool)>,
    pub rows: Vec<Vec<String>>,
}

pub(super) fn report(summary: &Summary) -> Vec<String> {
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
    lines.extend(
        summary
            .against
            .iter()
            .map(|other| format!("{} refused under {}", grouped(other.refused), other.policy)),
    );
    for table in tables(summary, MOST_ROWS).into_iter().chain([timeline(summary)]) {
        lines.extend([String::new(), table.title.clone()].into_iter().chain(table.lines()));
    }
    let cautions = cautions(summary);
    lines.extend(cautions.first().map(|_| String::new()).into_iter().chain(cautions));
    lines
}

pub(super) fn scope(summary: &Summary) -> String {
    let files = match &summary.reading.files[..] {
        [first, _, _, _, ..] => format!("{first} and {} more", summary.reading.files.len() - 1),
        few => few.join(", "),
    };
    format!(
        "{files}, from {} to {} UTC, under {}",
        time(summary.first),
        time(summary.last),
        summary.policy
    )
}

/// What bears on how far to trust the figures. Details are indented.
pub(super) fn cautions(summary: &Summary) -> Vec<String> {
    let Reading { unparsed, unparsed_lines, late, late_lines, late_allowance, .. } =
        &summary.reading;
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
            lines.extend(Reading::odd_lines(shown, count).iter().map(|line| format!("  {line}")));
        }
    }
    lines
}

pub(super) fn tables(summary: &Summary, most_rows: usize) -> Vec<Table> {
    let mut tables = Vec::new();
    if let Some(other) = &summary.against {
        tables.push(clients(
            &format!("Newly refused, where {} admits", other.policy),
            &other.newly_refused,
            most_rows,
        ));
        tables.push(clients(
            &format!("Newly admitted, where {} refuses", other.policy),
            &other.newly_admitted,
            most_rows,
        ));
    }
    let columns = vec![
        ("rule", false),
        ("limit", false),
        ("admitted", true),
        ("refused", true),
        ("bans", true),
        ("", false),
    ];
    tables.push(Table {
        title: "Rules".into(),
        columns,
        rows: summary.rules.iter().map(rule).collect(),
    });
    for (title, ranking) in [
        ("Most refused", &summary.most_refused),
        ("Over a shadow or flagging rule", &summary.most_caught),
    ] {
        tables.extend((ranking.requests > 0).then(|| clients(title, ranking, most_rows)));
    }
    let bans = summary.first_bans.iter().take(most_rows);
    let rows: Vec<_> = bans
        .map(|ban| {
            vec![
                ban.subject.clone(),
                ban.rule.clone().unwrap_or_default(),
                time(ban.started),
                ban.ends.map_or("never".into(), time),
            ]
        })
        .collect();
    let title = format!(
        "Bans: {}{}",
        grouped(summary.bans),
        if summary.bans > rows.len() as u64 { ", of which the first" } else { "" }
    );
    tables.extend((summary.bans > 0).then(|| Table {
        title,
        columns: ["client", "rule", "started", "ends"].map(|name| (name, false)).into(),
        rows,
    }));
    tables
}

fn rule(rule: &RuleSummary) -> Vec<String> {
    let lacks = rule.lacks.join(" and ");
    let cells = match &rule.figures {
        None => ["–".into(), "–".into(), "–".into(), format!("not replayed: needs {lacks}")],
        Some(figures) => {
            let remarks = [
                (figures.shadow_refused > 0)
                    .then(|| format!("would have refused {}", grouped(figures.shadow_refused))),
                (figures.flagged > 0).then(|| format!("flagged {}", grouped(figures.flagged))),
                (!lacks.is_empty()).then(|| format!("without {lacks}")),
            ];
            [
                grouped(figures.admitted),
                grouped(figures.refused),
                grouped(figures.bans),
                remarks.into_iter().flatten().collect::<Vec<_>>().join("; "),
            ]
        }
    };
    [rule.name.clone(), rule.limit.clone()].into_iter().chain(cells).collect()
}

fn clients(title: &str, ranking: &Ranking, most_rows: usize) -> Table {
    let from = match ranking.clients {
        Some(0) => String::new(),
        Some(clients) => format!(" from {}", counted(clients as u64, "client")),
        None => " from very many clients, so each count is a lower bound".into(),
    };
    let rows = ranking.top.iter().take(most_rows).map(|client| {
        vec![
            client.client.clone(),
            grouped(client.requests),
            client.rule.clone().unwrap_or("–".into()),
            time(client.first),
            client.example.clone(),
        ]
    });
    Table {
        title: format!("{title}: {}{from}", counted(ranking.requests, "request")),
        columns: vec![
            ("client", false),
            ("requests", true),
            ("rule", false),
            ("first at", false),
            ("first request", false),
        ],
        rows: rows.collect(),
    }
}

fn timeline(summary: &Summary) -> Table {
    let merged = [1, 2, 4]
        .into_iter()
        .find(|merged| summary.timeline.len() <= merged * MOST_STEPS)
        .unwrap_or(6);
    let sums = summary.timeline.chunks(merged).map(|steps| {
        (
            steps[0].start,
            steps.iter().map(|step| step.allowed).sum::<u64>(),
            steps.iter().map(|step| step.refused).sum::<u64>(),
        )
    });
    let tallest = sums.clone().map(|(_, allowed, refused)| allowed + refused).max().unwrap_or(1);
    let bar = |mark: &str, count: u64| mark.repeat((count * BAR).div_ceil(tallest) as usize);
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
        columns: vec![("from", false), ("allowed", true), ("refused", true), ("", false)],
        rows: rows.collect(),
    }
}

impl Table {
    fn lines(&self) -> Vec<String> {
        let heading: Vec<String> = self.columns.iter().map(|(name, _)| (*name).into()).collect();
        let all = || self.rows.first().map(|_| &heading).into_iter().chain(&self.rows);
        let widths: Vec<usize> = (0..heading.len())
            .map(|column| all().map(|row| measure_text_width(&row[column])).max().unwrap_or(0))
            .collect();
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&widths).zip(&self.columns);
            let cells = cells.map(|((cell, width), (_, is_number))| {
                let alignment = if *is_number { Alignment::Right } else { Alignment::Left };
                format!("  {}", pad_str(cell, *width, alignment, None))
            });
            cells.collect::<String>().trim_end().to_owned()
        };
        all().map(line).collect()
    }
}

/// Such as `12,345`.
pub(crate) fn grouped(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// Such as `1 line` or `2 lines`.
pub(crate) fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

pub(super) fn percent(part: u64, whole: u64) -> String {
    match part as f64 * 100.0 / whole.max(1) as f64 {
        share if share > 0.0 && share < 0.1 => "under 0.1%".into(),
        share => format!("{share:.1}%"),
    }
}

pub(super) fn time(time: Timestamp) -> String {
    time.strftime("%F %T").to_string()
}
