//! The gate's own pages for a request that fails.

use tidegate_testkit::free_port;

use crate::client::send;
use crate::gate::Gate;
use crate::site::Site;

#[tokio::test]
async fn each_says_in_the_visitors_language_what_to_do() {
    let down = Gate::before(([127, 0, 0, 1], free_port()).into(), "");
    let options = "upstream_timeout = '100ms'\nmax_key_body = '1KiB'
        [[rule]]\nname = 'r'\nkey = 'form.user'\nlimit = '9/1m'";
    let strict = Gate::before(Site::start().await.address, options);
    let large = "x".repeat(2_000);
    for (gate, line, body, status, english, chinese) in [
        (&down, "GET /", "", 502, "try again in a few minutes", "请过几分钟再试"),
        (&strict, "GET /held", "", 504, "check whether it went through", "请先确认是否已经成功"),
        (&strict, "POST /", &large, 413, "a smaller file", "大小上限：1 KiB"),
    ] {
        let page = async |language| {
            let answer = send(
                gate.proxy(),
                line,
                &[("accept", "text/html"), ("accept-language", language)],
                body,
            )
            .await;
            assert!(
                answer.status == status && answer.text.contains(&status.to_string()),
                "{answer:?}"
            );
            answer.text
        };
        let text = page("en-GB,en;q=0.9").await;
        assert!(text.contains("lang=\"en\"") && text.contains(english), "{text}");
        let text = page("zh-CN,zh;q=0.9,en;q=0.8").await;
        assert!(
            text.contains("lang=\"zh-Hans\"") && text.contains(chinese) && !text.contains("the "),
            "{text}"
        );
    }
}
