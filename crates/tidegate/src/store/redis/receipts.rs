//! The names under which Redis keeps the replies to a node's latest calls.
//!
//! A call that changes anything stores its reply as a receipt, in a field that a later call reuses. If the
//! reply is lost, the node looks the receipt up. If there is none it stores a fence, which stops the call
//! should that still arrive.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::layout::Field;

/// The field of a receipt. Its length tells it from a counter and from a chunk.
pub(super) type ReceiptField = [u8; 16];

/// Gives each call of a node its names.
pub(super) struct Receipts {
    /// Random, and so differs from that of every other node.
    node: [u8; 8],
    next_call: AtomicU64,
    lanes: Vec<Arc<Mutex<Numbers>>>,
}

/// The numbers of the receipt fields that one lane has used.
#[derive(Default)]
struct Numbers {
    free: Vec<u32>,
    count: u32,
}

/// The names of one call. No other call overwrites its receipt until this is dropped.
pub(super) struct CallId {
    /// The field of the call's fence, which also starts its receipt.
    pub fence: Field,
    pub receipt: ReceiptField,
    receipt_number: u32,
    numbers: Arc<Mutex<Numbers>>,
}

impl Receipts {
    pub(super) fn new(lanes: usize) -> Result<Self, getrandom::Error> {
        Ok(Self {
            node: getrandom::u64()?.to_le_bytes(),
            next_call: 0.into(),
            lanes: (0..lanes).map(|_| Arc::default()).collect(),
        })
    }

    /// Returns the names for a new call in `lane`.
    pub(super) fn next_call(&self, lane: usize) -> CallId {
        let numbers = self.lanes[lane].clone();
        let receipt_number = numbers.lock().take();
        let fence = self.name(self.next_call.fetch_add(1, Relaxed));
        let receipt = self.name((lane as u64) << 32 | u64::from(receipt_number));
        CallId { fence, receipt, receipt_number, numbers }
    }

    fn name<const N: usize>(&self, number: u64) -> [u8; N] {
        let bytes = [self.node, number.to_le_bytes()];
        std::array::from_fn(|index| bytes.as_flattened()[index])
    }
}

impl Numbers {
    fn take(&mut self) -> u32 {
        self.free.pop().unwrap_or_else(|| {
            self.count += 1;
            self.count - 1
        })
    }
}

impl Drop for CallId {
    fn drop(&mut self) {
        self.numbers.lock().free.push(self.receipt_number);
    }
}
