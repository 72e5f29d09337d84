//! Listing the records, and getting an operator to change them.

use std::collections::BTreeMap;

use tidegate_core::config::{misspelt_source_note, unread_attr_note};
use tidegate_core::decide::Forecast;
use tidegate_core::key::Subject;
use tidegate_core::records::{Attr, Mask, Override, Record, Signal};
use tidegate_core::request::parse_address;

use super::handle::Limiter;
use crate::entries::{AuditEntry, BanEntry, LimitEntry, Page, Trail};
use crate::error::Error;
use crate::operator::attrs::attr_of;
use crate::operator::limits::{limit_entry_of, overridden_key};
use crate::operator::listing::{list_records, page_length};
use crate::operator::naming::named_subjects;
use crate::operator::{AttrEffect, AttrEntry, Operator, OverrideEffect, SignalEntry, SubjectAttrs};
use crate::store::StoreError;

impl Limiter {
    /// Returns an operator, whose changes the audit trail lists under `name`.
    pub fn operator<'a>(&'a self, name: &'a str) -> Operator<'a> {
        Operator::new(&self.engine, name)
    }

    /// Returns a page of an audit trail, newest first. Paging is as for [`bans`](Self::bans).
    pub async fn audit(
        &self,
        trail: Trail,
        after: Option<&str>,
        length: usize,
    ) -> Result<Page<AuditEntry>, Error> {
        let mut page = self.engine().store.records.audit(trail, after, page_length(length)).await?;
        let mask = self.engine().mask();
        for entry in &mut page.items {
            entry.mask_plain_digests(&mask);
        }
        Ok(page)
    }

    /// Returns up to `length` (at most 1,000) of the active bans, newest first, from this node's
    /// copy. `after` is the `next` of the page before.
    pub async fn bans(&self, after: Option<&str>, length: usize) -> Result<Page<BanEntry>, Error> {
        let mask = self.engine().mask();
        let parse_cursor = |text: &str| {
            text.split_once('-')
                .and_then(|(started, id)| started.parse().ok().zip(mask.parse_id(id)))
        };
        let after = after.map(|text| parse_cursor(text).ok_or(StoreError::BadPlace)).transpose()?;
        let store = &self.engine().store;
        store.catch_up().await;
        let now = store.now();
        let records = store.replica.read();
        let active = records.bans().newest_first(after).filter(|ban| ban.is_active_at(now));
        let entries = active.map(|ban| (ban.started, BanEntry::new(ban, &mask)));
        Ok(Page::of(
            entries.map(|(started, entry)| (format!("{started}-{}", entry.id), entry)),
            page_length(length),
        ))
    }

    /// Returns how many bans are active.
    pub fn ban_count(&self) -> usize {
        let store = &self.engine().store;
        store.replica.read().ban_count(store.now())
    }

    /// Returns a page of the overrides, of all rules or of one. Paging is as for
    /// [`bans`](Self::bans).
    pub async fn limits(
        &self,
        rule: Option<&str>,
        after: Option<&str>,
        length: usize,
    ) -> Result<Page<LimitEntry>, Error> {
        let policy = self.policy();
        let entry = |record: &Record, mask: &Mask| {
            limit_entry_of(record, &policy, mask)
                .filter(|entry| rule.is_none_or(|rule| entry.rule.eq_ignore_ascii_case(rule)))
        };
        list_records(self.engine(), &Override::group(rule), after, length, entry).await
    }

    /// Returns whom `key` names under `rule`, and the count in force for them. `key` is written as
    /// for a [`KeyLimit`](crate::KeyLimit).
    pub fn override_effect(
        &self,
        rule: &str,
        key: &[impl AsRef<str>],
    ) -> Result<OverrideEffect, Error> {
        let engine = self.engine();
        let policy = self.policy();
        let rule = policy.find_rule(rule)?;
        let named = overridden_key(engine, rule, key)?;
        let subject = named.as_ref().map(|key| Subject::new(rule.key(), key));
        let forecast = engine.with_context(|context| {
            Forecast::new(&policy, rule, &named.unwrap_or_default(), &[], None, context)
        });
        let is_text = subject.as_ref().is_some_and(|subject| subject.range().is_none());
        let note = match key {
            _ if !forecast.can_match() => {
                Some("the rule never counts this client, so this has no effect".into())
            }
            _ if rule.is_shadow() => Some("the rule is a shadow, so it refuses nobody".into()),
            [only] if is_text && parse_address(only.as_ref()).is_some() => Some(format!(
                "this is for a {} that reads {1}; for requests from that address that have none, give the key as ip={1}",
                rule.key(),
                only.as_ref().trim(),
            )),
            _ => None,
        };
        Ok(OverrideEffect {
            rule: rule.name().into(),
            subject: subject.map(|subject| engine.mask().name(&subject)),
            limit: forecast.count,
            limit_in_words: rule.count_in_words(forecast.count),
            sources: forecast.sources,
            note,
        })
    }

    /// Returns whom `given` names, and what in it looks like a mistake. It changes nothing.
    pub fn attr_effect(&self, given: &SubjectAttrs) -> Result<AttrEffect, Error> {
        let engine = self.engine();
        let policy = self.policy();
        let subject = named_subjects(engine, &given.subject)?.swap_remove(0);
        let records = engine.store.replica.read();
        let mut effect = AttrEffect {
            subject: engine.mask().name(&subject),
            attrs: BTreeMap::new(),
            notes: misspelt_source_note(&policy, &subject, &records).into_iter().collect(),
        };
        for (name, value) in &given.attrs {
            let attr = Attr::new(subject.clone(), name, value)?;
            effect.notes.extend(unread_attr_note(&policy, &attr, &records));
            effect.attrs.insert(attr.name.into(), attr.value.into());
        }
        Ok(effect)
    }

    /// Returns a page of all attributes. Paging is as for [`bans`](Self::bans).
    pub async fn attrs(
        &self,
        after: Option<&str>,
        length: usize,
    ) -> Result<Page<AttrEntry>, Error> {
        list_records(self.engine(), Attr::GROUP, after, length, |record, mask| {
            attr_of(record).map(|attr| AttrEntry::new(attr, mask))
        })
        .await
    }

    /// Returns the attributes of one subject.
    pub async fn attrs_of(&self, subject: &str) -> Result<Vec<AttrEntry>, Error> {
        let attrs = self.operator("").find_attrs(subject).await?;
        let mask = self.engine().mask();
        Ok(attrs.iter().map(|attr| AttrEntry::new(attr, &mask)).collect())
    }

    /// Returns a page of the signals that have a value. Paging is as for [`bans`](Self::bans).
    pub async fn signals(
        &self,
        after: Option<&str>,
        length: usize,
    ) -> Result<Page<SignalEntry>, Error> {
        let entry = |record: &Record, _: &Mask| {
            if let Record::Signal(signal) = record {
                Some(self.operator("").signal_entry(signal))
            } else {
                None
            }
        };
        list_records(self.engine(), Signal::GROUP, after, length, entry).await
    }
}
