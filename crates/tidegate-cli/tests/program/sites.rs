//! Several sites behind one gate.

use crate::client::send;
use crate::gate::{Gate, folder, run};
use crate::site::Site;

#[tokio::test]
async fn a_host_picks_the_site_that_its_rules_see() {
    let sites = [Site::start().await, Site::start().await];
    let gate = Gate::serve(&format!(
        "[proxy]\nlisten = 0
        [[proxy.site]]\nhost = '*.example.com'\nupstream = 'http://{}'
        [[proxy.site]]\nhost = ['Shop.example.com', 'shop.test']\nupstream = 'http://{}'\npreserve_host = false
        [[rule]]\nname = 'shop'\nmatch.host = 'shop.example.com'\nlimit = '1/1h'",
        sites[0].address, sites[1].address
    ));
    let ask = async |line, host| send(gate.proxy(), line, &[("host", host)], "").await;
    assert_eq!(
        ask("GET /", "blog.example.com").await.json()["headers"]["host"],
        "blog.example.com"
    );
    assert_eq!(
        ask("GET /", "SHOP.example.com.:80").await.json()["headers"]["host"],
        sites[1].address.to_string()
    );
    assert_eq!(ask("GET http://shop.example.com/", "blog.example.com").await.status, 429);
    assert_eq!(ask("GET /", "example.org").await.status, 421);
    assert_eq!(sites.each_ref().map(|site| site.requests()), [1, 1]);
}

#[test]
fn mistakes_in_sites_are_named() {
    let site = "[[proxy.site]]\nhost = 'a.test'\nupstream = 'http://127.0.0.1:1'\n";
    for (policy, cause) in [
        ("[proxy]".into(), "needs `upstream`, or a [[proxy.site]]"),
        (site.repeat(2), "tidegate.toml:5: a.test is given twice"),
    ] {
        let (code, said) = run(folder(&[("tidegate.toml", &policy)]).path(), &["check"]);
        assert!(code == 1 && said.contains(cause), "{said}");
    }
}
