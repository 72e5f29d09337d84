//! One policy, deciding the entries of a log.

use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use parking_lot::Mutex;
use tidegate::{
    Action, AuditEntry, BanEntry, Past, Policy, Replay, Report, Request, RequestError, Verdict,
};
use tidegate_core::decide::{Decision, RuleVerdict};
use tidegate_core::key::Subject;
use tidegate_core::policy::Need;
use tidegate_core::request::Range;

use super::Named;
use crate::logs::{Entry, HAS_PASSWORD, Wants, lossy};

const MOST_BANS_LISTED: usize = 100;

pub(super) struct Player {
    pub name: String,
    pub policy: Policy,
    /// It starts at the first request, when it is known what the log can tell.
    rehearsal: Option<Replay>,
    /// For each rule, what it could not do without.
    pub set_aside: Vec<Vec<Need>>,
    /// For each rule, by [`RuleVerdict`].
    pub rule_verdicts: Vec<[u64; 4]>,
    pub bans: Arc<Mutex<Bans>>,
}

#[derive(Default)]
pub(super) struct Bans {
    pub first: Vec<BanEntry>,
    pub by_rule: hashbrown::HashMap<String, u64>,
}

pub(crate) struct Played {
    pub(super) verdict: Result<Verdict, RequestError>,
    /// Whom a refusal is on, or whom a shadow or flagging rule has caught.
    pub(super) subject: Option<Subject>,
}

/// What a request's view borrows from, kept from one entry to the next.
#[derive(Default)]
pub(super) struct Scratch {
    headers: HeaderMap,
    response_headers: HeaderMap,
    /// How many entries have named a client behind their peer.
    pub forwarded: u64,
}

/// All that the policies read.
pub(super) fn wants<'p>(policies: impl Iterator<Item = &'p Policy>) -> Wants {
    let mut needs = vec![Need::Header("x-forwarded-for".into())];
    for policy in policies {
        needs.push(Need::Header(policy.clients.header.to_string()));
        needs.extend(policy.rules().iter().flat_map(|rule| rule.needs()));
        if policy.rules().iter().any(|rule| rule.bans()) {
            needs.push(Need::Host);
        }
        // A browser's first round of Basic authentication is no failure.
        if policy.rules().iter().any(|rule| rule.counts_failures()) {
            needs.extend([
                Need::ResponseHeader("www-authenticate".into()),
                Need::Header(HAS_PASSWORD.into()),
                Need::Header("content-length".into()),
            ]);
        }
    }
    if needs.contains(&Need::Body) {
        needs.push(Need::Header("content-type".into()));
    }
    Wants::new(needs)
}

impl Scratch {
    #[inline]
    pub(super) fn describe<T>(
        &mut self,
        entry: &Entry<'_>,
        wants: &Wants,
        then: impl FnOnce(&Request<'_>, &Past<'_>) -> T,
    ) -> T {
        let Self { headers, response_headers, forwarded } = self;
        [&mut *headers, response_headers]
            .into_iter()
            .filter(|map| !map.is_empty())
            .for_each(HeaderMap::clear);
        let (mut method, mut host, mut target, mut attrs) = (None, None, None, Vec::new());
        let (mut body, mut cost, mut duration) = (&[][..], None, None);
        for (need, value) in entry.parts(wants) {
            match need {
                Some(Need::Method | Need::Target) if !wants.has_reader_of_line => {}
                Some(Need::Method) => method = Some(lossy(value)),
                Some(Need::Host) => host = Some(lossy(value)),
                Some(Need::Target) => target = Some(lossy(value)),
                Some(Need::Body) => body = value,
                Some(Need::Attr(name)) => attrs.push((name, lossy(value))),
                Some(Need::Header(name)) => append(headers, name, value),
                Some(Need::ResponseHeader(name)) => append(response_headers, name, value),
                Some(Need::Duration) => duration = lossy(value).parse().ok(),
                Some(Need::Status | Need::Signal(_)) => {}
                None => cost = lossy(value).parse().ok(),
            }
        }
        *forwarded += u64::from(!headers.is_empty() && headers.contains_key("x-forwarded-for"));
        let is_challenge =
            !response_headers.is_empty() && response_headers.contains_key("www-authenticate");
        if is_challenge && headers.insert(HAS_PASSWORD, HeaderValue::from_static("")).is_some() {
            // Logs leave the credentials themselves out.
            headers.entry(AUTHORIZATION).or_insert(HeaderValue::from_static("Basic hidden"));
        }
        let may_have_form = is_challenge && method.as_deref() == Some("POST");
        let mut request = Request::new().headers(headers).body(body).streaming(may_have_form);
        if let Some(peer) = entry.peer {
            request = request.ip(peer);
        }
        if let Some(method) = &method {
            request = request.method(method);
        }
        if let Some(host) = &host {
            request = request.host(host);
        }
        if let Some(target) = &target {
            request = request.path(target);
        }
        if let Some(cost) = cost {
            request = request.cost(cost);
        }
        for (name, value) in &attrs {
            request = request.attr(name, value);
        }
        let status = entry.status.and_then(|status| StatusCode::from_u16(status).ok());
        let report =
            status.map_or(Report::Untold, |status| Report::Response(status, response_headers));
        then(&request, &Past { time: entry.time, duration: duration.unwrap_or(0), report })
    }
}

