//! A queue's histogram of time in queue, as the API shows it.

use serde_json::{Value, json};

use crate::stats::{QueueTimes, WAIT_BOUNDS_MS};

/// Estimates a quantile as Prometheus does: linearly within its bucket, and at most the last bound.
fn quantile_ms(histogram: &QueueTimes, share: f64) -> Option<u64> {
    let mut rank = share * histogram.buckets.iter().sum::<u64>() as f64;
    let (index, &count) = histogram.buckets.iter().enumerate().find(|&(_, &count)| {
        rank -= count as f64;
        count > 0 && rank <= 0.0
    })?;
    let low = index.checked_sub(1).map_or(0, |below| WAIT_BOUNDS_MS[below]);
    let high = WAIT_BOUNDS_MS.get(index).copied().unwrap_or(low);
    Some((high as f64 + (high - low) as f64 * rank / count as f64).round() as u64)
}

pub(in crate::admin) fn json(histogram: &QueueTimes) -> Value {
    let buckets = histogram.buckets.iter().enumerate();
    let buckets =
        buckets.map(|(at, count)| json!({"le_ms": WAIT_BOUNDS_MS.get(at), "count": count}));
    json!({
        "count": histogram.buckets.iter().sum::<u64>(),
        "sum_ms": histogram.sum,
        "p50_ms": quantile_ms(histogram, 0.5),
        "p99_ms": quantile_ms(histogram, 0.99),
        "buckets": buckets.collect::<Value>(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_lies_evenly_within_its_bucket() {
        let mut histogram = QueueTimes::default();
        assert_eq!(quantile_ms(&histogram, 0.5), None);
        histogram.add(&WAIT_BOUNDS_MS, 80, 80 * 70);
        histogram.add(&WAIT_BOUNDS_MS, 20, 20 * 100_000_000);
        assert_eq!(quantile_ms(&histogram, 0.4), Some(75));
        assert_eq!(quantile_ms(&histogram, 0.99), WAIT_BOUNDS_MS.last().copied());
    }
}
