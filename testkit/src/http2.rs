//! HTTP/2 frames, written by hand, for clients that no library would let behave so badly.

use tokio::io::{AsyncRead, AsyncReadExt};

/// The type of a frame with part of a body.
pub const DATA: u8 = 0x0;
/// The type of a frame that begins a request or a response.
pub const HEADERS: u8 = 0x1;
/// The type of a frame that ends one stream.
pub const RST_STREAM: u8 = 0x3;
const SETTINGS: u8 = 0x4;
const WINDOW_UPDATE: u8 = 0x8;
const CONTINUATION: u8 = 0x9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const MAX_FRAME: usize = 16_384;

/// A frame that has been read.
#[derive(Debug)]
pub struct Frame {
    /// Its type.
    pub kind: u8,
    /// The stream that it belongs to.
    pub stream: u32,
    /// All that follows its header.
    pub payload: Vec<u8>,
}

/// What a client sends first. Each of its streams may be sent `window` bytes.
pub fn preface(window: u32) -> Vec<u8> {
    let initial_window_size = [&[0, 4][..], &window.to_be_bytes()].concat();
    [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(SETTINGS, 0, 0, &initial_window_size)]
        .concat()
}

/// The head of a request, such as `GET /`, on the client's `nth` stream. Only a `GET` has no body.
pub fn request(nth: u32, line: &str, headers: &[(&str, &str)]) -> Vec<u8> {
    let (method, path) = line.split_once(' ').unwrap();
    let start = [(":method", method), (":scheme", "http"), (":authority", "a"), (":path", path)];
    let mut block = Vec::new();
    for (name, value) in start.iter().chain(headers) {
        block.push(0);
        push_string(&mut block, name);
        push_string(&mut block, value);
    }
    let mut frames = Vec::new();
    let last = (block.len() - 1) / MAX_FRAME;
    for (index, piece) in block.chunks(MAX_FRAME).enumerate() {
        let kind = if index == 0 { HEADERS } else { CONTINUATION };
        let ends_stream = if index == 0 && method == "GET" { END_STREAM } else { 0 };
        let ends_headers = if index == last { END_HEADERS } else { 0 };
        frames.extend(frame(kind, ends_stream | ends_headers, stream_id(nth), piece));
    }
    frames
}

/// The start of a head that never ends. Its 1,800 headers take a byte each, since they repeat one.
pub fn unfinished_head(nth: u32) -> Vec<u8> {
    let indexed_header = b"\x82\x86\x84\x40\x01a\x00";
    frame(HEADERS, 0, stream_id(nth), &[&indexed_header[..], &[0x80 | 62; 1_800]].concat())
}

/// Lets the server send `bytes` more on the connection as a whole.
pub fn widen_connection(bytes: u32) -> Vec<u8> {
    frame(WINDOW_UPDATE, 0, 0, &bytes.to_be_bytes())
}

/// Cancels the client's `nth` stream.
pub fn reset(nth: u32) -> Vec<u8> {
    frame(RST_STREAM, 0, stream_id(nth), &[0, 0, 0, 8])
}

/// The id of a client's `nth` stream, counted from 0.
pub fn stream_id(nth: u32) -> u32 {
    2 * nth + 1
}

/// Reads the next frame, or `None` at the end of the connection.
pub async fn read_frame(connection: &mut (impl AsyncRead + Unpin)) -> Option<Frame> {
    let mut header = [0; 9];
    connection.read_exact(&mut header).await.ok()?;
    let [high, middle, low, kind, _flags, stream @ ..] = header;
    let mut payload = vec![0; u32::from_be_bytes([0, high, middle, low]) as usize];
    connection.read_exact(&mut payload).await.ok()?;
    Some(Frame { kind, stream: u32::from_be_bytes(stream), payload })
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Appends a string as HPACK writes it without compression.
fn push_string(block: &mut Vec<u8>, text: &str) {
    const FULL_PREFIX: usize = 0x7f;
    block.push(text.len().min(FULL_PREFIX) as u8);
    if let Some(mut rest) = text.len().checked_sub(FULL_PREFIX) {
        while rest >= 0x80 {
            block.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        block.push(rest as u8);
    }
    block.extend_from_slice(text.as_bytes());
}
