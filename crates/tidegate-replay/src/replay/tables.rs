//! The tables that the text report and the HTML report share.

use super::summary::{RuleSummary, Summary};
use super::tally::Ranking;
use crate::wording::{counted, grouped, time};

pub(super) struct Table {
    pub title: String,
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<String>>,
}

pub(super) struct Column {
    pub heading: &'static str,
    pub is_numeric: bool,
}

impl Column {
    pub(super) fn text(heading: &'static str) -> Self {
        Self { heading, is_numeric: false }
    }

    pub(super) fn number(heading: &'static str) -> Self {
        Self { heading, is_numeric: true }
    }
}

/// Returns the tables of a report. Lists of clients and of bans are cut to `max_rows`.
pub(super) fn all(summary: &Summary, max_rows: usize) -> Vec<Table> {
    let mut tables = Vec::new();
    if let Some(other) = &summary.against {
        tables.push(clients(
            &format!("Newly refused, where {} admits", other.policy),
            &other.newly_refused,
            max_rows,
        ));
        tables.push(clients(
            &format!("Newly admitted, where {} refuses", other.policy),
            &other.newly_admitted,
            max_rows,
        ));
    }
    let columns = vec![
        Column::text("rule"),
        Column::text("limit"),
        Column::number("admitted"),
        Column::number("refused"),
        Column::number("bans"),
        Column::text(""),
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
        tables.extend((ranking.requests > 0).then(|| clients(title, ranking, max_rows)));
    }
    let bans = summary.first_bans.iter().take(max_rows);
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
        columns: ["client", "rule", "started", "ends"].map(Column::text).into(),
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

fn clients(title: &str, ranking: &Ranking, max_rows: usize) -> Table {
    let from = match ranking.clients {
        Some(0) => String::new(),
        Some(clients) => format!(" from {}", counted(clients as u64, "client")),
        None => " from very many clients, so each count is a lower bound".into(),
    };
    let rows = ranking.top.iter().take(max_rows).map(|client| {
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
            Column::text("client"),
            Column::number("requests"),
            Column::text("rule"),
            Column::text("first at"),
            Column::text("first request"),
        ],
        rows: rows.collect(),
    }
}
