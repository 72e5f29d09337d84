//! Tickets: what a request has reserved, until its outcome is reported.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::charge::{Charge, CounterKind, Op};
use crate::counter::{Shape, Terms};
use crate::key::Key;
use crate::policy::Rule;
use crate::policy::failure::Spelling;

const VERSION: u8 = 1;
const CHECK_BYTES: usize = 8;
/// How many counters of one request may await its outcome. Settling takes several charges for each.
pub(super) const MAX_RESERVATIONS: usize = 1_024;

/// An allowed request that awaits its outcome. Any node of the fleet settles it, once.
///
/// It converts to and from text. The store keeps a marker under a digest of the ticket's rules,
/// keys and costs and a random number, and settling deletes the marker. So an invented ticket
/// settles nothing, and nodes need no shared secret. Whoever has it is trusted, so keep it from clients.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "UncheckedTicket")]
pub struct Ticket {
    #[serde(rename = "claims")]
    pub(crate) reservations: Reservations,
    /// One for each reservation. The ticket's marker is stored with the first.
    pub(crate) receipts: Vec<Receipt>,
}

/// A ticket as it is read, which may have been changed.
#[derive(Deserialize)]
struct UncheckedTicket {
    #[serde(rename = "claims")]
    reservations: Reservations,
    receipts: Vec<Receipt>,
}

/// All that one request has reserved, and what settling needs to know of that request.
///
/// Programs may keep tickets as JSON, so the names that serde uses here and in [`Ticket`] are fixed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Reservations {
    pub nonce: [u8; 16],
    #[serde(rename = "attempts")]
    pub items: Vec<Reservation>,
    /// Whether the request has no password in its headers, and none was found in its body.
    #[serde(rename = "bare")]
    pub tries_no_password: bool,
    pub is_head: bool,
    pub origin: Origin,
}

/// What a request has reserved on one counter, until its outcome is known.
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

/// A reservation as a ticket has it. Stores keep digests of this, so it can only gain variants.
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

/// What the store did with a reservation.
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

impl TryFrom<UncheckedTicket> for Ticket {
    type Error = InvalidTicket;

    fn try_from(
        UncheckedTicket { reservations, receipts }: UncheckedTicket,
    ) -> Result<Self, InvalidTicket> {
        let count = reservations.items.len();
        if !(1..=MAX_RESERVATIONS).contains(&count) || receipts.len() != count {
            return Err(InvalidTicket);
        }
        Ok(Self { reservations, receipts })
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
    /// An operation on the ticket's marker: a counter of one, beside those of the first reservation.
    pub(crate) fn ticket_charge<'p>(&self, rule: &'p Rule, op: Op, life: u64) -> Charge<'p> {
        Charge {
            rule,
            kind: CounterKind::Ticket(self.digest()),
            key: self.items[0].key.clone(),
            op,
            cost: 1,
            terms: Terms { capacity: 1, count: 1, period: life, shape: Shape::Fixed },
            in_memory: false,
        }
    }

    fn digest(&self) -> [u64; 2] {
        let digest = blake3::hash(&postcard::to_vec(self).expect("a vector takes any bytes"));
        std::array::from_fn(|half| u64::from_le_bytes(digest.as_bytes().as_chunks().0[half]))
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = postcard::to_vec(&(VERSION, self)).map_err(|_| fmt::Error)?;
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

/// A checksum, which tells a damaged ticket from a settled one. It is the stored marker that defeats forgery.
fn check(body: &[u8]) -> [u8; CHECK_BYTES] {
    *blake3::hash(body).as_bytes().first_chunk().expect("a digest has 32 bytes")
}
