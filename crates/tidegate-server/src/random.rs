//! Random tokens and ids.

/// Returns 128 random bits from the operating system, as hex digits.
pub fn random_token() -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has random bytes");
    hex::encode(bytes)
}
