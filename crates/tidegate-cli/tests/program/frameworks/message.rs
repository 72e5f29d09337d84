//! Requests that are sent exactly as they are written, and the heads of their replies.

use std::fmt;
use std::io::Write;
use std::net::SocketAddr;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::client::connect;

pub(super) const FORM: &str = "application/x-www-form-urlencoded";
pub(super) const JSON: &str = "application/json";
pub(super) const MULTIPART: &str = "multipart/form-data; boundary=cut";

#[derive(Clone)]
pub(super) struct Request {
    /// The method and the target.
    line: String,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
    chunked: bool,
}

pub(super) struct Reply {
    pub status: u16,
    headers: Vec<(String, String)>,
}

/// A request with no body. `line` is a method and a target.
pub(super) fn request(line: &str) -> Request {
    Request { line: line.into(), headers: Vec::new(), body: Vec::new(), chunked: false }
}

/// A body of the type [`MULTIPART`]. Each part is given as its headers and its content.
pub(super) fn multipart(parts: &[(&str, &str)]) -> String {
    let mut body = String::new();
    for (headers, content) in parts {
        body += &format!("--cut\r\n{headers}\r\n\r\n{content}\r\n");
    }
    body + "--cut--\r\n"
}

/// The header of a part of a multipart form, with these parameters.
pub(super) fn disposition(parameters: &str) -> String {
    format!("Content-Disposition: form-data; {parameters}")
}

pub(super) fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

pub(super) fn utf16le(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

impl Request {
    pub(super) fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub(super) fn body(self, content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        self.header("Content-Type", content_type).untyped_body(body)
    }

    pub(super) fn untyped_body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        self
    }

    /// Sends the body in chunks, so that its length is not known in advance.
    pub(super) fn chunked(mut self) -> Self {
        self.chunked = true;
        self
    }

    /// Whether the request has a part that proxies commonly remove: a fragment in the target, or a
    /// header with `_` or `.` in its name.
    pub(super) fn may_be_cleaned(&self) -> bool {
        self.line.contains('#') || self.headers.iter().any(|(name, _)| name.contains(['_', '.']))
    }

    /// Returns `None` if the server hangs up without a reply.
    pub(super) async fn send(&self, to: SocketAddr) -> Option<Reply> {
        let bytes = self.to_bytes();
        let (reader, mut writer) = connect(to).await.into_split();
        let writing = async {
            // A server may reply and hang up before it has read the whole body.
            let _ = writer.write_all(&bytes).await;
        };
        let reading = async {
            let mut lines = BufReader::new(reader).lines();
            let status = lines.next_line().await.ok()??.split(' ').nth(1)?.parse().ok()?;
            let mut headers = Vec::new();
            while let Some((name, value)) = lines.next_line().await.ok()??.split_once(':') {
                headers.push((name.to_lowercase(), value.trim().to_owned()));
            }
            Some(Reply { status, headers })
        };
        let exchange = async { tokio::join!(writing, reading).1 };
        tokio::time::timeout(Duration::from_secs(30), exchange)
            .await
            .unwrap_or_else(|_| panic!("gave up waiting for the reply to {self}"))
    }

    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        write!(bytes, "{} HTTP/1.1\r\nHost: shop.example\r\n", self.line).unwrap();
        for (name, value) in &self.headers {
            write!(bytes, "{name}: {value}\r\n").unwrap();
        }
        if self.chunked {
            bytes.extend(b"Transfer-Encoding: chunked\r\n\r\n");
            for chunk in self.body.chunks(16 * 1024) {
                write!(bytes, "{:x}\r\n", chunk.len()).unwrap();
                bytes.extend(chunk);
                bytes.extend(b"\r\n");
            }
            bytes.extend(b"0\r\n\r\n");
        } else {
            write!(bytes, "Content-Length: {}\r\n\r\n", self.body.len()).unwrap();
            bytes.extend(&self.body);
        }
        bytes
    }
}

/// One line, with no more of a long body than its end.
impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.line)?;
        for (name, value) in &self.headers {
            write!(f, " | {name}: {}", value.as_bytes().escape_ascii())?;
        }
        if self.chunked {
            write!(f, " | chunked")?;
        }
        match self.body.len() {
            0 => Ok(()),
            1..=200 => write!(f, " | {}", self.body.escape_ascii()),
            length => {
                write!(f, " | {length} bytes, ending {}", self.body[length - 90..].escape_ascii())
            }
        }
    }
}

impl Reply {
    /// `name` is in lower case.
    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }

    /// The name of the application's handler that ran, if one did.
    pub(super) fn handler(&self) -> Option<&str> {
        self.header("x-handler")
    }

    /// The value that the handler read, percent-encoded. It is empty if the handler read none.
    pub(super) fn value(&self) -> &str {
        self.header("x-value").unwrap_or_default()
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.handler() {
            Some(handler) => write!(f, "{} from {handler}({})", self.status, self.value()),
            None => write!(f, "{} from no handler", self.status),
        }
    }
}
