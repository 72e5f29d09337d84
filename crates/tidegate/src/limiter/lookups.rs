//! Looking at the traffic, the counters, and how a request would be decided.

use tidegate_core::redact::Redactor;
use tidegate_core::request::Request;

use super::handle::Limiter;
use crate::engine::Engine;
use crate::error::Error;
use crate::operator::counters::counter_usage;
use crate::operator::identify::identify;
use crate::operator::support::findings;
use crate::operator::{CounterName, Explanation, Findings, Usage, explain};
use crate::stats::{Period, PeriodFrames, Recorder, Totals, TrafficView};

impl Limiter {
    /// Returns how much of its limit a key has used. It charges nothing.
    pub async fn usage(&self, counter: &CounterName) -> Result<Usage, Error> {
        counter_usage(self.engine(), counter).await
    }

    /// Says which rules match `request`, which counts apply and why. It charges nothing.
    pub async fn explain(&self, request: &Request<'_>) -> Result<Explanation, Error> {
        explain(self.engine(), request).await
    }

    /// Returns whether a ban or the deny list covers `request`. It charges nothing, and does not ask
    /// the store. Use it to end a long connection, such as a WebSocket.
    pub fn is_blocked(&self, request: &Request<'_>) -> bool {
        let engine = self.engine();
        let policy = engine.policy.load();
        engine.with_request(request, |request, context| policy.blocks(request, context))
    }

    /// Calls `work` with what copies requests without their secrets, for a log. All the nodes of a
    /// fleet give a value the same pseudonym.
    pub fn with_redactor<T>(&self, work: impl FnOnce(&Redactor<'_>) -> T) -> T {
        let engine = self.engine();
        engine.with_policy(|policy| work(&Redactor { policy, mask: &engine.store.mask.load() }))
    }

    /// Finds all that blocks a client, from the code on a refusal or from any one of its keys.
    pub async fn why(&self, client: &str) -> Result<Findings, Error> {
        findings(self.engine(), &identify(self.engine(), client).await?).await
    }

    /// Returns figures on the fleet's traffic. In memory they are kept only with
    /// `store.keep_traffic = true`.
    pub async fn traffic(&self, period: Period) -> TrafficView {
        let Engine { store, traffic, .. } = &*self.engine;
        let now = store.now();
        traffic.close_slice(now);
        let PeriodFrames { charted, ranked } = period.frames(now);

        if let Some(fleet) = &store.fleet {
            fleet.send_traffic(traffic).await;
            if let Ok(frames) = fleet.frames(&charted, &ranked).await {
                return TrafficView::new(
                    charted[0],
                    &frames.charted,
                    &frames.ranked,
                    &self.engine.mask(),
                );
            }
        }
        let own = TrafficView::new(
            charted[0],
            &traffic.frames(&charted),
            &traffic.frames(&ranked),
            &self.engine.mask(),
        );
        TrafficView { only_this_node: store.is_shared(), ..own }
    }

    /// Returns what this node has decided since it started, if it keeps the
    /// [`traffic`](Self::traffic) figures.
    pub fn totals(&self) -> Option<Totals> {
        self.engine.traffic.close_slice(self.engine.store.now());
        self.engine.traffic.recorder.as_ref().map(Recorder::totals)
    }
}
