//! The library in memory on large and unusual inputs, beside itself on a plain one.

use std::net::Ipv6Addr;

use tidegate::{Limiter, Request};

use crate::measure::{self, Keys, Sample, Target};
use crate::memory::{self, at_once};

const LIMIT: &str = "limit = '100000000/1h'";

pub(crate) fn run() {
    measure::heading(
        "The library in memory on other inputs, beside one rule and 100,000 keys",
        &[],
    );
    let keys = Keys::new(100_000);
    let paths: Vec<String> = (0..1_000).map(|index| format!("/api/v{index}/orders")).collect();
    let rules = |count: usize, path: fn(usize) -> String| {
        let rule = |index| {
            format!(
                "[[rule]]\nname = 'r{index}'\nkey = 'attr.user'\nmatch.path = '{}'\n{LIMIT}\n",
                path(index)
            )
        };
        (0..count).map(rule).collect::<String>()
    };
    let (own, shared) = (|index| format!("/api/v{index}/**"), |_| "/api/**".into());
    let one = rules(1, shared);
    // `paths` are picked by the key.
    let by_path = |policy: &str, keys: &Keys, paths: &[String]| {
        round(policy, keys, |limiter, key| {
            let path = &paths[measure::address_of(key).to_bits() as usize % paths.len()];
            allows(limiter, Request::new().path(path).attr("user", key))
        })
    };
    let plain = || by_path(&one, &keys, &paths[..1]);

    for count in [100, 1_000] {
        let policy = rules(count, own);
        let case = format!("{count} rules, of which a request meets one");
        measure::compare(&case, || by_path(&policy, &keys, &paths[..count]), plain);
    }
    let (all, few) = (rules(100, shared), Keys::new(1_000));
    measure::compare(
        "100 rules that all apply, 1,000 keys",
        || by_path(&all, &few, &paths[..1]),
        plain,
    );
    for length in [200, 2_000] {
        let long = [format!("/api{}", "/some-item".repeat(length / 10))];
        measure::compare(
            &format!("paths of {length} bytes"),
            || by_path(&one, &keys, &long),
            plain,
        );
    }
    let by_address = format!("[[rule]]\nname = 'r'\nmatch.path = '/api/**'\n{LIMIT}");
    let ipv6 = |limiter: &Limiter, key: &String| {
        let network = u128::from(measure::address_of(key).to_bits()) << 80;
        allows(
            limiter,
            Request::new().path(&paths[0]).ip(Ipv6Addr::from_bits(0x2001 << 112 | network | 1)),
        )
    };
    measure::compare("IPv6 clients", || round(&by_address, &keys, ipv6), plain);
    let (roomy, crowd) = (format!("store.max_memory = '2GiB'\n{one}"), Keys::new(10_000_000));
    measure::compare_over(
        1,
        "10 million keys",
        Target::NoColumn,
        || by_path(&roomy, &crowd, &paths[..1]),
        plain,
    );
}

fn round(policy: &str, keys: &Keys, allows: impl Fn(&Limiter, &String) -> bool + Sync) -> Sample {
    let limiter = at_once(Limiter::from_toml(policy)).unwrap();
    memory::round(keys, |key| allows(&limiter, key))
}

fn allows(limiter: &Limiter, request: Request<'_>) -> bool {
    at_once(limiter.check(&request))
        .unwrap()
        .standings()
        .iter()
        .any(|standing| standing.remaining() > 0)
}
