//! The short digest from which stored ids are made.

/// Returns a 64-bit digest of `parts`. Stored ids are made from it, so it must never change.
pub(crate) fn digest(parts: &[&str]) -> u64 {
    let digest = blake3::hash(parts.join("\n").as_bytes());
    u64::from_le_bytes(*digest.as_bytes().first_chunk().expect("a digest has 32 bytes"))
}
