//! Tickets: what a request has reserved, until its outcome is reported.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::key::Key;
use crate::policy::RuleId;
use crate::policy::failure::Spelling;

const VERSION: u8 = 1;
const CHECK_BYTES: usize = 8;

/// An allowed request that awaits its outcome. Any node of the fleet settles it, once.
///
/// It converts to and from text. The store keeps a *hold* under a digest of its rules,
/// keys and costs and a random number, and settling takes the hold. So an invented ticket settles
/// nothing, and nodes need no shared secret. Its holder is trusted, so keep it from clients.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "UncheckedTicket")]
pub struct Ticket {
    pub(crate) reservations: Reservations,
    /// For each attempt. The hold is with the first.
    pub(crate) receipts: Vec<Receipt>,
    /// It has no hold, because it never leaves the code that will report it once.
    #[serde(skip)]
    pub(crate) unheld: bool,
}

/// A ticket as it is read, which may have been changed.
#[derive(Deserialize)]
struct UncheckedTicket {
    reservations: Reservations,
    receipts: Vec<Receipt>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Reservations {
    pub nonce: [u8; 16],
    pub attempts: Vec<Reservation>,
    /// The request tried no password.
    pub bare: bool,
    pub is_head: bool,
    pub origin: Origin,
}

/// A request under one rule that awaits its outcome.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "EncodedReservation", into = "EncodedReservation")]
pub(crate) struct Reservation {
    pub rule: u64,
    pub key: Key,
    pub cost: u64,
    /// The count that was in force.
    pub count: u64,
    pub awaited: Awaited,
    pub spelling: Spelling,
    /// No password was found in the request, but it has a body and its rule is for a form.
    pub sends_a_form: bool,
}

/// An attempt as a ticket has it. Stores keep digests of this, so it can only gain variants.
#[derive(Serialize, Deserialize)]
struct EncodedReservation {
    rule: u64,
    key: Key,
    cost: u64,
    count: u64,
    awaited: EncodedAwaited,
}

/// The first three are those of [`Awaited`], for a request with nothing more to say of it.
#[derive(Serialize, Deserialize)]
enum EncodedAwaited {
    Failure { reserved: bool },
    Slot,
    Cost,
    Detailed { awaited: Awaited, spelling: Spelling, sends_a_form: bool },
}

/// What a rule waits to learn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Awaited {
    /// Whether the request failed.
    Failure { reserved: bool },
    /// That it is no longer in flight.
    Slot,
    /// What it cost in the end.
    Cost,
}

/// What the store did with an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Receipt {
    /// When, on the clock of the server that has its counters.
    pub at: u64,
    /// How much was in use before it.
    pub used: u64,
    pub in_memory: bool,
    /// It was over a flagging or shadow rule's limit, and so was not recorded.
    pub over: bool,
}

/// What a ban needs to know of the request that earns it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// Only if a rule has `ban_scope = "host"`.
    pub host: String,
    pub is_trusted_proxy: bool,
}

/// Text that is not a ticket, or is one that was changed or cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this is not a ticket that Tidegate gave out")]
pub struct InvalidTicket;

impl Ticket {
    /// Whether a failure rule is among those that await it.
    pub fn awaits_judgement(&self) -> bool {
        self.failure_rules().next().is_some()
    }

    /// The ids of the failure rules that await it.
    pub(crate) fn failure_rules(&self) -> impl Iterator<Item = u64> {
        let attempts = self.reservations.attempts.iter();
        attempts
            .filter(|attempt| matches!(attempt.awaited, Awaited::Failure { .. }))
            .map(|attempt| attempt.rule)
    }

    /// Adds the attempts of a `later` ticket for the same request. Neither may have a hold.
    #[doc(hidden)]
    pub fn join(&mut self, later: Self) {
        let own = self.reservations.attempts.drain(..).zip(self.receipts.drain(..));
        let mut all: Vec<_> =
            own.chain(later.reservations.attempts.into_iter().zip(later.receipts)).collect();
        // Settling expects the attempts under one rule side by side.
        all.sort_by_key(|(attempt, _)| attempt.rule);
        (self.reservations.attempts, self.receipts) = all.into_iter().unzip();
        // The later ticket was planned with all that is known of the request.
        (self.reservations.bare, self.reservations.origin) =
            (later.reservations.bare, later.reservations.origin);
    }

