//! `[[rule.when]]`: schedules, dates, requests and signals.

use std::time::Duration;

use jiff::Timestamp;
use tidegate::Trail;

use crate::rig::{MINUTE, Rig, Store, client};

on_each_store!(
    a_schedule_follows_the_zone_across_midnight_and_changes_of_the_clocks,
    a_sale_runs_from_and_until,
    a_raised_limit_is_not_for_a_path_that_only_may_match,
    a_signal_holds_until_it_is_replaced_or_ends,
    a_value_that_hovers_at_a_threshold_does_not_flap,
);

/// 100, or 500 when the conditions hold.
async fn with(store: &Store, zone: &str, conditions: &str) -> Rig {
    store.open(&format!("timezone = '{zone}'\n[[rule]]\nname = 'r'\nlimit = '100/1m'\n[[rule.when]]\nlimit = 500\n{conditions}")).await
}

async fn assert_holds(rig: &Rig, times: &[(&str, bool)]) {
    for (time, holds) in times {
        rig.clock.set(time.parse::<Timestamp>().unwrap().try_into().unwrap());
        assert_eq!(rig.limit(client()).await == 500, *holds, "{time}");
    }
}

async fn signal(rig: &Rig, value: f64) -> u64 {
    rig.limiter
        .operator("test")
        .set_signal("Load", value, Some(Duration::from_secs(300)))
        .await
        .unwrap();
    rig.limit(client()).await
}

async fn a_schedule_follows_the_zone_across_midnight_and_changes_of_the_clocks(store: &Store) {
    // The clocks go forward on Sunday 31 March 2030, and back on Sunday 27 October.
    let saturday_nights =
        with(store, "Europe/Berlin", "between = '22:00 - 6:00'\ndays = 'Sat'").await;
    let times = [
        ("2030-03-30T03:00+01:00", false),
        ("2030-03-30T21:59:59.999+01:00", false),
        ("2030-03-30T22:00+01:00", true),
        ("2030-03-31T05:59:59.999+02:00", true),
        ("2030-03-31T06:00+02:00", false),
        ("2030-03-31T23:00+02:00", false),
        ("2030-10-27T02:30+02:00", true),
        ("2030-10-27T02:30+01:00", true),
        ("2030-10-27T05:30+01:00", true),
    ];
    assert_holds(&saturday_nights, &times).await;

    let long_weekend = with(store, "Asia/Shanghai", "days = ['friday-mon']").await;
    assert_holds(
        &long_weekend,
        &[("2030-01-07T15:59Z", true), ("2030-01-07T16:00Z", false), ("2030-01-10T16:00Z", true)],
    )
    .await;
    let evenings = with(store, "UTC", "between = '18:00-24:00'\ndays = 'weekdays'").await;
    assert_holds(
        &evenings,
        &[("2030-01-11T23:59Z", true), ("2030-01-11T00:00Z", false), ("2030-01-12T19:00Z", false)],
    )
    .await;
}

async fn a_sale_runs_from_and_until(store: &Store) {
    for dates in [
        "from = 2030-11-11\nuntil = '2030-11-12 02:00'",
        "from = '2030-11-10T16:00Z'\nuntil = 2030-11-12T02:00:00+08:00",
    ] {
        let times = [
            ("2030-11-10T15:59:59.999Z", false),
            ("2030-11-10T16:00Z", true),
            ("2030-11-11T17:59Z", true),
            ("2030-11-11T18:00Z", false),
        ];
        assert_holds(&with(store, "Asia/Shanghai", dates).await, &times).await;
    }
}

async fn a_raised_limit_is_not_for_a_path_that_only_may_match(store: &Store) {
    let rig = with(store, "UTC", "match = { path = '/cheap/**', query.size = 'small' }").await;
    for (path, limit) in [
        ("/CHEAP/a/?size=small", 500),
        ("/cheap/../dear?size=small", 100),
        ("/dear/../cheap?size=small", 100),
        ("/cheap?size=small&size=huge", 100),
    ] {
        assert_eq!(rig.limit(client().path(path)).await, limit, "{path}");
    }
}

async fn a_signal_holds_until_it_is_replaced_or_ends(store: &Store) {
    let rig = with(store, "UTC", "signal = { load = ['>= 0', '< 20%'] }").await;
    assert_eq!(
        [
            rig.limit(client()).await,
            signal(&rig, 0.1).await,
            signal(&rig, 0.5).await,
            signal(&rig, 0.0).await
        ],
        [100, 500, 100, 500]
    );
    assert_eq!(
        [rig.at(5 * MINUTE - 1).limit(client()).await, rig.at(5 * MINUTE).limit(client()).await],
        [500, 100]
    );
    assert_eq!(signal(&rig, 0.1).await, 500);
    rig.limiter.operator("test").unset_signal("load").await.unwrap();
    assert_eq!(rig.limit(client()).await, 100);
    for (name, value) in [("requests_per_second", 1.0), ("a b", 1.0), ("load", f64::NAN)] {
        assert!(
            rig.limiter.operator("test").set_signal(name, value, None).await.is_err(),
            "{name}"
        );
    }
}

async fn a_value_that_hovers_at_a_threshold_does_not_flap(store: &Store) {
    for (threshold, sign) in [("> 0.9", 1.0), ("< -0.9", -1.0)] {
        let rig = with(store, "UTC", &format!("signal.load = '{threshold}'")).await;
        for (values, limit) in [
            ([0.5, 0.89, 0.9, 0.88], 100),
            ([0.91, 0.89, 0.92, 0.87], 500),
            ([0.85, 0.89, 0.86, 0.9], 100),
        ] {
            for value in values {
                assert_eq!(signal(&rig, sign * value).await, limit, "{threshold} {value}");
            }
        }
        assert_eq!(rig.limiter.audit(Trail::Operators, None, 99).await.unwrap().items.len(), 3);
    }
}
