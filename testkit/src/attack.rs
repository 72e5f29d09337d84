//! Clients on loopback that hold on to a gate's connections and memory.
//!
//! The site behind the gate must have a large or endless response at `/endless`, and must read the
//! body of a request to `/upload`. The gate must have a rule with a `form` key on `/login`.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::http2;

/// How long an attacker rests before it opens a connection in place of one that has been closed.
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);
const TRICKLE_PAUSE: Duration = Duration::from_millis(200);
const STREAMS: u32 = 200;

/// What one connection of an attacker does.
#[derive(Clone, Copy, Debug)]
pub enum Attack {
    /// It sends nothing.
    Silent,
    /// It sends 60 kB of a head, and then a byte at a time.
    TrickledHead,
    /// It trickles a body that is streamed to the site.
    StalledUpload,
    /// It sends most of a megabyte that the gate must read whole, and trickles the rest.
    StalledForm,
    /// It asks for a large response, and takes a little of it now and then.
    SlowReader,
    /// It opens 200 HTTP/2 streams, each with a 60 kB head and a body that never comes.
    LargeHttp2Heads,
    /// It begins an HTTP/2 head that is far larger once decoded, and never ends it.
    UnfinishedHttp2Head,
    /// It asks for a large response on 200 HTTP/2 streams, and lets each send one byte.
    StalledHttp2Streams,
    /// It asks for a large response on 200 HTTP/2 streams with wide windows, and reads nothing.
    UnreadHttp2Streams,
    /// It opens HTTP/2 streams and cancels them, over and over.
    Http2Resets,
}

/// Attackers that keep their connections open, and open them again, until this is dropped.
#[derive(Default)]
pub struct Siege {
    attackers: JoinSet<()>,
    ended: Arc<AtomicUsize>,
}

impl Siege {
    /// Adds `count` connections from the loopback address `from` to the gate at `gate`.
    pub fn add(&mut self, attack: Attack, count: usize, from: Ipv4Addr, gate: SocketAddr) {
        assert!(gate.ip().is_loopback());
        rlimit::increase_nofile_limit(u64::MAX).unwrap();
        for _ in 0..count {
            let ended = self.ended.clone();
            self.attackers.spawn(async move {
                loop {
                    // Every attack ends in an error, when the gate closes its connection.
                    let _ = attack.run(from, gate).await;
                    ended.fetch_add(1, Relaxed);
                    sleep(RECONNECT_PAUSE).await;
                }
            });
        }
    }

    /// How many of its connections the gate has closed.
    pub fn closed_connections(&self) -> usize {
        self.ended.load(Relaxed)
    }
}

/// Connects to `to` from the loopback address `from`.
pub async fn connect_from(from: Ipv4Addr, to: SocketAddr) -> io::Result<TcpStream> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((from, 0).into())?;
    socket.connect(to).await
}

impl Attack {
    /// Every attack.
    pub const ALL: [Self; 10] = [
        Self::Silent,
        Self::TrickledHead,
        Self::StalledUpload,
        Self::StalledForm,
        Self::SlowReader,
        Self::LargeHttp2Heads,
        Self::UnfinishedHttp2Head,
        Self::StalledHttp2Streams,
        Self::UnreadHttp2Streams,
        Self::Http2Resets,
    ];

    /// Whether each of its connections has 200 HTTP/2 streams.
    pub fn has_many_streams(self) -> bool {
        matches!(
            self,
            Self::LargeHttp2Heads
                | Self::StalledHttp2Streams
                | Self::UnreadHttp2Streams
                | Self::Http2Resets
        )
    }

    async fn run(self, from: Ipv4Addr, gate: SocketAddr) -> io::Result<()> {
        let mut socket = connect_from(from, gate).await?;
        // Thousands of closed connections must not use up the ports of an address.
        socket.set_zero_linger()?;
        let post =
            |path| format!("POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: 1000000\r\n\r\n");
        let padding = |length| "x".repeat(length);
        match self {
            Self::Silent => {}
            Self::TrickledHead => {
                return trickle(
                    socket,
                    format!("GET / HTTP/1.1\r\nHost: a\r\nX: {}", padding(60_000)),
                )
                .await;
            }
            Self::StalledUpload => return trickle(socket, post("/upload")).await,
            Self::StalledForm => return trickle(socket, post("/login") + &padding(900_000)).await,
            Self::SlowReader => {
                socket.write_all(b"GET /endless HTTP/1.1\r\nHost: a\r\n\r\n").await?;
                while socket.read(&mut [0; 100]).await? > 0 && socket.take_error()?.is_none() {
                    sleep(TRICKLE_PAUSE).await;
                }
                return Ok(());
            }
            Self::LargeHttp2Heads => {
                socket.write_all(&http2::preface(65_535)).await?;
                let padding = padding(60_000);
                for nth in 0..STREAMS {
                    socket
                        .write_all(&http2::request(nth, "POST /login", &[("x", &padding)]))
                        .await?;
                }
            }
            Self::UnfinishedHttp2Head => {
                socket
                    .write_all(&[http2::preface(65_535), http2::unfinished_head(0)].concat())
                    .await?;
            }
            Self::StalledHttp2Streams => {
                let requests =
                    (0..STREAMS).flat_map(|nth| http2::request(nth, "GET /endless", &[]));
                socket.write_all(&[http2::preface(1), requests.collect()].concat()).await?;
            }
            Self::UnreadHttp2Streams => {
                let requests =
                    (0..STREAMS).flat_map(|nth| http2::request(nth, "GET /endless", &[]));
                let start =
                    [http2::preface(1 << 30), http2::widen_connection(1 << 30), requests.collect()];
                socket.write_all(&start.concat()).await?;
                // Only a write shows that the gate has closed its end.
                loop {
                    sleep(TRICKLE_PAUSE).await;
                    socket.write_all(&http2::widen_connection(1)).await?;
                }
            }
            Self::Http2Resets => return open_and_reset(socket).await,
        }
        while socket.read(&mut [0; 4_096]).await? > 0 {}
        Ok(())
    }
}

/// Sends `start`, and then a byte at a time until the connection is closed.
async fn trickle(mut socket: TcpStream, start: String) -> io::Result<()> {
    socket.write_all(start.as_bytes()).await?;
    loop {
        match timeout(TRICKLE_PAUSE, socket.read(&mut [0; 1_024])).await {
            Ok(read) => return read.map(drop),
            Err(_) => socket.write_all(b"x").await?,
        }
    }
}

/// Gives each batch of streams time to start before it cancels them. The HTTP library closes a
/// connection that cancels its streams at once.
async fn open_and_reset(mut socket: TcpStream) -> io::Result<()> {
    socket.write_all(&http2::preface(65_535)).await?;
    for first in (0..).step_by(STREAMS as usize) {
        let batch = || first..first + STREAMS;
        let requests: Vec<_> =
            batch().flat_map(|nth| http2::request(nth, "POST /upload", &[])).collect();
        socket.write_all(&requests).await?;
        sleep(TRICKLE_PAUSE).await;
        socket.write_all(&batch().flat_map(http2::reset).collect::<Vec<_>>()).await?;
        while let Ok(length) = socket.try_read(&mut [0; 4_096]) {
            if length == 0 {
                return Ok(());
            }
        }
    }
    Ok(())
}
