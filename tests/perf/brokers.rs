//! Whole runs against a real broker.

use crate::{Server, perf};

/// The path of each workload in a folder of the repository.
fn workloads(folder: &str) -> Vec<String> {
    let entries = std::fs::read_dir(format!("{}/{folder}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name.ends_with(".toml")).map(|name| format!("{folder}/{name}")).collect()
}

#[test]
fn every_standard_workload_runs_on_leveret_and_the_relay_and_loses_nothing() {
    let files = workloads("perf");
    let options = "-h leveret -h relay --repeat 1 -C 40 -z 600";
    let finished = perf(&format!("compare {} {options}", files.join(" ")));
    let runs = finished.results["runs"].as_array().expect(&finished.text);
    assert!(finished.is_success && runs.len() == 2 * files.len(), "{}", finished.text);
    for run in runs {
        assert_eq!(run["checks"][0]["verdict"], "passed", "{}", run["workload"]["id"]);
        assert!(run["delivered"].as_u64() >= Some(40) && run["broker_cpu"].is_number());
    }
}

#[test]
fn every_feature_workload_runs_on_leveret_and_loses_nothing() {
    for file in workloads("perf/features") {
        // A thousand messages in all, and few enough objects for a debug build and 1,024 files.
        let scale = match &file["perf/features/".len()..] {
            "channels-200.toml" => "-C 5",
            "keys-10k.toml" => "-C 1000 -y 600 --queues 600 --keys 600",
            "topic-100k.toml" => "-C 1000 --bindings 1000 --keys 1000",
            "idle-10k.toml" => "-C 1000 --idle 100",
            "trickle-10k.toml" => "-C 10 -x 100 -y 100 --queues 100 -r 1000",
            _ => "-C 1000",
        };
        let finished = perf(&format!("{file} -h leveret -z 100 {scale}"));
        assert!(finished.is_success, "{file}: {}", finished.text);
        assert_eq!(finished.checks("passed")[0]["name"], "lost", "{file}");
        assert_eq!(finished.run()["published"], 1000, "{file}");
    }
}

#[test]
fn every_kind_of_churn_is_counted_and_timed_with_the_cpu_of_the_broker() {
    for file in workloads("perf/churn") {
        let finished = perf(&format!("{file} -h leveret -C 20 -z 600"));
        let run = finished.run();
        assert!(finished.is_success && run["broker_cpu"].is_number(), "{file}: {}", finished.text);
        assert!(run["operations"] == 20 && run["round_trip_latency"]["count"] == 20, "{file}");
    }
    assert!(perf("-h leveret --churn queue -s 100").text.contains("--churn moves no messages"));
}

#[test]
fn relay_stands_in_for_work_that_is_bound_by_round_trips() {
    for name in ["get", "rpc", "prefetch-1", "prefetch-10", "shuffled-acks", "workers"] {
        let finished = perf(&format!("perf/features/{name}.toml -h relay -C 2000 -z 600"));
        assert!(finished.is_success && finished.run()["delivered"] == 2000, "{}", finished.text);
    }
}

#[test]
fn workload_that_asks_for_tls_never_runs_without() {
    let finished = perf("-h leveret --tls -C 1");
    assert!(finished.run()["uri"].as_str().expect(&finished.text).starts_with("amqps://"));
    assert!(Server::start().perf("--tls -C 1").text.contains("it asks for amqps://"));
}

/// The first channel is delivered to while the others are still being set up.
#[test]
fn channels_drain_a_backlog_and_their_transactions_settle_all_of_it() {
    let server = Server::start();
    assert!(server.perf("-y 0 -x 3 --channels 2 -u q -C 1001 -m 10").is_success);
    let drained = server.perf("-x 0 -y 3 --channels 3 -u q -q 100 -n 7 -D 900");
    assert!(drained.is_success && drained.run()["delivered"] == 2700, "{}", drained.text);
    let last = server.perf("-u q -C 1");
    assert!(last.text.contains("include 303 messages that were waiting"), "{}", last.text);
}

#[test]
fn publishers_and_consumers_on_different_threads_keep_each_other_going() {
    let cpu = leveret::cpus::allowed().unwrap()[0];
    for channels in [1, 2] {
        let options = format!("-x 5 -y 4 --queues 2 -C 300 --in-flight 1 --cpus {cpu},{cpu}");
        let finished = Server::start().perf(&format!("{options} --channels {channels}"));
        assert_eq!(finished.run()["delivered"], 1500, "{}", finished.text);
        assert!(finished.is_success);
    }
}

#[test]
fn backlog_is_filled_by_one_run_and_drained_by_another() {
    let server = Server::start();
    let filled = server.perf("-y 0 -u backlog -C 5000");
    assert!(filled.is_success && filled.run()["publish_rate"].as_f64() > Some(0.0));
    let drained = server.perf("-x 0 -u backlog -D 5000 -q 100");
    assert!(drained.is_success && drained.run()["delivery_rate"].as_f64() > Some(0.0));
    assert!(drained.text.contains("lost, since the publishers are elsewhere (0 missing"));
    assert!(drained.run()["delivery_latency"].is_null());
}

/// Declaring a queue with other arguments fails exactly if it is still there.
#[test]
fn run_removes_the_queue_that_it_made_and_no_other() {
    let server = Server::start();
    assert!(server.perf("-u q -C 1 -qa x-max-priority=1").is_success);
    assert!(server.perf("-u q -C 1 -qa x-max-priority=2 -ad false").is_success);
    assert!(server.perf("-u q -C 1 --predeclared").is_success);
    let refused = server.perf("-u q -C 1 -qa x-max-priority=3");
    assert!(refused.text.contains("406 PRECONDITION_FAILED"), "{}", refused.text);
}

#[test]
fn message_in_a_queue_that_it_does_not_match_is_misrouted() {
    let (server, topology) = (Server::start(), "-e e -qp q%d -qpf 1 -qpt 2 -y 2");
    assert!(server.perf(&format!("{topology} -t fanout -C 1 -ad false")).is_success);
    // The exchange is taken for a direct one, and the run is long enough for a copy to arrive.
    let finished = server.perf(&format!("{topology} -p -x 2 -C 500 --in-flight 1"));
    assert!(finished.breaches().iter().any(|(name, _)| *name == "misrouted"), "{}", finished.text);
}

#[test]
fn refused_login_is_explained_without_the_password() {
    let server = Server::start();
    let refused = perf(&format!("-h amqp://guest:sesame@127.0.0.1:{}", server.port));
    assert!(!refused.is_success && refused.text.contains("403 ACCESS_REFUSED"), "{}", refused.text);
    assert!(!refused.text.contains("sesame"));

    let finished = perf(&format!("-h amqp://guest:guest@127.0.0.1:{} -C 1", server.port));
    assert!(
        finished.is_success && !(finished.text + &finished.results.to_string()).contains("guest")
    );
}

#[test]
fn idle_connections_are_kept_alive_by_heartbeats() {
    let finished = Server::start().perf("-b 2 -P 7 -C 2");
    assert!(finished.is_success && finished.run()["delivered"] == 2, "{}", finished.text);
}
