//! A replay's report as one page, which needs no other file and runs no script.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use html_escape::encode_text as escaped;
use tidegate_core::units::Span;

use super::summary::Summary;
use super::tables::{self, Table};
use super::text;
use crate::wording::{grouped, percent, time};

const MAX_ROWS: usize = 100;

/// What every report starts with.
const START: &str = "<!doctype html><html lang='en'><meta charset='utf-8'>\
    <meta name='viewport' content='width=device-width, initial-scale=1'>\
    <link rel='icon' href='data:,'><title>Tidegate replay</title>";

/// Returns whether `file` is a page that [`html_report`](crate::html_report) wrote.
pub fn is_html_report(file: &Path) -> bool {
    let mut start = [0; START.len()];
    File::open(file).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == START.as_bytes()
}

/// Returns the report of a replay as one HTML page with charts.
pub fn html_report(summary: &Summary) -> String {
    let share = format!("refused, {}", percent(summary.refused, summary.requests));
    let figures = [
        ("", summary.requests, "requests"),
        ("", summary.allowed, "allowed"),
        ("refused", summary.refused, &share),
        ("", summary.bans, "bans"),
    ];
    let figures = figures.map(|(class, number, what)| {
        format!("<div class='{class}'><b>{}</b>{what}</div>", grouped(number))
    });
    let caveats = text::caveats(summary).join("\n");
    let caveats = if caveats.is_empty() {
        caveats
    } else {
        format!("<pre role='note'>{}</pre>", escaped(&caveats))
    };
    let tables: String = tables::all(summary, MAX_ROWS).iter().map(table).collect();
    format!(
        "{START}<style>{}</style>\
         <h1>What this policy would have done</h1><p>{}</p><div class='figures'>{}</div>{caveats}{}{tables}</html>\n",
        include_str!("report.css"),
        escaped(&text::scope(summary)),
        figures.concat(),
        chart(summary),
    )
}

/// Draws the timeline. The bars stretch to any width, so the labels are HTML outside the SVG.
fn chart(summary: &Summary) -> String {
    let steps = &summary.timeline;
    let tallest = steps.iter().map(|step| step.allowed + step.refused).max().unwrap_or(1);
    let height = |count: u64| {
        if count == 0 { 0.0 } else { (count as f64 * 100.0 / tallest as f64).max(0.6) }
    };
    let bars = steps.iter().enumerate().filter(|(_, step)| step.allowed + step.refused > 0).map(|(x, step)| {
        let allowed = height(step.allowed);
let refused = height(step.refused);
        format!(
            "<g><title>{}: {} allowed, {} refused</title><rect class='hover' x='{x}' width='1' height='100'/>\
             <rect x='{x}.1' y='{:.2}' width='.8' height='{allowed:.2}'/><rect class='refused' x='{x}.1' y='{:.2}' width='.8' height='{refused:.2}'/></g>",
            time(step.start),
            grouped(step.allowed),
            grouped(step.refused),
            100.0 - allowed,
            100.0 - allowed - refused,
        )
    });
    format!(
        "<section><h2>Requests in each {}</h2><div class='axis'><span>{}</span><span><i></i> allowed <i class='refused'></i> refused</span></div>\
         <svg viewBox='0 0 {} 100' preserveAspectRatio='none' role='img' aria-label='Allowed and refused requests over time'>{}</svg>\
         <div class='axis'><span>{}</span><span>{} UTC</span></div></section>",
        Span::from_millis(summary.timeline_step_ms).to_string().trim_start_matches("1 "),
        grouped(tallest),
        steps.len(),
        bars.collect::<String>(),
        time(summary.first),
        time(summary.last),
    )
}

/// Renders a table. A `refused` or `requests` column has a bar behind each number.
fn table(Table { title, columns, rows }: &Table) -> String {
    let number = |cell: &String| cell.replace(',', "").parse::<u64>().unwrap_or(0);
    let charted =
        columns.iter().position(|column| ["refused", "requests"].contains(&column.heading));
    let greatest =
        rows.iter().filter_map(|row| row.get(charted?)).map(number).max().unwrap_or(0).max(1);
    let class = |index: usize| if columns[index].is_numeric { " class='number'" } else { "" };
    let cell = |(index, cell): (usize, &String)| {
        if charted == Some(index) {
            format!(
                "<td class='number bar' style='--share:{}%'>{}",
                number(cell) * 100 / greatest,
                escaped(cell)
            )
        } else {
            format!("<td{}>{}", class(index), escaped(cell))
        }
    };
    let heading: String = columns
        .iter()
        .enumerate()
        .map(|(index, column)| format!("<th{}>{}", class(index), column.heading))
        .collect();
    let body: String = rows
        .iter()
        .map(|row| format!("<tr>{}", row.iter().enumerate().map(cell).collect::<String>()))
        .collect();
    let table = if rows.is_empty() {
        String::new()
    } else {
        format!("<div class='scroll' tabindex='0'><table><tr>{heading}{body}</table></div>")
    };
    format!("<section><h2>{}</h2>{table}</section>", escaped(title))
}
