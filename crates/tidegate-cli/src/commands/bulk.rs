//! Overrides and attrs from a CSV file. The whole file is read before anything is sent.

use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};
use serde::Serialize;
use tidegate::SubjectAttrs;
use tidegate_core::config::Lifetime;
use tidegate_core::records::{Amount, Attr};
use tidegate_server::admin::MAX_BODY;
use tidegate_server::admin::messages::LimitOverride;

/// Reads overrides. The columns are `key` (once for each part), `count`, and optionally `for`.
pub(super) fn limits(
    file: &Path,
    default_length: Option<&String>,
) -> anyhow::Result<Vec<LimitOverride>> {
    let check_header = |columns: &[String]| {
        let times = |name| columns.iter().filter(|column| *column == name).count();
        let is_valid = times("key") > 0
            && times("count") == 1
            && times("for") <= 1
            && times("key") + times("for") + 1 == columns.len();
        ensure!(
            is_valid,
            "the first line must name the columns, parted by commas: key,count and perhaps for"
        );
        Ok(())
    };
    read(file, check_header, |columns, row| {
        let cells = |name: &'static str| {
            columns
                .iter()
                .zip(row)
                .filter(move |(column, _)| *column == name)
                .map(|(_, cell)| cell.to_owned())
        };
        let limit = LimitOverride {
            key: cells("key").collect(),
            count: cells("count").collect(),
            length: cells("for").find(|cell| !cell.is_empty()).or(default_length.cloned()),
        };
        ensure!(!limit.key.iter().any(String::is_empty), "the key is empty");
        limit.count.parse::<Amount>().map_err(|error| anyhow!("{error}"))?;
        limit
            .length
            .as_deref()
            .map(str::parse::<Lifetime>)
            .transpose()
            .map_err(|error| anyhow!("{error}"))?;
        Ok(limit)
    })
}

/// Reads attrs. The first column is `subject`, or a key such as `header.x-api-key`, and each other
/// column is an attr.
pub(super) fn attrs(file: &Path) -> anyhow::Result<Vec<SubjectAttrs>> {
    let any_policy = tidegate::parse_policy("")?;
    let check_header = |columns: &[String]| {
        let names = || columns[1..].iter().map(|name| Attr::normal_name(name));
        let is_subject = columns[0] == "subject"
            || any_policy.subjects(&format!("{}=192.0.2.1", columns[0])).is_ok();
        let is_valid = is_subject
            && columns.len() > 1
            && names().all(|name| {
                !name.is_empty() && names().filter(|other| *other == name).count() == 1
            });
        ensure!(
            is_valid,
            "the first line must name the columns, parted by commas and with the key first, as in header.x-api-key,customer,plan"
        );
        Ok(())
    };
    read(file, check_header, |columns, row| {
        let subject = if columns[0] == "subject" {
            row[0].to_owned()
        } else {
            format!("{}={}", columns[0], &row[0])
        };
        let checked =
            any_policy.subjects(&subject).map_err(|error| anyhow!("{error}"))?.swap_remove(0);
        let attrs = columns.iter().zip(row).skip(1).filter(|(_, value)| !value.is_empty());
        let attrs = attrs.map(|(name, value)| {
            Attr::new(checked.clone(), name, value).map(|_| (name.clone(), value.to_owned()))
        });
        Ok(SubjectAttrs {
            subject,
            attrs: attrs.collect::<Result<_, _>>().map_err(|error| anyhow!("{error}"))?,
        })
    })
}

/// Splits `items` into batches that each fit in one call of the admin API.
pub(super) fn batches<T: Serialize>(items: Vec<T>) -> Vec<Vec<T>> {
    let mut batches = vec![Vec::new()];
    let mut bytes = 0;
    for item in items {
        bytes += serde_json::to_vec(&item).map_or(0, |json| json.len() + 1);
        if bytes > MAX_BODY.0 / 2 {
            batches.push(Vec::new());
            bytes = 0;
        }
        batches.last_mut().expect("there is a batch").push(item);
    }
    batches
}

fn read<T>(
    file: &Path,
    check_header: impl Fn(&[String]) -> anyhow::Result<()>,
    parse_row: impl Fn(&[String], &StringRecord) -> anyhow::Result<T>,
) -> anyhow::Result<Vec<T>> {
    let name = file.display();
    let text = std::fs::read_to_string(file).with_context(|| format!("cannot read {name}"))?;
    let reader = ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .from_reader(text.as_bytes());
    let mut columns = Vec::new();
    let mut items = Vec::new();
    for row in reader.into_records() {
        let row = row.with_context(|| format!("{name} is not CSV"))?;
        let place = || {
            format!(
                "{name}:{}",
                line_at(&text, row.position().map_or(0, csv::Position::byte) as usize)
            )
        };
        // Spreadsheets pad rows with empty cells.
        let width =
            (0..row.len()).rfind(|index| !row[*index].is_empty()).map_or(0, |last| last + 1);
        if width == 0 {
            continue;
        } else if columns.is_empty() {
            columns = row.iter().take(width).map(str::to_lowercase).collect();
            check_header(&columns).with_context(place)?;
        } else if width > columns.len() {
            bail!(
                "{}: this line has {width} cells, but the first names {}",
                place(),
                columns.len()
            );
        } else if row.iter().map(str::to_lowercase).take(width).ne(columns.iter().cloned()) {
            items.push(parse_row(&columns, &row).with_context(place)?);
        }
    }
    ensure!(!items.is_empty(), "{name} has no rows");
    Ok(items)
}

/// Returns the line number of the row at byte `offset`. The CSV reader's own position is before any
/// blank lines that precede the row.
fn line_at(text: &str, offset: usize) -> usize {
    let rest = text.get(offset..).unwrap_or_default().trim_start_matches(['\r', '\n']);
    text[..text.len() - rest.len()].matches('\n').count() + 1
}
