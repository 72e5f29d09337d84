//! Sends real bursts through the gate, either side of a window's edge, and shows what passed.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tidegate_core::units::Limit;
use tidegate_server::Upstream;
use tokio::time::{Instant, sleep_until};

use super::client;

pub(super) struct Experiment {
    gate: Upstream,
    limit: Limit,
}

impl Experiment {
    pub(super) fn new(gate: SocketAddr, limit: Limit) -> anyhow::Result<Self> {
        Ok(Self { gate: client::connect(gate)?, limit })
    }

    pub(super) async fn page(&self) -> String {
        let run = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let (fixed, sliding) =
            tokio::join!(self.row("fixed-window", run), self.row("sliding-log", run));
        let times =
            self.bursts().map(|(at, _)| format!("<th>at {:.1} s", at.as_secs_f32())).concat();
        let content = format!(
            "<p>Both rules allow {}. The same bursts just went through the gate to each: \
             ● passed, ○ was refused.</p>\
             <table><tr><th>algorithm{times}<th>passed{fixed}{sliding}</table>\
             <p>A fixed window forgets everything at its edge, so nearly twice the limit can pass in \
             a moment. A sliding log looks back one period from every request, and so does the \
             default, <code>sliding-window</code>.</p>\
             <p><a href=\"/edge\">Run it again</a> · <a href=\"/\">Back</a></p>",
            self.limit
        );
        tidegate::http::page("Why the algorithm matters", &content)
    }

    /// Returns the time and the size of each burst. One request opens the window, the rest of the
    /// limit is sent just before the window ends, and the whole limit again just after.
    fn bursts(&self) -> [(Duration, u64); 3] {
        let period = self.limit.period.duration();
        let count = self.limit.count;
        [(Duration::ZERO, 1), (period * 3 / 4, count - 1), (period * 11 / 10, count)]
    }

    async fn row(&self, algorithm: &str, run: u128) -> String {
        let mut row = format!("<tr><td><code>{algorithm}</code>");
        let mut passed = 0;
        let mut opened = None;
        for (at, requests) in self.bursts() {
            sleep_until(opened.unwrap_or_else(Instant::now) + at).await;
            row += "<td>";
            for _ in 0..requests {
                let request = http::Request::get(format!("/edge/{algorithm}?run={run}"))
                    .body(Default::default());
                let answer = self.gate.fetch(request.expect("the target is plain")).await;
                let passes = answer.is_ok_and(|(status, _)| status.is_success());
                row += if passes { "●" } else { "○" };
                passed += u64::from(passes);
            }
            opened.get_or_insert_with(Instant::now);
        }
        format!("{row}<td>{passed}")
    }
}
