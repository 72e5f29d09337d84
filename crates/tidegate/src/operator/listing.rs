//! Listing records, a page at a time or by subject.

use std::sync::Arc;

use tidegate_core::key::Subject;
use tidegate_core::records::{Ban, Mask, Record, Records};

use crate::engine::Engine;
use crate::entries::{BanEntry, Page};
use crate::error::Error;
use crate::store::StoreError;

const MAX_PAGE_LENGTH: usize = 1_000;

/// Returns a page of the active records in `group`, as `entry` converts them. A record for which it
/// gives `None` is left out.
pub(crate) async fn list_records<T>(
    engine: &Engine,
    group: &[u8],
    after: Option<&str>,
    length: usize,
    entry: impl Fn(&Record, &Mask) -> Option<T>,
) -> Result<Page<T>, Error> {
    let mask = engine.mask();
    let after = after.map(|id| mask.parse_id(id).ok_or(StoreError::BadPlace)).transpose()?;
    engine.store.catch_up().await;
    let now = engine.store.now();
    let records = engine.store.replica.read();
    let active = records.group(group, after).filter(|(_, record)| now < record.end());
    Ok(Page::of(
        active.filter_map(|(id, record)| {
            Some((mask.id(id, record.subject().as_ref()), entry(record, &mask)?))
        }),
        page_length(length),
    ))
}

/// Returns how many items a page has when `wanted` are asked for.
pub(crate) fn page_length(wanted: usize) -> usize {
    wanted.clamp(1, MAX_PAGE_LENGTH)
}

/// Returns the active bans on `subject`, or on a range that contains it.
pub(super) fn covering_bans(
    records: &Records,
    subject: &Subject,
    now: u64,
    mask: &Mask,
) -> Vec<BanEntry> {
    let mut bans: Vec<&Arc<Ban>> = Vec::new();
    match subject {
        Subject::Range(range) => {
            records.bans().subjects.for_each_containing(range.first(), |ban| {
                if ban.subject.range().is_some_and(|around| around.prefix() <= range.prefix()) {
                    bans.push(ban);
                }
            })
        }
        Subject::Key(..) => bans.extend(records.bans().subjects.on(subject)),
    }
    bans.into_iter()
        .filter(|ban| ban.is_active_at(now))
        .map(|ban| BanEntry::new(ban, mask))
        .collect()
}