    /// Takes away the reset or the refund that the request could earn under these rules.
    #[doc(hidden)]
    pub fn loosen(&mut self, rules: &[RuleId]) {
        for attempt in &mut self.reservations.attempts {
            if attempt.spelling == Spelling::Strict && rules.contains(&RuleId(attempt.rule)) {
                attempt.spelling = Spelling::Loose;
            }
        }
    }

    /// Parts a ticket that has no hold into its slots and the rest, which are settled at different
    /// times.
    pub(crate) fn split(self) -> [Option<Self>; 2] {
        let Self {
            reservations: Reservations { attempts, nonce, bare, is_head, origin },
            receipts,
            unheld,
        } = self;
        let (slots, rest): (Vec<_>, _) = attempts
            .into_iter()
            .zip(receipts)
            .partition(|(attempt, _)| attempt.awaited == Awaited::Slot);
        [slots, rest].map(|part| {
            let (attempts, receipts): (Vec<_>, _) = part.into_iter().unzip();
            (!attempts.is_empty()).then(|| Self {
                reservations: Reservations {
                    attempts,
                    nonce,
                    bare,
                    is_head,
                    origin: origin.clone(),
                },
                receipts,
                unheld,
            })
        })
    }
}

impl TryFrom<UncheckedTicket> for Ticket {
    type Error = InvalidTicket;

    fn try_from(
        UncheckedTicket { reservations, receipts }: UncheckedTicket,
    ) -> Result<Self, InvalidTicket> {
        let attempts = reservations.attempts.len();
        if !(1..=crate::decide::plan::MAX_ATTEMPTS).contains(&attempts)
            || receipts.len() != attempts
        {
            return Err(InvalidTicket);
        }
        Ok(Self { reservations, receipts, unheld: false })
    }
}

impl From<Reservation> for EncodedReservation {
    fn from(
        Reservation { rule, key, cost, count, awaited, spelling, sends_a_form }: Reservation,
    ) -> Self {
        let awaited = match awaited {
            _ if spelling != Spelling::Strict || sends_a_form => {
                EncodedAwaited::Detailed { awaited, spelling, sends_a_form }
            }
            Awaited::Failure { reserved } => EncodedAwaited::Failure { reserved },
            Awaited::Slot => EncodedAwaited::Slot,
            Awaited::Cost => EncodedAwaited::Cost,
        };
        Self { rule, key, cost, count, awaited }
    }
}

impl From<EncodedReservation> for Reservation {
    fn from(EncodedReservation { rule, key, cost, count, awaited }: EncodedReservation) -> Self {
        let plain = |awaited| (awaited, Spelling::Strict, false);
        let (awaited, spelling, sends_a_form) = match awaited {
            EncodedAwaited::Failure { reserved } => plain(Awaited::Failure { reserved }),
            EncodedAwaited::Slot => plain(Awaited::Slot),
            EncodedAwaited::Cost => plain(Awaited::Cost),
            EncodedAwaited::Detailed { awaited, spelling, sends_a_form } => {
                (awaited, spelling, sends_a_form)
            }
        };
        Self { rule, key, cost, count, awaited, spelling, sends_a_form }
    }
}

impl Reservations {
    pub(crate) fn digest(&self) -> [u64; 2] {
        let digest = blake3::hash(&postcard::to_allocvec(self).expect("a vector takes any bytes"));
        std::array::from_fn(|half| u64::from_le_bytes(digest.as_bytes().as_chunks().0[half]))
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = postcard::to_allocvec(&(VERSION, self)).map_err(|_| fmt::Error)?;
        bytes.extend(check(&bytes));
        f.write_str(&URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl FromStr for Ticket {
    type Err = InvalidTicket;

    fn from_str(text: &str) -> Result<Self, InvalidTicket> {
        let bytes = URL_SAFE_NO_PAD.decode(text.trim()).map_err(|_| InvalidTicket)?;
        let (body, _) = bytes
            .split_last_chunk()
            .filter(|(body, given)| check(body) == **given)
            .ok_or(InvalidTicket)?;
        match postcard::from_bytes::<(u8, Self)>(body) {
            Ok((VERSION, ticket)) => Ok(ticket),
            _ => Err(InvalidTicket),
        }
    }
}

/// It only tells a damaged ticket from a settled one: the hold is what defeats forgery.
fn check(body: &[u8]) -> [u8; CHECK_BYTES] {
    *blake3::hash(body).as_bytes().first_chunk().expect("a digest has 32 bytes")
}
