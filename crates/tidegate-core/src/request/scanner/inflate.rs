//! Decompresses a body, as Express does before it looks for fields.

use std::io::Write;

use flate2::write::{MultiGzDecoder, ZlibDecoder};

/// A body may inflate to this many times its size, and by `ALLOWANCE` more.
const MAX_RATIO: usize = 100;
const ALLOWANCE: usize = 256 << 10;

#[derive(Debug)]
pub(super) struct Inflater {
    decoder: Decoder,
    /// How many more bytes of output the input so far allows.
    room: usize,
}

#[derive(Debug)]
enum Decoder {
    Gzip(MultiGzDecoder<Vec<u8>>),
    Zlib(ZlibDecoder<Vec<u8>>),
}

/// The body inflates to more than any real one does.
pub(super) struct TooLarge;

impl Inflater {
    /// Creates a decoder for a `Content-Encoding`, or returns `None` if that is not supported.
    pub(super) fn new(encoding: &str) -> Option<Self> {
        let decoder = match encoding.to_ascii_lowercase().as_str() {
            "gzip" | "x-gzip" => Decoder::Gzip(MultiGzDecoder::new(Vec::new())),
            "deflate" => Decoder::Zlib(ZlibDecoder::new(Vec::new())),
            _ => return None,
        };
        Some(Self { decoder, room: ALLOWANCE })
    }

    /// Decompresses the next `bytes`, and passes the output to `each`. Damaged data ends the
    /// output, as it does for the site.
    pub(super) fn inflate(
        &mut self,
        mut bytes: &[u8],
        mut each: impl FnMut(&[u8]),
    ) -> Result<(), TooLarge> {
        self.room += bytes.len() * MAX_RATIO;
        while !bytes.is_empty() {
            // One call gives at most a few buffers of output, however much input there is.
            let (taken, output) = match &mut self.decoder {
                Decoder::Gzip(decoder) => {
                    (write_some(decoder, bytes), std::mem::take(decoder.get_mut()))
                }
                Decoder::Zlib(decoder) => {
                    (write_some(decoder, bytes), std::mem::take(decoder.get_mut()))
                }
            };
            self.room = self.room.checked_sub(output.len()).ok_or(TooLarge)?;
            each(&output);
            let Some(taken @ 1..) = taken else { break };
            bytes = &bytes[taken..];
        }
        Ok(())
    }
}

fn write_some(decoder: &mut impl Write, bytes: &[u8]) -> Option<usize> {
    decoder.write(bytes).and_then(|taken| decoder.flush().map(|()| taken)).ok()
}
