//! The engine's parts, and what a decision reads from them.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use arc_swap::ArcSwap;
use hashbrown::DefaultHashBuilder;
use parking_lot::Mutex;
use tidegate_core::context::DecisionContext;
use tidegate_core::decide::BodyPlan;
use tidegate_core::policy::Policy;
use tidegate_core::records::Mask;
use tidegate_core::request::{ParsedBody, Request, printable};

use super::delay_queues::DelayQueues;
use crate::clock::Clock;
use crate::stats::{Heartbeat, Traffic};
use crate::store::{Listener, Store, StoreError, open_store};

/// A policy, its store, and the statistics of their decisions.
pub(crate) struct Engine {
    pub policy: ArcSwap<Policy>,
    /// The policy that the engine was opened with. Most programs never replace it, and a decision can
    /// then borrow it without the two atomic operations that loading `policy` takes.
    first_policy: Arc<Policy>,
    is_policy_replaced: AtomicBool,
    pub store: Store,
    pub heartbeat: Heartbeat,
    pub traffic: Traffic,
    pub delay_queues: DelayQueues,
    /// How many decisions were made wholly or partly without the shared store.
    pub local_decisions: AtomicU64,
    /// The first thing, under this policy, that a trusted proxy wrote in place of a client's address.
    pub unreadable_address: Mutex<Option<String>>,
    /// Hashes the subjects of bans, for the cache of refusals.
    pub(super) hasher: DefaultHashBuilder,
}

impl Engine {
    /// Opens the store of `policy`. `keeps_traffic` is the default for `store.keep_traffic` in memory.
    pub(crate) async fn open(
        policy: Policy,
        clock: Clock,
        listener: Listener,
        keeps_traffic: bool,
    ) -> Result<Arc<Self>, StoreError> {
        let store = open_store(&policy, clock, listener).await?;
        let keeps_figures = policy.store.keep_traffic.unwrap_or(store.is_shared() || keeps_traffic);
        let traffic = Traffic::new(keeps_figures, store.is_shared());
        if let Some(folder) = &store.folder {
            folder.read_traffic(store.now(), |name, text| traffic.restore(name, text))?;
            folder.start_writing()?;
        }
        Self::new(policy, store, traffic)
    }

    /// An engine on a `store` that is open.
    pub(crate) fn new(
        policy: Policy,
        store: Store,
        traffic: Traffic,
    ) -> Result<Arc<Self>, StoreError> {
        let policy = Arc::new(policy);
        Ok(Arc::new(Self {
            heartbeat: Heartbeat::new(&policy)?,
            policy: ArcSwap::new(policy.clone()),
            first_policy: policy,
            is_policy_replaced: AtomicBool::new(false),
            store,
            traffic,
            delay_queues: DelayQueues::default(),
            local_decisions: AtomicU64::new(0),
            unreadable_address: Mutex::default(),
            hasher: DefaultHashBuilder::default(),
        }))
    }

    /// Puts `policy` in force, with the `[store]` of the present one.
    pub(crate) fn set_policy(&self, mut policy: Policy) {
        policy.store = self.policy.load().store.clone();
        self.heartbeat.follow(&policy);
        self.policy.store(Arc::new(policy));
        self.is_policy_replaced.store(true, Release);
        *self.unreadable_address.lock() = None;
    }

    /// Adds to a shared store what this node has counted without it. It runs until its task is aborted.
    pub(crate) async fn keep_sending_local_usage(&self) {
        if let Some(shared) = &self.store.shared {
            let (policy, store_time) = (|| self.policy.load_full(), || self.store.now());
            shared.local.keep_sending(&*shared.counters, policy, store_time).await;
        }
    }

    /// Calls `work` with the policy in force.
    #[inline(always)]
    pub(crate) fn with_policy<T>(&self, work: impl FnOnce(&Policy) -> T) -> T {
        let replaced;
        let policy = if self.is_policy_replaced.load(Acquire) {
            replaced = self.policy.load();
            &replaced
        } else {
            &self.first_policy
        };
        work(policy)
    }

    /// What turns subjects and ids into text that is safe to show.
    pub(crate) fn mask(&self) -> Arc<Mask> {
        self.store.mask.load_full()
    }

    /// Calls `work` with the present time and records. The records are locked meanwhile.
    #[inline(always)]
    pub(crate) fn with_context<T>(&self, work: impl FnOnce(&DecisionContext<'_>) -> T) -> T {
        work(&DecisionContext::new(self.store.replica.if_any().as_deref(), &|| self.store.now()))
    }

    /// Calls `work` with `request`, its body parsed, and the present time and records.
    #[inline(always)]
    pub(crate) fn with_request<T>(
        &self,
        request: &Request<'_>,
        work: impl FnOnce(&Request<'_>, &DecisionContext<'_>) -> T,
    ) -> T {
        let parsed = self.parse_body(request);
        let with_body = parsed.as_ref().map(|parsed| request.with_parsed_body(parsed));
        self.with_context(
            #[inline(always)]
            |context| work(with_body.as_ref().unwrap_or(request), context),
        )
    }

    /// What the rules and records want from the body of `request`.
    #[inline]
    pub(crate) fn body_plan(&self, request: &Request<'_>) -> BodyPlan {
        self.with_context(|context| BodyPlan::new(&self.policy.load(), request, context))
    }

    /// Parses the body of `request`, if it has one. The records are not locked meanwhile.
    #[inline(always)]
    pub(crate) fn parse_body(&self, request: &Request<'_>) -> Option<Box<ParsedBody>> {
        request.has_unparsed_body().then(
            #[inline(never)]
            || Box::new(self.body_plan(request).parse(request)),
        )
    }

    /// Keeps what a trusted proxy wrote in place of a client's address, for the operator.
    #[cold]
    pub(crate) fn note_unreadable_address(&self, entry: &str) {
        let mut first = self.unreadable_address.lock();
        if first.is_none() {
            *first = Some(printable(entry[..entry.floor_char_boundary(64)].trim()));
        }
    }
}
