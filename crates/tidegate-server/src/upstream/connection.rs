//! One HTTP/1.1 connection to a server.
//!
//! It has no task of its own. Whoever waits for its response drives it, which saves passing each
//! request and response between two tasks.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, Sleep, sleep_until};

use super::connector::Connector;
use super::stream::{NextRequest, ServerStream};
use crate::body::OutgoingBody;
use crate::capacity::SocketPermit;
use crate::socket::Upgraded;

/// The largest head of a response, and the largest piece of its body. The kernel sends up to a little
/// under 64 KiB as one unit, so a full 64 KiB would cost it twice the work.
const BUFFER_BYTES: usize = 63 << 10;

/// The largest number of headers in a response.
const MAX_HEADERS: usize = 1_000;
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
    /// Deadlines are seldom reached, so it is moved only when it has gone off too early.
    timer: Pin<Box<Sleep>>,
    /// It comes last, so that it is given back only once the socket is closed.
    pub permit: Option<SocketPermit>,
}

/// A server has stalled for too long.
pub(super) struct TimedOut;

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
            .max_buf_size(BUFFER_BYTES)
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
            timer: Box::pin(sleep_until(now)),
            permit: None,
        }))
    }

    /// Drives the connection until `poll_result` is ready, or until the `deadline`, if there is one.
    /// The deadline may move, but never back.
    ///
    /// Only the connection's own work may be able to make the result ready.
    pub(super) fn poll_until<T>(
        &mut self,
        context: &mut Context<'_>,
        mut poll_result: impl FnMut(&mut Context<'_>) -> Poll<T>,
        mut deadline: Option<impl FnMut() -> Instant>,
    ) -> Poll<Result<T, TimedOut>> {
        // The result is looked at after each round, so it needs to wake nobody. It must then not
        // be told to give way either, since that too relies on its waker.
        let mut result = pin!(unconstrained(poll_fn(&mut poll_result)));
        let mut poll_result = || result.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        for _ in 0..MAX_ROUNDS {
            if let Poll::Ready(result) = poll_result() {
                return Poll::Ready(Ok(result));
            }
            if self.do_pending_work() {
                continue;
            }
            if deadline.as_mut().is_some_and(|deadline| self.has_reached(deadline)) {
                return Poll::Ready(Err(TimedOut));
            }
            if self.has_ended {
                // Dropping it fails whatever still waits for it.
                if self.protocol.take().is_some() {
                    continue;
                }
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

    /// Waits until the rest of the request is sent, or until the `deadline`. Returns whether the
    /// connection is then ready.
    pub(super) fn poll_ready(
        &mut self,
        context: &mut Context<'_>,
        deadline: impl FnMut() -> Instant,
    ) -> Poll<bool> {
        let timed_out = self.poll_until(context, |_| Poll::<()>::Pending, Some(deadline));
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

    /// Does the reading and writing that has become possible. Returns whether there was any.
    fn do_pending_work(&mut self) -> bool {
        let has_work = self.signal.take() && !self.has_ended;
        if has_work && let Some(protocol) = &mut self.protocol {
            // An error also reaches the response or its body.
            let mut context = Context::from_waker(&self.waker);
            self.has_ended = protocol.poll_without_shutdown(&mut context).is_ready();
        }
        has_work
    }

    /// Returns whether the `deadline` has passed. If not, the signal is raised by then.
    fn has_reached(&mut self, mut deadline: impl FnMut() -> Instant) -> bool {
        while self.timer.as_mut().poll(&mut Context::from_waker(&self.waker)).is_ready() {
            let deadline = deadline();
            if self.timer.deadline() >= deadline {
                return true;
            }
            self.timer.as_mut().reset(deadline);
        }
        false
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