impl Player {
    pub(super) fn new(Named(name, policy): Named) -> Self {
        let rule_verdicts = vec![[0; 4]; policy.rules().len()];
        Self {
            name,
            policy,
            rehearsal: None,
            set_aside: Vec::new(),
            rule_verdicts,
            bans: Arc::default(),
        }
    }

    #[inline]
    pub(super) fn play<'n, N: Iterator<Item = &'n Need>>(
        &mut self,
        request: &Request<'_>,
        past: &Past<'_>,
        lacking: impl FnOnce() -> N,
    ) -> anyhow::Result<Played> {
        if self.rehearsal.is_none() {
            self.start(&lacking().collect::<Vec<_>>())?;
        }
        let (rule_verdicts, mut subject, mut has_passed) = (&mut self.rule_verdicts, None, false);
        let watch = |decision: Decision<'_, '_>| {
            let mut is_caught = false;
            decision.rule_verdicts(|rule, fate| {
                rule_verdicts[rule.index()][fate as usize] += 1;
                is_caught |= fate != RuleVerdict::Admitted;
            });
            has_passed = decision.verdict.is_allowed();
            if !has_passed {
                subject = decision.refused();
            } else if is_caught || decision.verdict.ticket().is_some() {
                subject = decision.client();
            }
        };
        let verdict = self.rehearsal.as_mut().expect("it has started").decide(request, past, watch);
        // A last chance that fails is refused after all.
        let turned = verdict.as_ref().ok().filter(|verdict| has_passed && !verdict.is_allowed());
        if let Some(rule) = turned.and_then(|refusal| self.policy.rule(refusal.rule()?)) {
            self.rule_verdicts[rule.index()][RuleVerdict::Admitted as usize] -= 1;
            self.rule_verdicts[rule.index()][RuleVerdict::Refused as usize] += 1;
        }
        Ok(Played { verdict, subject })
    }

    /// A rule that cannot tell what to count would refuse the wrong requests, and so skew the others.
    fn start(&mut self, lacking: &[&Need]) -> anyhow::Result<()> {
        let essential = self.policy.rules().iter().map(|rule| rule.essential_needs());
        self.set_aside = essential
            .map(|needs| needs.into_iter().filter(|need| lacking.contains(&need)).collect())
            .collect();
        let (mut policy, bans) = (self.policy.clone(), self.bans.clone());
        (0..self.set_aside.len())
            .filter(|index| !self.set_aside[*index].is_empty())
            .for_each(|index| policy.set_aside(index));
        let note = move |entry: &AuditEntry| {
            let Some(ban) = entry.ban.as_ref().filter(|_| entry.action == Action::Ban) else {
                return;
            };
            let mut bans = bans.lock();
            *bans.by_rule.entry_ref(ban.rule.as_deref().unwrap_or_default()).or_default() += 1;
            if bans.first.len() < MOST_BANS_LISTED {
                bans.first.push(ban.clone());
            }
        };
        self.rehearsal = Some(Replay::new(policy, note)?);
        Ok(())
    }
}

impl Played {
    #[inline]
    pub(super) fn is_allowed(&self) -> bool {
        self.verdict.as_ref().is_ok_and(Verdict::is_allowed)
    }

    /// Whom it is on, or else the entry's peer.
    pub(super) fn who(&self, entry: &Entry<'_>) -> Option<Subject> {
        self.subject
            .clone()
            .or_else(|| entry.peer.map(|peer| Subject::Range(Range::of_client(peer))))
    }
}

/// No server would have taken a value that is not valid.
fn append(headers: &mut HeaderMap, name: &str, value: &[u8]) {
    if let Some((name, value)) = name
        .parse::<HeaderName>()
        .ok()
        .zip(HeaderValue::from_bytes(value).ok())
        .filter(|_| headers.len() < 1_000)
    {
        headers.append(name, value);
    }
}
