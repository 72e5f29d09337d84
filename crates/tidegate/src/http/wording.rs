//! What a refused client is told, in English and Simplified Chinese.

use http::header::ACCEPT_LANGUAGE;
use http::{HeaderMap, HeaderValue};
use tidegate_core::decide::{Reason, Verdict};

/// A language of the built-in pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    /// English, which is also for clients that ask for neither language.
    English,
    /// Simplified Chinese.
    Chinese,
}

/// A unit in which a wait is told.
struct TimeUnit {
    seconds: u64,
    english: &'static str,
    chinese: &'static str,
}

const SECOND: TimeUnit = TimeUnit { seconds: 1, english: "second", chinese: "秒" };
const MINUTE: TimeUnit = TimeUnit { seconds: 60, english: "minute", chinese: "分钟" };
const HOUR: TimeUnit = TimeUnit { seconds: 3_600, english: "hour", chinese: "小时" };
const DAY: TimeUnit = TimeUnit { seconds: 86_400, english: "day", chinese: "天" };

impl Language {
    /// Returns the language that a request's `Accept-Language` ranks higher.
    pub fn of(headers: &HeaderMap) -> Self {
        // Most requests do not name Chinese at all, and need no parsing.
        let may_name_chinese =
            |line: &HeaderValue| line.as_bytes().iter().any(|byte| matches!(byte, b'z' | b'Z'));
        if !headers.get_all(ACCEPT_LANGUAGE).iter().any(may_name_chinese) {
            return Self::English;
        }
        let entries = headers
            .get_all(ACCEPT_LANGUAGE)
            .iter()
            .filter_map(|line| line.to_str().ok())
            .flat_map(|line| line.split(','));
        let known = entries.filter_map(|entry| {
            let (tag, weight) = entry.split_once(';').unwrap_or((entry, "q=1"));
            let weight: f32 = weight.trim().get(2..)?.parse().ok()?;
            let primary = tag.trim().split('-').next()?;
            let (_, language) = [("en", Self::English), ("zh", Self::Chinese)]
                .into_iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(primary))?;
            Some((language, weight))
        });
        let mut best = Self::English;
        let mut best_weight = 0.0;
        for (language, weight) in known {
            if weight > best_weight {
                best = language;
                best_weight = weight;
            }
        }
        best
    }

    /// Describes a refusal and its reference code in one line.
    pub fn refusal(self, verdict: &Verdict) -> String {
        let mut text = self.cause(verdict);
        if let Some(code) = verdict.reference() {
            text.push_str(self.pick(" Reference: ", " 参考码："));
            code.with_text(|code| text.push_str(code));
        }
        text
    }

    pub(super) fn refusal_page(self, verdict: &Verdict) -> String {
        let title = match verdict.status().as_u16() {
            429 => self.pick("Too Many Requests", "请求过于频繁"),
            503 => self.pick("Service Unavailable", "服务暂不可用"),
            _ => self.pick("Forbidden", "禁止访问"),
        };
        let ask = self.pick(
            "If this seems wrong, give the site's support this reference: ",
            "如有疑问，请向网站客服提供此参考码：",
        );
        let reference = verdict
            .reference()
            .map_or(String::new(), |code| format!("<p>{ask}<b><code>{code}</code></b></p>"));
        self.page(title, &format!("<p>{}</p>{reference}", self.cause(verdict)))
    }

    /// Says why a request was refused, and when to try again.
    fn cause(self, verdict: &Verdict) -> String {
        let wait = verdict.retry_after_secs();
        let cause = match (verdict.reason(), &wait) {
            (Reason::Banned, Some(_)) => self.pick("You are blocked for now.", "您已被暂时封禁。"),
            (Reason::Banned, None) => self.pick("You are blocked.", "您已被封禁。"),
            (Reason::Outage, _) => self.pick(
                "This request cannot be checked just now. Please try again shortly.",
                "暂时无法核验此请求，请稍后重试。",
            ),
            (_, Some(_)) => self.pick("You have reached a limit.", "您已达到访问上限。"),
            (Reason::TooCostly, _) if verdict.limit() != Some(0) => self.pick(
                "This request needs more than the limit ever allows, so waiting will not help.",
                "此请求所需的额度超过了上限，等待后也无法通过。",
            ),
            _ => self.pick("This request is not allowed.", "不允许此请求。"),
        };
        let mut text = String::with_capacity(128);
        text.push_str(cause);
        if let Some(seconds) = wait {
            text.push_str(self.pick(" Please try again in ", "请在 "));
            self.push_wait(&mut text, seconds);
            text.push_str(self.pick(".", "后重试。"));
        }
        text
    }

    /// Appends a wait such as `3 minutes`. It rounds up, so that a retry after that time passes.
    fn push_wait(self, text: &mut String, seconds: u64) {
        let (number, unit) = rounded_up(seconds);
        let plural = self.pick(if number == 1 { "" } else { "s" }, "");
        text.extend([
            itoa::Buffer::new().format(number),
            " ",
            self.pick(unit.english, unit.chinese),
            plural,
        ]);
    }

    pub(super) fn page(self, title: &str, content: &str) -> String {
        format!(
            include_str!("page.html"),
            language = self.pick("en", "zh-Hans"),
            title = title,
            content = content
        )
    }

    pub(super) fn pick(self, english: &'static str, chinese: &'static str) -> &'static str {
        if self == Self::English { english } else { chinese }
    }
}

/// Returns a small page in English. Both arguments are HTML, so text from elsewhere must be escaped first.
pub fn page(title: &str, content: &str) -> String {
    Language::English.page(title, content)
}

/// Writes a wait in English, such as `3 minutes`. It rounds up, so that a retry after that time passes.
pub fn wait_in_words(seconds: u64) -> String {
    let mut text = String::new();
    Language::English.push_wait(&mut text, seconds);
    text
}

/// Rounds `seconds` up to a number of the largest unit that fits into them twice.
fn rounded_up(seconds: u64) -> (u64, TimeUnit) {
    let unit =
        [DAY, HOUR, MINUTE].into_iter().find(|unit| seconds >= 2 * unit.seconds).unwrap_or(SECOND);
    (seconds.div_ceil(unit.seconds), unit)
}
