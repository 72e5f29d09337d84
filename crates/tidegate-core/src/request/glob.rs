//! Patterns with wildcards.

/// Whether `items` fit `pattern`, in which each wildcard stands for any run of items.
///
/// Only the latest wildcard is ever retried, so the time is at most the product of the lengths.
pub(crate) fn glob<P, T>(
    pattern: &[P],
    mut items: impl Iterator<Item = T> + Clone,
    is_wildcard: impl Fn(&P) -> bool,
    fits: impl Fn(&P, T) -> bool,
) -> bool {
    let mut at = 0;
    let mut retry = None;
    loop {
        if pattern.get(at).is_some_and(&is_wildcard) {
            at += 1;
            if at == pattern.len() {
                return true;
            }
            retry = Some((at, items.clone()));
            continue;
        }
        let Some(item) = items.next() else { return at == pattern.len() };
        if pattern.get(at).is_some_and(|part| fits(part, item)) {
            at += 1;
            continue;
        }
        let Some((after_wildcard, rest)) = &mut retry else { return false };
        rest.next();
        (at, items) = (*after_wildcard, rest.clone());
    }
}

/// Returns whether `text` fits `pattern`, in which `*` stands for any run of characters.
pub fn glob_text(pattern: &str, text: &str) -> bool {
    glob(pattern.as_bytes(), text.bytes(), |part| *part == b'*', |part, byte| *part == byte)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_backtrack() {
        assert!(glob_text("*.php", "a.php.php"));
        assert!(glob_text("a*b*c", "abbc"));
        assert!(!glob_text("a*b*c", "abcb"));
        assert!(!glob_text("*a*a*a*a*a*a*b", &"a".repeat(10_000)));
    }
}
