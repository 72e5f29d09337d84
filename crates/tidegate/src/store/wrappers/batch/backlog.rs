//! What is left to do after calls have failed.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::list::{BatchReply, BatchedList, IfUnanswered, LONGEST_QUEUE, gather};
use super::store::BatchStore;

/// The calls of one lane whose result is unknown, and the lists that are still to be applied.
pub(super) struct Backlog<S: BatchStore> {
    calls: Mutex<VecDeque<UnknownCall<S>>>,
    lists: Mutex<VecDeque<BatchedList<S::Place>>>,
    added: Notify,
}

pub(super) struct UnknownCall<S: BatchStore> {
    pub call: S::Call,
    lists: Vec<BatchedList<S::Place>>,
    failed: Instant,
}

/// The next thing to do.
pub(super) enum Work<S: BatchStore> {
    Resolve(UnknownCall<S>),
    Send(Vec<BatchedList<S::Place>>),
}

impl<S: BatchStore> Backlog<S> {
    pub(super) fn new() -> Self {
        Self { calls: Mutex::default(), lists: Mutex::default(), added: Notify::new() }
    }

    /// Waits for work. Unknown calls come first, so that a hit is taken back before the one that
    /// replaces it is added.
    pub(super) async fn next(&self) -> Work<S> {
        loop {
            if let Some(work) = self.take_work() {
                return work;
            }
            self.added.notified().await;
        }
    }

    /// Adds a list that is to be sent. It is dropped if too many are waiting.
    pub(super) fn add(&self, list: BatchedList<S::Place>) {
        let mut lists = self.lists.lock();
        if lists.len() < LONGEST_QUEUE {
            lists.push_back(list);
            self.added.notify_one();
        }
    }

    /// Keeps those of `lists` that must be applied, now that a call has not done so.
    pub(super) fn add_unapplied(&self, lists: impl IntoIterator<Item = BatchedList<S::Place>>) {
        for mut list in lists {
            list.tell_of_failure();
            if list.keeps_trying() && !list.is_outdated() {
                self.add(list);
            }
        }
    }

    /// Adds a `call` that may have applied `lists`.
    pub(super) fn add_unknown(&self, call: S::Call, mut lists: Vec<BatchedList<S::Place>>) {
        lists.iter_mut().for_each(BatchedList::tell_of_failure);
        self.put_back(UnknownCall { call, lists, failed: Instant::now() });
    }

    /// Keeps a call that is still unknown, for as long as the store can tell what became of it.
    pub(super) fn put_back(&self, call: UnknownCall<S>) {
        let mut calls = self.calls.lock();
        if call.is_remembered() && calls.len() < LONGEST_QUEUE {
            calls.push_back(call);
            self.added.notify_one();
        } else {
            call.give_up();
        }
    }

    /// Acts on the `reply` that `call` had, or on its having changed nothing.
    pub(super) fn conclude(&self, call: UnknownCall<S>, reply: Option<BatchReply>) {
        let Some(reply) = reply else {
            return if call.is_remembered() {
                self.add_unapplied(call.lists)
            } else {
                call.give_up()
            };
        };
        for (list, reply) in reply.split(call.lists) {
            if !matches!(list.if_unanswered, IfUnanswered::Undo) {
                list.answer(reply);
            } else if let Some(undoing) = BatchedList::undoing(list.items, &reply, |_| true) {
                self.lists.lock().push_front(undoing);
            }
        }
    }

    /// Fails the waiting lists whose callers can try again by themselves.
    pub(super) fn fail_waiting(&self) {
        self.lists.lock().retain(BatchedList::keeps_trying);
    }

    fn take_work(&self) -> Option<Work<S>> {
        if let Some(call) = self.calls.lock().pop_front() {
            return Some(Work::Resolve(call));
        }
        let mut lists = self.lists.lock();
        let waiting = lists.len();
        (waiting > 0).then(|| Work::Send(gather(std::iter::from_fn(|| lists.pop_front()), waiting)))
    }
}

impl<S: BatchStore> UnknownCall<S> {
    fn is_remembered(&self) -> bool {
        self.failed.elapsed() < S::REMEMBERS_CALLS_FOR
    }

    /// Takes the call to have been applied, so that nothing of it is applied twice.
    fn give_up(self) {
        let items = self.lists.iter().flat_map(|list| &list.items);
        let readings = items.map(|_| Default::default()).collect();
        BatchReply { now: 0, readings }.deliver(self.lists);
    }
}
