//! The commands that change limits at run time: `limit`, `attr` and `signal`.

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use clap::Subcommand;
use serde::Serialize;
use tidegate::{AttrEntry, LimitEntry, Page, SignalEntry, SubjectAttrs};
use tidegate_core::records;
use tidegate_core::wording::counted;
use tidegate_server::admin::messages::{
    LimitOverride, ListQuery, SetAttrs, SetLimits, SetOutcome, SetSignal, SubjectQuery, UnsetLimit,
    UnsetSignal,
};

use super::flags::{PageFlags, ReasonFlag};
use super::remote::AdminClient;
use super::{bulk, wording};

#[derive(Subcommand)]
pub(super) enum Limit {
    /// Put another count in force, for one key or the whole rule
    Set {
        /// The rule's name
        rule: String,
        /// Such as 500, or 50% of the count that would apply otherwise
        #[arg(required_unless_present = "from")]
        count: Option<String>,
        /// The key's value, once for each part; or the key or id that a list shows [default: the whole rule]
        #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
        key: Vec<String>,
        /// For how long, such as 15m [default: with no end]
        #[arg(long = "for", value_name = "TIME")]
        length: Option<String>,
        /// Set many, from a CSV file with the columns key, count and perhaps for
        #[arg(long, value_name = "FILE", conflicts_with_all = ["count", "key"])]
        from: Option<PathBuf>,
        #[command(flatten)]
        why: ReasonFlag,
    },
    /// Remove the overrides and throttles of one key, or of the whole rule
    Unset {
        /// The rule's name, or the id of an override
        rule: String,
        /// The key's value, once for each part; or the key or id that a list shows [default: the whole rule]
        #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
        key: Vec<String>,
        /// Leave a lasting override in place
        #[arg(long)]
        timed: bool,
        #[command(flatten)]
        why: ReasonFlag,
    },
    /// List the overrides and throttles
    List {
        /// Only this rule's
        rule: Option<String>,
        #[command(flatten)]
        page: PageFlags,
    },
}

#[derive(Subcommand)]
pub(super) enum Attr {
    /// Give attributes to the requests that carry a subject
    Set {
        /// Such as header.x-api-key=k1, or 203.0.113.0/24
        #[arg(required_unless_present = "from", requires = "attrs")]
        subject: Option<String>,
        /// Such as plan=pro
        #[arg(value_name = "NAME=VALUE")]
        attrs: Vec<String>,
        /// Set many, from a CSV file with columns such as header.x-api-key,customer,plan
        #[arg(long, value_name = "FILE", conflicts_with = "subject")]
        from: Option<PathBuf>,
        #[command(flatten)]
        why: ReasonFlag,
    },
    /// Remove attributes from a subject
    Unset {
        /// A subject, or the id of an attribute
        subject: String,
        /// Which [default: all]
        #[arg(value_name = "NAME")]
        names: Vec<String>,
        #[command(flatten)]
        why: ReasonFlag,
    },
    /// List attributes
    List {
        /// Only this subject's
        subject: Option<String>,
        #[command(flatten)]
        page: PageFlags,
    },
}

#[derive(Subcommand)]
pub(super) enum Signal {
    /// Tell the fleet a number, such as the load
    Set {
        /// The name that `when` tests
        name: String,
        /// Such as 0.9
        #[arg(allow_negative_numbers = true)]
        number: String,
        /// For how long, such as 5m [default: until it is replaced]
        #[arg(long = "for", value_name = "TIME")]
        length: Option<String>,
        #[command(flatten)]
        why: ReasonFlag,
    },
    /// Take a signal's value away
    Unset {
        /// Its name
        name: String,
        #[command(flatten)]
        why: ReasonFlag,
    },
    /// List the signals that have a value
    List(PageFlags),
}

impl Limit {
    pub(super) async fn run(self, remote: &AdminClient) -> anyhow::Result<()> {
        let (page, verb): (Page<LimitEntry>, _) = match self {
            Self::Set { rule, count, key, length, from, why } => {
                let limits = match from {
                    Some(file) => bulk::limits(&file, length.as_ref())?,
                    None => vec![LimitOverride { key, count: count.unwrap_or_default(), length }],
                };
                let call =
                    |limits| SetLimits { rule: rule.clone(), limits, reason: why.reason.clone() };
                return set_all(remote, "/v1/limits", limits, call, "override").await;
            }
            Self::Unset { rule, key, timed, why } => (
                remote
                    .post(
                        "/v1/limits/remove",
                        &UnsetLimit { rule, key, only_timed: timed, reason: why.reason },
                    )
                    .await?,
                "Removed ",
            ),
            Self::List { rule, page } => {
                (remote.list("/v1/limits", &ListQuery { rule, ..page.into() }).await?, "")
            }
        };
        remote.print_reply(&page, |page| {
            wording::page(page, "There are no overrides.", |limit| {
                vec![format!("{verb}{}", wording::limit(limit))]
            })
        })
    }
}

