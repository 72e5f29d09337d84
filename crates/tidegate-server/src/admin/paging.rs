//! Paging and searching in the lists of the admin API.

use serde::Serialize;
use serde_json::{Value, json};
use tidegate::Page;

use super::messages::ListQuery;
use crate::http_error::HttpError;

const DEFAULT_PAGE_LENGTH: usize = 100;
const MAX_PAGE_LENGTH: usize = 1_000;
/// One search request reads at most this many pages of the list.
const MAX_SEARCHED_PAGES: usize = 200;
const SEARCHED_PAGE_LENGTH: usize = 250;

impl ListQuery {
    /// Returns the page of `list` that this query asks for. A search reads several pages, and
    /// returns the items that match.
    pub(super) async fn page<T: Serialize>(
        self,
        list: impl AsyncFn(Option<&str>, usize) -> Result<Page<T>, tidegate::Error>,
    ) -> Result<Page<T>, HttpError> {
        let length = self.limit.unwrap_or(DEFAULT_PAGE_LENGTH).min(MAX_PAGE_LENGTH);
        let search = self.q.unwrap_or_default().trim().to_lowercase();
        if search.is_empty() {
            return Ok(list(self.after.as_deref(), length).await?);
        }
        let mut found = Page { items: Vec::new(), next: self.after };
        for _ in 0..MAX_SEARCHED_PAGES {
            let page = list(found.next.as_deref(), SEARCHED_PAGE_LENGTH).await?;
            found
                .items
                .extend(page.items.into_iter().filter(|item| contains_text(&json!(item), &search)));
            found.next = page.next;
            if found.next.is_none() || found.items.len() >= length {
                break;
            }
        }
        Ok(found)
    }
}

/// Returns whether a text field of `item` contains `search`. Ids and handles are skipped, since
/// they would match short searches by chance.
fn contains_text(item: &Value, search: &str) -> bool {
    let Some(fields) = item.as_object() else { return false };
    fields
        .iter()
        .filter(|(name, _)| !["id", "handle"].contains(&name.as_str()))
        .filter_map(|(_, value)| value.as_str())
        .any(|text| text.to_lowercase().contains(search))
}
