//! What a visitor is told when a request fails for a reason other than a rule.

use http::StatusCode;

use super::rejection::Rejection;
use super::wording::Language;

/// A text in English and in Simplified Chinese.
struct Text(&'static str, &'static str);

impl Language {
    /// Returns a page that says what went wrong, and what the visitor can do.
    pub(super) fn error_page(self, rejection: &Rejection) -> String {
        let (title, advice) = title_and_advice(rejection.status);
        let status = rejection.status.as_u16();
        // The cause is in English only, and is for the site's support.
        let cause = match self {
            Self::English => {
                format!("Error {status}: {}.", html_escape::encode_text(&rejection.message))
            }
            Self::Chinese if let Some(limit) = rejection.size_limit => {
                format!("错误代码：{status}。大小上限：{limit}")
            }
            Self::Chinese => format!("错误代码：{status}"),
        };
        let content =
            format!("<p>{}</p><p><small>{cause}</small></p>", self.pick(advice.0, advice.1));
        self.page(self.pick(title.0, title.1), &content)
    }
}

fn title_and_advice(status: StatusCode) -> (Text, Text) {
    match status {
        StatusCode::BAD_GATEWAY => (
            Text("The site is not available", "网站暂时无法访问"),
            Text(
                "This is no fault of yours. Please try again in a few minutes. If you were sending \
                 a form or a payment, first check whether it went through.",
                "这不是您的问题，请过几分钟再试。如果您刚才在提交表单或付款，请先确认是否已经成功。",
            ),
        ),
        StatusCode::GATEWAY_TIMEOUT => (
            Text("The site is taking too long", "网站响应超时"),
            Text(
                "Please try again in a few minutes. If you were sending a form or a payment, first \
                 check whether it went through: the site may still be working on it.",
                "请过几分钟再试。如果您刚才在提交表单或付款，请先确认是否已经成功，网站可能仍在处理。",
            ),
        ),
        StatusCode::SERVICE_UNAVAILABLE => (
            Text("The site is busy", "网站繁忙"),
            Text(
                "Please wait a few seconds, and then reload this page.",
                "请稍等几秒钟，然后刷新此页面。",
            ),
        ),
        StatusCode::PAYLOAD_TOO_LARGE => (
            Text("That is too much to send", "提交的内容过大"),
            Text(
                "Please go back, and try again with a smaller file or less text.",
                "请返回上一页，改用较小的文件或减少文字后重试。",
            ),
        ),
        StatusCode::REQUEST_TIMEOUT => (
            Text("Sending took too long", "发送超时"),
            Text(
                "Your request did not arrive in full. Please check your connection, and send it again.",
                "您的请求未能完整送达。请检查网络连接，然后重新发送。",
            ),
        ),
        StatusCode::MISDIRECTED_REQUEST => (
            Text("There is no such site here", "找不到此网站"),
            Text("Please check the address for a typing mistake.", "请检查网址是否输入有误。"),
        ),
        _ if status.is_client_error() => (
            Text("The request was not understood", "无法处理此请求"),
            Text(
                "Please go back, reload the page and try again. If that does not help, tell the \
                 site's support.",
                "请返回上一页，刷新后重试。如果问题仍然存在，请联系网站客服。",
            ),
        ),
        _ => (
            Text("Something went wrong", "出错了"),
            Text(
                "This is no fault of yours. Please try again later, or tell the site's support.",
                "这不是您的问题。请稍后重试，或联系网站客服。",
            ),
        ),
    }
}
