//! Numbers as reports and messages write them.

/// Writes a number with thousands separators, such as `12,345`.
pub fn grouped(number: u64) -> String {
    let mut digits = number.to_string();
    for position in (1..=digits.len().saturating_sub(3)).rev().step_by(3) {
        digits.insert(position, ',');
    }
    digits
}

/// Writes a number and a noun with a regular plural, such as `1 line` or `2,000 lines`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::counted;

    #[test]
    fn counts_have_separators_and_plurals() {
        assert_eq!(counted(1, "line"), "1 line");
        assert_eq!(counted(999, "line"), "999 lines");
        assert_eq!(counted(1_000, "line"), "1,000 lines");
        assert_eq!(counted(123_456_789, "line"), "123,456,789 lines");
    }
}
