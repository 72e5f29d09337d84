//! Serves HTTP/2 on one connection.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use hyper::rt::Executor;
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::client_socket::ClientSocket;
use super::handler::{ConnectionState, Handler, Peer};
use super::http2_input::{Http2Input, PREFACE};
use super::request::OpenRequest;
use crate::capacity::{HTTP2_WINDOW, Occupant};
use crate::socket::{Duplex, MAX_HEAD_BYTES};

/// About how much more memory an idle connection takes over HTTP/2 than over HTTP/1.
const HTTP2_MEMORY: usize = 32 << 10;
/// How much of one response may wait in its connection.
const MAX_SEND_BUFFER: usize = 64 << 10;

/// Runs each stream in a task of its own, as the occupant that its request has just registered.
#[derive(Clone, Default)]
struct StreamSpawner(Arc<Mutex<Option<Arc<Occupant>>>>);

/// Returns whether a client without TLS speaks HTTP/2, which it then begins with its preface.
pub(super) async fn starts_with_preface(socket: &mut ClientSocket) -> io::Result<bool> {
    while socket.unread().len() < PREFACE.len() && PREFACE.starts_with(socket.unread()) {
        socket.read_ahead().await?;
    }
    Ok(socket.unread().starts_with(PREFACE))
}

/// Serves streams until the connection ends.
pub(super) async fn serve<S: ConnectionState>(
    stream: impl Duplex,
    handler: Arc<impl Handler<S>>,
    peer: Peer<S>,
    occupant: &Arc<Occupant>,
) {
    occupant.count_memory(HTTP2_MEMORY);
    let spawner = StreamSpawner::default();
    let shared = Arc::new((handler, peer));
    let service = service_fn(|request| {
        let shared = shared.clone();
        let request = OpenRequest::begin(request, occupant, &*shared.0, &shared.1);
        *spawner.0.lock() = Some(request.exchange.occupant.clone());
        async move { request.respond(&*shared.0, &shared.1).await }
    });
    let stream = Http2Input::new(stream, occupant.clone());
    let mut connection = pin!(
        Builder::new(spawner.clone())
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .initial_connection_window_size(HTTP2_WINDOW as u32)
            .initial_stream_window_size(HTTP2_WINDOW as u32)
            .max_send_buf_size(MAX_SEND_BUFFER)
            .serve_connection(TokioIo::new(stream), service)
    );

    if occupant.unless_finishing(&mut connection).await.is_none() {
        connection.as_mut().graceful_shutdown();
        // An error is the client's doing, and hyper has told it so.
        let _ = connection.await;
    }
}

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for StreamSpawner {
    fn execute(&self, stream: F) {
        // hyper has other tasks only for an accepted CONNECT, and no listener accepts one.
        let Some(occupant) = self.0.lock().take() else { return };
        let mut stream = Box::pin(stream);
        tokio::spawn(async move { occupant.run(stream.as_mut()).await });
    }
}
