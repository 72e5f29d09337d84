//! Advice for a misspelt name.

/// Returns advice for a `given` name that is none of `names`. It suggests the most similar name, or
/// lists them all if none is similar.
pub(crate) fn name_advice(given: &str, names: &[&str]) -> String {
    let given: String = given.chars().take(64).collect();
    let scored = names.iter().map(|name| (strsim::jaro_winkler(&given, name), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, name)) if likeness > 0.8 => format!("did you mean `{name}`?"),
        _ => format!("the choices are `{}`", names.join("`, `")),
    }
}
