//! Builds Prometheus metric families from numbers that the limiter has already counted.

use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};
use tidegate::Latencies;

/// Returns a counter with no labels.
pub(super) fn counter(name: &str, help: &str, value: u64) -> MetricFamily {
    labelled_counter(name, help, [([], value)])
}

/// Returns a counter with one series for each set of labels.
pub(super) fn labelled_counter<'a, const LABELS: usize>(
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = ([(&'a str, &'a str); LABELS], u64)>,
) -> MetricFamily {
    let metrics = series.into_iter().map(|(labels, value)| {
        let mut counter = Counter::default();
        counter.set_value(value as f64);
        let mut metric = with_labels(&labels);
        metric.set_counter(counter);
        metric
    });
    family(name, help, MetricType::COUNTER, metrics.collect())
}

/// Returns a gauge with no labels.
pub(super) fn gauge(name: &str, help: &str, value: u64) -> MetricFamily {
    labelled_gauge(name, help, [([], value)])
}

/// Returns a gauge with one series for each set of labels.
pub(super) fn labelled_gauge<'a, const LABELS: usize>(
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = ([(&'a str, &'a str); LABELS], u64)>,
) -> MetricFamily {
    let metrics = series.into_iter().map(|(labels, value)| {
        let mut gauge = Gauge::default();
        gauge.set_value(value as f64);
        let mut metric = with_labels(&labels);
        metric.set_gauge(gauge);
        metric
    });
    family(name, help, MetricType::GAUGE, metrics.collect())
}

/// Returns a histogram in seconds. The encoder adds the `+Inf` bucket.
pub(super) fn histogram(name: &str, help: &str, latencies: &Latencies) -> MetricFamily {
    let mut buckets = Vec::new();
    let mut cumulative_count = 0;
    for (micros, count) in Latencies::BOUNDS.into_iter().zip(latencies.counts) {
        cumulative_count += count;
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(micros as f64 / 1e6);
        bucket.set_cumulative_count(cumulative_count);
        buckets.push(bucket);
    }
    let mut histogram = Histogram::default();
    histogram.set_bucket(buckets);
    histogram.set_sample_count(latencies.counts.iter().sum());
    histogram.set_sample_sum(latencies.sum as f64 / 1e9);
    let mut metric = Metric::default();
    metric.set_histogram(histogram);
    family(name, help, MetricType::HISTOGRAM, vec![metric])
}

fn with_labels(labels: &[(&str, &str)]) -> Metric {
    let pairs = labels.iter().map(|&(name, value)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.into());
        pair
    });
    Metric::from_label(pairs.collect())
}

fn family(name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) -> MetricFamily {
    let mut family = MetricFamily::default();
    family.set_name(format!("tidegate_{name}"));
    family.set_help(help.into());
    family.set_field_type(kind);
    family.set_metric(metrics);
    family
}
