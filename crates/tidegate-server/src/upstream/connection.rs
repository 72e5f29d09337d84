//! One HTTP/1.1 connection to a server.
//!
//! It has no task of its own. Whoever waits for its response drives it, which saves passing each
//! request and response between two tasks.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep_until};

use super::connector::Connector;
use super::stream::{NextRequest, ServerStream};
use crate::body::OutgoingBody;
use crate::capacity::SocketPermit;
use crate::socket::{MAX_HEAD_BYTES, MAX_HEADERS, Upgraded};

/// How many rounds of work a connection does before other tasks get a turn.
const MAX_ROUNDS: usize = 8;

/// One HTTP/1.1 connection to a server.
pub(super) struct Connection {
    pub connector: Arc<Connector>,
    pub sender: SendRequest<OutgoingBody>,
    pub next_request: NextRequest,
    /// When its last response began. The server's idle timeout can have started no earlier.
    pub last_response: Instant,
    protocol: Option<http1::Connection<TokioIo<ServerStream>, OutgoingBody>>,
    has_ended: bool,
    signal: Arc<Signal>,
    /// Wakes the `signal`.
    waker: Waker,
    timer: Timer,
    /// It comes last, so that it is given back only once the socket is closed.
    pub permit: Option<SocketPermit>,
}

/// A timer for deadlines that are seldom reached. It is moved only when it has gone off too early.
pub(super) struct Timer(Pin<Box<Sleep>>);

/// Notes that a connection has work to do, and wakes the task that is waiting for it.
#[derive(Default)]
struct Signal(Mutex<SignalState>);

#[derive(Default)]
enum SignalState {
    #[default]
    Raised,
    Quiet,
    AwaitedBy(Waker),
}

impl Connection {
    pub(super) async fn open(connector: &Arc<Connector>) -> io::Result<Box<Self>> {
        let next_request = NextRequest::default();
        let stream = ServerStream::open(connector, next_request.clone()).await?;
        let (sender, protocol) = http1::Builder::new()
            .max_buf_size(MAX_HEAD_BYTES)
            .max_headers(MAX_HEADERS)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
        let signal = Arc::new(Signal::default());
        let now = Instant::now();
        Ok(Box::new(Self {
            connector: connector.clone(),
            sender,
            next_request,
            last_response: now,
            protocol: Some(protocol),
            has_ended: false,
            waker: signal.clone().into(),
            signal,
            timer: Timer(Box::pin(sleep_until(now))),
            permit: None,
        }))
    }

    /// Drives the connection until `poll_result` is ready.
    pub(super) fn poll_until<T>(
        &mut self,
        context: &mut Context<'_>,
        mut poll_result: impl FnMut(&mut Context<'_>, &mut Timer) -> Poll<T>,
    ) -> Poll<T> {
        for _ in 0..MAX_ROUNDS {
            self.do_pending_work();
            let result = poll_result(&mut Context::from_waker(&self.waker), &mut self.timer);
            if result.is_ready() {
                return result;
            }
            if self.has_ended {
                // Dropping it fails whatever still waits for it.
                self.protocol = None;
            }
            if self.signal.wait(context.waker()) {
                return Poll::Pending;
            }
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    /// Returns whether the connection can take a request. A server may have closed an idle one.
    pub(super) fn is_ready(&mut self) -> bool {
        self.do_pending_work();
        !self.has_ended && self.sender.is_ready()
    }

    /// Waits until the rest of the request is sent. Returns whether the connection is then ready.
    /// `deadline` says how long to wait, and may move.
    pub(super) fn poll_ready(
        &mut self,
        context: &mut Context<'_>,
        deadline: impl Fn() -> Instant,
    ) -> Poll<bool> {
        let timed_out = self.poll_until(context, |context, timer| timer.poll(context, &deadline));
        if self.has_ended || self.sender.is_ready() || timed_out.is_ready() {
            return Poll::Ready(self.is_ready());
        }
        Poll::Pending
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Returns the socket, after the server has switched protocols.
    pub(super) fn into_upgraded(self) -> Option<Upgraded> {
        let parts = self.protocol?.into_parts();
        Some(Upgraded { stream: parts.io.into_inner().into_socket()?, received: parts.read_buf })
    }

    fn do_pending_work(&mut self) {
        if self.signal.take()
            && !self.has_ended
            && let Some(protocol) = &mut self.protocol
        {
            // An error also reaches the response or its body.
            let mut context = Context::from_waker(&self.waker);
            self.has_ended = protocol.poll_without_shutdown(&mut context).is_ready();
        }
    }
}

impl Timer {
    /// Waits for the time that `deadline` gives, which must never move back.
    pub(super) fn poll(
        &mut self,
        context: &mut Context<'_>,
        deadline: impl Fn() -> Instant,
    ) -> Poll<()> {
        while self.0.as_mut().poll(context).is_ready() {
            let deadline = deadline();
            if self.0.deadline() >= deadline {
                return Poll::Ready(());
            }
            self.0.as_mut().reset(deadline);
        }
        Poll::Pending
    }
}

impl Signal {
    /// Returns whether the signal was raised, and lowers it.
    fn take(&self) -> bool {
        matches!(std::mem::replace(&mut *self.0.lock(), SignalState::Quiet), SignalState::Raised)
    }

    /// Has the signal wake `task`. Returns false if it is raised already.
    fn wait(&self, task: &Waker) -> bool {
        let mut state = self.0.lock();
        let is_quiet = !matches!(*state, SignalState::Raised);
        if is_quiet {
            *state = SignalState::AwaitedBy(task.clone());
        }
        is_quiet
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let state = std::mem::take(&mut *self.0.lock());
        if let SignalState::AwaitedBy(task) = state {
            task.wake();
        }
    }
}