impl Attr {
    pub(super) async fn run(self, remote: &AdminClient) -> anyhow::Result<()> {
        let (page, verb): (Page<AttrEntry>, _) = match self {
            Self::Set { subject, attrs, from, why } => {
                let pair = |text: &String| {
                    text.split_once('=')
                        .map(|(name, value)| (name.into(), value.into()))
                        .with_context(|| format!("{text:?} is not NAME=VALUE"))
                };
                let subjects = match from {
                    Some(file) => bulk::attrs(&file)?,
                    None => vec![SubjectAttrs {
                        subject: subject.unwrap_or_default(),
                        attrs: attrs.iter().map(pair).collect::<Result<_, _>>()?,
                    }],
                };
                return set_all(
                    remote,
                    "/v1/attrs",
                    subjects,
                    |subjects| SetAttrs { subjects, reason: why.reason.clone() },
                    "attr",
                )
                .await;
            }
            Self::Unset { subject, names, why } => (
                remote
                    .post("/v1/attrs/remove", &SubjectQuery { subject, names, reason: why.reason })
                    .await?,
                "Removed ",
            ),
            Self::List { subject: Some(subject), .. } => (
                remote
                    .post("/v1/attrs/find", &SubjectQuery { subject, ..SubjectQuery::default() })
                    .await?,
                "",
            ),
            Self::List { page, .. } => (remote.list("/v1/attrs", &page.into()).await?, ""),
        };
        let line = |AttrEntry { id, subject, name, value, .. }: &AttrEntry| {
            vec![format!("{verb}{subject}: {name}={value} (id {id})")]
        };
        remote.print_reply(&page, |page| wording::page(page, "There are no attrs.", line))
    }
}

impl Signal {
    pub(super) async fn run(self, remote: &AdminClient) -> anyhow::Result<()> {
        match self {
            Self::Set { name, number, length, why } => {
                let value =
                    records::Signal::parse_value(&number).map_err(|error| anyhow!("{error}"))?;
                let signal = remote
                    .post("/v1/signals", &SetSignal { name, value, length, reason: why.reason })
                    .await?;
                remote.print_reply(&signal, wording::signal)
            }
            Self::Unset { name, why } => {
                let signal: SignalEntry = remote
                    .post("/v1/signals/remove", &UnsetSignal { name, reason: why.reason })
                    .await?;
                remote.print_reply(&signal, |signal| {
                    vec![format!("{} now has no value.", signal.name)]
                })
            }
            Self::List(page) => {
                let page = remote.list("/v1/signals", &page.into()).await?;
                remote.print_reply(&page, |page| {
                    wording::page(page, "No signal has a value.", wording::signal)
                })
            }
        }
    }
}

/// Posts `items` to `path` in batches, and prints the combined result. `call` builds each request
/// body.
async fn set_all<T: Serialize, C: Serialize>(
    remote: &AdminClient,
    path: &str,
    items: Vec<T>,
    call: impl Fn(Vec<T>) -> C,
    noun: &str,
) -> anyhow::Result<()> {
    let mut total_outcome = SetOutcome::default();
    let mut sent = 0;
    for batch in bulk::batches(items) {
        let rows = batch.len();
        let answer = match remote.post::<SetOutcome>(path, &call(batch)).await {
            Err(error) if sent > 0 => {
                return Err(error.context(format!("after the first {sent} rows were set")));
            }
            answer => answer?,
        };
        if sent == 0 {
            total_outcome.items = answer.items;
            total_outcome.subjects = answer.subjects;
        }
        total_outcome.set += answer.set;
        sent += rows;
    }
    remote.print_reply(&total_outcome, |SetOutcome { set, items, subjects }| {
        let total = format!("Set {}.", counted(*set as u64, noun));
        let effects = items.iter().flat_map(wording::effect).chain(wording::attr_effects(subjects));
        [total].into_iter().chain(effects).collect()
    })
}
