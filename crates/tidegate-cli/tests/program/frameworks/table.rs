//! A table of spellings, and how its rows are checked.
//!
//! Each row is sent twice. It goes straight to the application, to check what the row says about
//! the framework. Then it goes through the gate, to check what the gate counts.

use std::net::SocketAddr;

use super::application::{Application, Framework};
use super::message::{Reply, Request};
use crate::gate::Gate;

pub(super) const ALL: &[Framework] =
    &[Framework::Django, Framework::Express, Framework::Laravel, Framework::Rails];
pub(super) const NONE: &[Framework] = &[];

/// The statuses with which the gate turns away a request that it cannot read with certainty.
const UNREADABLE: [u16; 3] = [400, 413, 415];

pub(super) struct Table {
    /// The rule's `match` and `key`, in TOML.
    pub rule: String,
    /// The handler that the rule guards.
    pub handler: &'static str,
    /// The value that the rows try to give the handler. It is empty if the handler reads none.
    pub value: &'static str,
    /// The plainest request that gives the handler a value. Its reply shows that value's count.
    pub plain_request: fn(value: &str) -> Request,
    pub rows: Vec<Row>,
}

pub(super) struct Row {
    kind: Kind,
    /// The frameworks, and the only ones, that give the table's value to the table's handler.
    reaches: &'static [Framework],
    request: Request,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Honest,
    Odd,
    Neighbour { handler: &'static str },
}

/// A request that ordinary clients send. The gate must pass it on, and count it exactly once.
pub(super) fn honest(reaches: &'static [Framework], request: Request) -> Row {
    Row { kind: Kind::Honest, reaches, request }
}

/// An unusual spelling. If it reaches the handler, the gate must count it or turn it away.
pub(super) fn odd(reaches: &'static [Framework], request: Request) -> Row {
    Row { kind: Kind::Odd, reaches, request }
}

/// A request that every framework gives to another handler. The gate must pass it on uncounted.
pub(super) fn neighbour(handler: &'static str, request: Request) -> Row {
    Row { kind: Kind::Neighbour { handler }, reaches: NONE, request }
}

impl Table {
    /// Returns a line for each row that fails.
    pub(super) async fn check(&self, application: &Application) -> Vec<String> {
        // A sliding log is exact, so nothing but a request changes what remains.
        let policy = format!(
            "[[rule]]\nname = 'guard'\nalgorithm = 'sliding-log'\nlimit = '1000/1h'\n{}",
            self.rule
        );
        let gate = Gate::before(application.address, &policy);
        let mut failures = Vec::new();
        for row in &self.rows {
            if let Err(problem) = self.check_row(row, application, gate.proxy()).await {
                let rule = self.rule.replace('\n', ", ");
                failures.push(format!("[{rule}] {}\n    {problem}", row.request));
            }
        }
        failures
    }

    async fn check_row(
        &self,
        row: &Row,
        application: &Application,
        gate: SocketAddr,
    ) -> Result<(), String> {
        let Some(direct) = row.request.send(application.address).await else {
            // That is how some servers refuse a request.
            if row.kind == Kind::Odd && !row.reaches.contains(&application.framework) {
                return Ok(());
            }
            return Err("the row is wrong: the framework hangs up".into());
        };
        let as_the_row_says = match row.kind {
            Kind::Neighbour { handler } => direct.handler() == Some(handler),
            Kind::Honest | Kind::Odd => {
                let reached =
                    direct.handler() == Some(self.handler) && direct.value() == self.value;
                reached == row.reaches.contains(&application.framework)
            }
        };
        if !as_the_row_says {
            return Err(format!("the row is wrong: {:?} answers {direct}", application.framework));
        }

        let value = match row.kind {
            Kind::Neighbour { .. } => self.value,
            _ if self.must_be_counted(&direct) => direct.value(),
            _ => return Ok(()),
        };
        let before = self.remaining(gate, value).await?;
        let reply = row.request.send(gate).await.ok_or("the gate hangs up")?;
        // The second reading is a counted request too.
        let counted = before - self.remaining(gate, value).await? - 1;

        let passed_on = reply.handler() == direct.handler() && reply.value() == direct.value();
        let right = match row.kind {
            Kind::Honest => passed_on && counted == 1,
            Kind::Neighbour { .. } => passed_on && counted == 0,
            Kind::Odd if passed_on => counted >= 1,
            // The gate may turn it away, or remove what made it reach the handler.
            Kind::Odd => {
                let turned_away = reply.handler().is_none() && UNREADABLE.contains(&reply.status);
                let disarmed = row.request.may_be_cleaned() && !self.must_be_counted(&reply);
                turned_away || disarmed
            }
        };
        if right { Ok(()) } else { Err(format!("the gate counts {counted}, and answers {reply}")) }
    }

    /// Whether the guarded handler ran, and read the table's value or a decoy.
    ///
    /// Those are all letters and digits. A value with punctuation left in it, such as `abc,1` from
    /// a framework that does not cut at the comma, names no account and has no plain spelling.
    fn must_be_counted(&self, reply: &Reply) -> bool {
        let value = reply.value();
        reply.handler() == Some(self.handler)
            && value.is_empty() == self.value.is_empty()
            && value.chars().all(|character| character.is_ascii_alphanumeric())
    }

    /// Sends the plain request for `value`, and returns what the rule has left for it afterwards.
    async fn remaining(&self, gate: SocketAddr, value: &str) -> Result<i64, String> {
        let plain = (self.plain_request)(value);
        let reply = plain.send(gate).await;
        let remaining = reply.as_ref().and_then(|reply| reply.header("x-ratelimit-remaining"));
        Ok(remaining.ok_or_else(|| format!("the gate does not count {plain}"))?.parse().unwrap())
    }
}
