//! Reduces a phone number to one spelling.

use super::text::fold;

/// Returns the national part of a phone number: digits alone, with no country code, trunk prefix or
/// extension.
pub(crate) fn phone(text: &str) -> String {
    /// A number with more digits than this is taken to start with a country code.
    const LONGEST_NATIONAL: usize = 10;
    let text = fold(text);
    let start = text.find(|c: char| c.is_ascii_digit()).unwrap_or(text.len());
    let number = text[start..].split(|c: char| c.is_alphabetic() || ";,#".contains(c)).next();
    let digits: String = number.unwrap_or_default().chars().filter(char::is_ascii_digit).collect();
    let mut international = text[..start].contains('+') || digits.starts_with("00");
    let mut digits = digits.trim_start_matches('0');
    while international || digits.len() > LONGEST_NATIONAL {
        digits = digits.get(country_code_length(digits)..).unwrap_or("").trim_start_matches('0');
        international = false;
    }
    digits.to_owned()
}

/// Returns the length of the ITU-T E.164 country code that `digits` start with.
fn country_code_length(digits: &str) -> usize {
    match digits.get(..2).and_then(|first| first.parse::<u8>().ok()).unwrap_or(0) {
        // No country has 89: that is Russia's trunk prefix, before a mobile number.
        10..=19 | 70..=79 | 89 => 1,
        20 | 27 | 30..=34 | 36 | 39..=41 | 43..=49 | 51..=58 | 60..=66 => 2,
        81 | 82 | 84 | 86 | 90..=95 | 98 => 2,
        _ => 3,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_a_phone_number_agree() {
        let numbers: [&[&str]; 7] = [
            &["+7 912 345 6789", "8 912 345 6789"],
            &[
                "13800138000",
                "+86 138 0013 8000",
                "0086-138-0013-8000",
                "8613800138000",
                "１３８00138000",
            ],
            &["(415) 555-2671", "+1 415 555 2671", "1-415-555-2671", "tel:+14155552671;ext=7"],
            &["020 7946 0958", "+44 (0)20 7946 0958", "442079460958", "011 44 20 7946 0958"],
            &["06 12 34 56 78", "+33 6 12 34 56 78", "33612345678"],
            &["9123 4567", "+65 9123 4567"],
            &["13900138000", " 86 139 0013 8000"],
        ];
        let mut seen = Vec::new();
        for spellings in numbers {
            let first = phone(spellings[0]);
            for spelling in spellings {
                assert_eq!(phone(spelling), first, "{spelling}");
            }
            assert!(!seen.contains(&first));
            seen.push(first);
        }
        assert_eq!(phone("none"), "");
    }
}
