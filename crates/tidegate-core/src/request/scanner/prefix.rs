//! A buffer that keeps only the start of a long text.

/// The start of some text, up to `MAX` bytes.
#[derive(Debug, Default)]
pub(super) struct Prefix<const MAX: usize> {
    pub bytes: Vec<u8>,
    pub is_cut: bool,
}

impl<const MAX: usize> Prefix<MAX> {
    pub(super) fn push(&mut self, more: &[u8]) {
        let room = MAX - self.bytes.len();
        self.is_cut |= more.len() > room;
        self.bytes.extend_from_slice(&more[..more.len().min(room)]);
    }

    /// Returns the text, or `None` if it was longer than `MAX`.
    pub(super) fn whole(&self) -> Option<&[u8]> {
        (!self.is_cut).then_some(&self.bytes)
    }

    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        self.is_cut = false;
    }
}
