//! The plan for one request: the charges that a store applies, and what else its verdict needs.

use std::net::IpAddr;
use std::sync::Arc;

use smallvec::SmallVec;
use smol_str::SmolStr;

use super::ticket::{Origin, Reservations};
use crate::charge::{Charge, StoreReply};
use crate::key::Subject;
use crate::policy::Rule;
use crate::records::Ban;
use crate::request::RequestError;

/// What the policy asks of the store for one request, or for one settlement.
#[derive(Debug, Default)]
pub struct Plan<'p> {
    /// The charges, which a store applies atomically.
    pub charges: SmallVec<Charge<'p>, 2>,
    pub(crate) client: Option<IpAddr>,
    /// Set if one of the rules has `ban` or `throttle`, or awaits an outcome.
    pub(crate) origin: Option<Origin>,
    /// Set if one of the rules awaits an outcome.
    pub(crate) reservations: Option<Box<Reservations>>,
    pub(super) rare: Option<Box<RareFindings<'p>>>,
}

/// What planning finds in few requests. It is boxed, so that the usual plan is small.
#[derive(Debug, Default)]
pub(super) struct RareFindings<'p> {
    /// What refuses the request whatever the store replies. The charges then only look.
    pub early_refusal: Option<EarlyRefusal<'p>>,
    /// The keys of a banned request, apart from its address. Its charges no longer have them all.
    pub banned_keys: Vec<Subject>,
    /// The rules that matched, but had neither their key nor an address to count under.
    pub skipped: Vec<SmolStr>,
    /// The flagging and shadow rules that would have denied the request, or could not read it.
    pub would_deny: Vec<&'p Rule>,
    /// What is wrong with the request. It is rejected for this, unless a rule refuses it.
    pub malformed: Option<Malformed<'p>>,
    /// What a trusted proxy wrote in place of the client's address, if that is no address.
    pub unreadable_address: Option<Box<str>>,
}

/// What is wrong with a malformed request.
#[derive(Debug)]
pub(super) struct Malformed<'p> {
    pub error: RequestError,
    /// The rule whose key could not be read, if that is what is wrong.
    pub rule: Option<&'p Rule>,
}

/// A refusal that is known before the store is asked.
#[derive(Debug)]
pub(super) enum EarlyRefusal<'p> {
    /// This rule denies the request or, with no rule, the deny list does.
    Denied(Option<&'p Rule>),
    Banned(Arc<Ban>),
}

impl<'p> Plan<'p> {
    /// A plan that has nothing but these charges.
    pub(crate) fn of(charges: impl IntoIterator<Item = Charge<'p>>) -> Self {
        Self { charges: charges.into_iter().collect(), ..Self::default() }
    }

    /// The client's address, if the request has one.
    #[inline(always)]
    pub fn client(&self) -> Option<IpAddr> {
        self.client
    }

    /// Why the request is rejected as malformed, unless a rule refuses it first.
    #[inline(always)]
    pub fn error(&self) -> Option<&RequestError> {
        self.malformed().map(|malformed| &malformed.error)
    }

    /// The ban that covers the request, if one does.
    #[inline(always)]
    pub fn ban(&self) -> Option<&Arc<Ban>> {
        match self.early_refusal()? {
            EarlyRefusal::Banned(ban) => Some(ban),
            EarlyRefusal::Denied(_) => None,
        }
    }

    /// What a trusted proxy wrote in place of the client's address, if that is no address.
    #[inline(always)]
    pub fn unreadable_address(&self) -> Option<&str> {
        self.rare.as_ref()?.unreadable_address.as_deref()
    }

    /// Whether the request may be delayed until it fits, because one of its rules has `max_delay`.
    #[inline(always)]
    pub fn may_delay(&self) -> bool {
        self.malformed().is_none() && self.charges.iter().any(|charge| charge.rule.delay.is_some())
    }

    /// Whether a request whose charges got `reply` may have to be delayed, or may have earned a ban or
    /// a throttle. If not, its [`verdict`](Self::verdict) is final.
    #[inline(always)]
    pub fn may_have_consequences(&self, reply: &StoreReply) -> bool {
        let mut applied = self.charges.iter().zip(&reply.readings);
        applied.any(|(charge, reading)| {
            let rule = charge.rule;
            (rule.delay.is_some() || rule.ban_policy.is_some() || rule.throttle.is_some())
                && charge.is_over(reading)
        }) && self.ban().is_none()
    }

    #[inline(always)]
    pub(super) fn early_refusal(&self) -> Option<&EarlyRefusal<'p>> {
        self.rare.as_ref()?.early_refusal.as_ref()
    }

    #[inline(always)]
    pub(super) fn malformed(&self) -> Option<&Malformed<'p>> {
        self.rare.as_ref()?.malformed.as_ref()
    }

    #[inline(always)]
    pub(super) fn banned_keys(&self) -> &[Subject] {
        self.rare.as_ref().map_or(&[], |rare| &rare.banned_keys)
    }

    #[inline(always)]
    pub(super) fn would_deny(&self) -> &[&'p Rule] {
        self.rare.as_ref().map_or(&[], |rare| &rare.would_deny)
    }

    #[cold]
    pub(super) fn rare(&mut self) -> &mut RareFindings<'p> {
        self.rare.get_or_insert_default()
    }

    /// Keeps the first thing that is found wrong with the request.
    pub(super) fn note_error(&mut self, error: RequestError, rule: Option<&'p Rule>) {
        self.rare().malformed.get_or_insert(Malformed { error, rule });
    }
}
