//! What a run or a series writes.

use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use tempfile::TempDir;

use crate::{leveret, perf};

#[test]
fn warm_up_is_left_out_of_rates_and_latencies() {
    let finished = perf("-h relay -a -r 1000 --warmup 1 -z 0.5");
    let (run, text) = (finished.run(), &finished.text);
    let intervals = run["intervals"].as_array().unwrap();
    let delivered = |index: usize| intervals[index]["delivered"].as_u64().unwrap();
    assert_eq!([0, 1].map(|index| intervals[index]["is_measured"].clone()), [false, true]);
    assert_eq!(run["delivery_rate"], delivered(1) as f64 / 0.5, "{text}");
    let timed = run["delivery_latency"]["count"].as_u64().unwrap_or(0);
    assert_eq!(timed + delivered(0), run["delivered"], "{text}");
}

#[test]
fn interval_log_is_read_by_hdrhistogram() {
    let folder = TempDir::new().unwrap();
    let log = folder.path().join("run.hlog");
    let finished = perf(&format!("-h relay -c 10 -C 100 --hdr-log {}", log.display()));
    assert!(finished.is_success, "{}", finished.text);
    let log = std::fs::read(log).unwrap();
    let tags: Vec<_> = (IntervalLogIterator::new(&log).map(Result::unwrap))
        .filter_map(|entry| match entry {
            LogEntry::Interval(histogram) => histogram.tag().map(|tag| tag.as_str()),
            _ => None,
        })
        .collect();
    assert!(tags.contains(&"delivery") && tags.contains(&"confirm"), "{tags:?}");
}

#[test]
fn comparison_interleaves_brokers_and_skips_the_disk_where_nothing_syncs() {
    let finished = perf("compare -h a=relay -h b=relay -h disk --repeat 2 -C 100");
    let runs = finished.results["runs"].as_array().unwrap();
    assert_eq!(runs.iter().map(|run| &run["broker"]).collect::<Vec<_>>(), ["a", "b", "a", "b"]);
    assert!(finished.text.contains("spread") && finished.text.contains("first ÷ this"));
}

#[test]
fn disk_loop_syncs_whole_confirm_windows() {
    let finished = perf("-h disk -f persistent -c 7 -z 0.05 --warmup 0");
    let confirmed = finished.run()["confirmed"].as_u64().expect(&finished.text);
    assert!(confirmed > 0 && confirmed.is_multiple_of(7));
}

#[test]
fn sweep_says_so_when_no_rate_holds_the_limit() {
    let finished = perf("sweep -h relay -a --p99 0.001 -z 0.1 --warmup 0");
    let offered = |index: usize| &finished.results["runs"][index]["step"]["rate"]["offered"];
    assert_eq!([offered(0), offered(1)], [1000.0, 2000.0], "{}", finished.text);
    assert!(finished.text.contains("at no rate that was tried"), "{}", finished.text);
}

#[test]
fn report_is_self_contained_and_keeps_names_as_text() {
    let folder = TempDir::new().unwrap();
    let [json, first, second] = ["json", "first", "second"].map(|name| folder.path().join(name));
    let names = "-h <i>=relay -d <script> --description <img> -mp note=<u>";
    let finished = perf(&format!("{names} -C 1000 --html {}", first.display()));
    let page = std::fs::read_to_string(first).unwrap();
    assert!(page.contains("<svg") && page.contains("&lt;script&gt;"), "{}", finished.text);
    for markup in ["<i>", "<script", "<img", "<u>", "src=", "<link"] {
        assert!(!page.contains(markup), "{markup}");
    }

    std::fs::write(&json, finished.results.to_string()).unwrap();
    let mut report = leveret();
    report.args(["perf", "report"]).arg(json).arg("--html").arg(&second);
    assert!(report.status().unwrap().success());
    let table = |page: &str| page.split_once("<tbody>").unwrap().1.to_owned();
    assert_eq!(table(&std::fs::read_to_string(second).unwrap()), table(&page));
}
