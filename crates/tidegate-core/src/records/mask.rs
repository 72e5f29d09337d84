//! How secret keys are shown to people.
//!
//! The stores keep a plain digest of a secret, and ids and handles are made from it. Whoever saw
//! one of them could test guesses at a short secret offline. So all that is shown is first keyed or
//! encrypted with a random value that only the fleet has.

use std::borrow::Cow;

use aes_siv::KeyInit;
use aes_siv::siv::Aes128Siv;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::id::RecordId;
use crate::key::masked::{PLAIN_DIGEST_DIGITS, TAG_DIGITS, ends_in_digits};
use crate::key::{KeyError, Subject};

/// What the encrypted handle of a secret starts with.
const SEALED_HANDLE: &str = "tidegate-secret:";

/// Turns subjects and ids into text that is safe to show, and that text back.
pub struct Mask {
    secret: [u8; 32],
    tag_key: [u8; 32],
    cipher_key: [u8; 32],
    pseudonym_key: [u8; 32],
}

impl Mask {
    /// Creates a mask. `secret` must be random, and the same on all the nodes of a fleet.
    pub fn new(secret: [u8; 32]) -> Self {
        Self {
            secret,
            tag_key: blake3::derive_key("Tidegate tag of a secret key 1", &secret),
            pseudonym_key: blake3::derive_key("Tidegate pseudonym in a log 1", &secret),
            cipher_key: blake3::derive_key("Tidegate handle of a secret key 1", &secret),
        }
    }

    /// Returns the secret that the mask was created from.
    pub fn secret(&self) -> &[u8; 32] {
        &self.secret
    }

    /// Returns `subject` for display, with a tag that tells one secret from another.
    pub fn name(&self, subject: &Subject) -> String {
        subject.in_words(|digest| {
            format!("#{}", &blake3::keyed_hash(&self.tag_key, digest).to_hex()[..TAG_DIGITS])
        })
    }

    /// Returns a number that stands for `value`, and from which it cannot be worked out or guessed.
    pub(crate) fn pseudonym(&self, value: &str) -> u64 {
        let digest = blake3::keyed_hash(&self.pseudonym_key, value.as_bytes());
        u64::from_le_bytes(*digest.as_bytes().first_chunk().expect("a digest has 32 bytes"))
    }

    /// Returns text that operators can give to name exactly this subject. It is encrypted if the
    /// subject has a secret.
    pub fn handle(&self, subject: &Subject) -> String {
        let plain = subject.plain_handle();
        if !subject.has_secret() {
            return plain;
        }
        format!("{SEALED_HANDLE}{}", URL_SAFE_NO_PAD.encode(self.encrypt(plain.as_bytes())))
    }

    /// Decrypts a secret's [`handle`](Self::handle). Any other text is returned unchanged.
    pub fn unseal<'t>(&self, text: &'t str) -> Result<Cow<'t, str>, KeyError> {
        let Some(sealed) = text.trim().strip_prefix(SEALED_HANDLE) else { return Ok(text.into()) };
        let plain = URL_SAFE_NO_PAD.decode(sealed).ok().and_then(|sealed| self.decrypt(&sealed));
        let plain = plain.and_then(|plain| String::from_utf8(plain).ok());
        plain.map(Cow::Owned).ok_or(KeyError::DamagedHandle)
    }

    /// Returns the id of a record for display. It is encrypted if the record's `subject` has a
    /// secret.
    pub fn id(&self, id: RecordId, subject: Option<&Subject>) -> String {
        if subject.is_some_and(Subject::has_secret) {
            hex::encode(self.encrypt(id.as_bytes()))
        } else {
            id.to_string()
        }
    }

    /// Parses the text that [`id`](Self::id) returns.
    pub fn parse_id(&self, text: &str) -> Option<RecordId> {
        let text = text.trim();
        text.parse()
            .ok()
            .or_else(|| hex::encode(self.decrypt(&hex::decode(text).ok()?)?).parse().ok())
    }

    /// Removes the plain digests and hints of secrets from a subject's name that version 0.1
    /// stored.
    pub fn without_plain_digests(name: &str) -> String {
        let parts = name.split('&').map(|part| match part.split_once("=…") {
            Some((source, value)) if ends_in_digits(value, PLAIN_DIGEST_DIGITS) => {
                format!("{source}=…")
            }
            _ => part.to_owned(),
        });
        parts.collect::<Vec<_>>().join("&")
    }

    fn encrypt(&self, plain: &[u8]) -> Vec<u8> {
        self.cipher().encrypt([b""; 0], plain).expect("only too many headers can fail")
    }

    fn decrypt(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        self.cipher().decrypt([b""; 0], sealed).ok()
    }

    /// AES-SIV is deterministic, so one subject always has the same handle.
    fn cipher(&self) -> Aes128Siv {
        Aes128Siv::new(&self.cipher_key.into())
    }
}
