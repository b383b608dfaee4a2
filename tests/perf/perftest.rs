//! PerfTest's command lines.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use tempfile::TempDir;

use crate::{Server, leveret, perf};

#[test]
fn its_flags_move_every_message_with_all_checks() {
    let (server, folder) = (Server::start(), TempDir::new().unwrap());
    let [short, long] = ["a", "b"].map(|name| folder.path().join(name).display().to_string());
    fs::write(&short, "").and_then(|()| fs::write(&long, "{}".repeat(100_000))).unwrap();
    for (flags, delivered) in [
        ("-jb -s 2000 -bc 7 -c 10", 50),
        (&format!("-B {short},{long} -T application/json"), 50),
        ("-vr 5000:1 -vr 0:1 -vs 100:1 -vs 20:1 -vl 10:1", 50),
        ("-x 2 -X 3 -y 1 -Y 2 -u shared -D 0 -A 0 -m 0", 300),
        ("-sq -u stream -sco next -mp priority=5,timestamp=2007-12-03T10:15:30+01:00", 50),
        (
            "-qp p-%d -F 1 -T 2 -x 2 -y 2 -ms -hst 10 --shutdown-timeout -1 --netty-threads=2 -prsd 1",
            100,
        ),
    ] {
        let finished = server.perf(&format!("{flags} -C 50"));
        assert!(finished.is_success, "{flags}: {}", finished.text);
        assert!(
            finished.text.contains("none lost, repeated, reordered, corrupt"),
            "{flags}: {}",
            finished.text
        );
        assert_eq!(finished.run()["delivery_latency"]["count"], delivered, "{flags}");
    }
}

#[test]
fn a_run_without_a_limit_goes_through_its_sizes_and_reports_each_interval() {
    let (server, folder) = (Server::start(), TempDir::new().unwrap());
    let (mut command, csv) = (leveret(), folder.path().join("out.csv"));
    let flags =
        "-C 0 -r 200 -i 0.1 -vs 16:1 -vs 70000:1 -d a,b -mpr -mpp 0 -mt site=x -em wanted=200";
    command
        .args(["perf", "-h", &format!("amqp://127.0.0.1:{}", server.port), "-o"])
        .arg(&csv)
        .args(flags.split(' '));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let address = lines.next().unwrap().replace("metrics at http://", "").replace("/metrics", "");
    lines
        .find(|line| line.split(" s ").next().unwrap().trim().parse::<f64>().unwrap() > 1.2)
        .unwrap();
    let (mut socket, mut page) = (TcpStream::connect(address).unwrap(), String::new());
    socket
        .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
        .and_then(|()| socket.read_to_string(&mut page))
        .unwrap();
    assert!(
        page.contains("\nperftest_wanted{site=\"x\"} 200\n")
            && page.contains("\nperftest_consumed{"),
        "{page}"
    );
    assert!(page.contains("\nperftest_latency_seconds{site=\"x\",quantile=\"0.99\"} "), "{page}");
    rustix::process::kill_process(
        rustix::process::Pid::from_child(&child),
        rustix::process::Signal::INT,
    )
    .unwrap();
    let ended = child.wait_with_output().unwrap();
    assert!(
        ended.status.success() && String::from_utf8(ended.stdout).unwrap().contains("none lost")
    );
    let csv = fs::read_to_string(csv).unwrap();
    assert!(
        csv.starts_with("id,time (s),published (msg/s),") && csv.contains("\n\"a,b\",0.100,"),
        "{csv}"
    );
}

#[test]
fn a_backlog_is_drained_until_its_queue_is_empty() {
    let server = Server::start();
    let limits =
        "-qa x-max-length=10,x-dead-letter-exchange=amq.default,x-dead-letter-routing-key=dead";
    assert!(server.perf("-u dead -y 0 -C 1 -c 1 -z 0 -sst 60").is_success);
    assert!(server.perf(&format!("-u q -y 0 -C 50 -c 10 {limits}")).is_success);
    let drained = server.perf("-u dead -x 0 -ew empty");
    assert!(drained.is_success && drained.run()["delivered"] == 41, "{}", drained.text);
}

#[test]
fn flags_for_a_queues_arguments_reach_the_broker() {
    let finished = Server::start().perf("-sq -mlb 10mb -smssb 1mb -ma PT10M -ll balanced -C 5");
    assert!(finished.is_success, "{}", finished.text);
    let arguments = &finished.run()["workload"]["queue-args"];
    assert!(arguments["x-max-length-bytes"] == 10_000_000 && arguments["x-max-age"] == "600s");
}

#[test]
fn a_flag_that_is_not_built_is_refused_with_what_to_do() {
    for (flags, advice) in [
        ("--metrics-datadog-api-key=k", "--metrics-prometheus"),
        ("-o2uri https://example.com", "as the password"),
        ("-sni host", "server_name_indication"),
    ] {
        let finished = perf(&format!("--uri disk -C 1 {flags}"));
        assert!(!finished.is_success && finished.text.contains(advice), "{}", finished.text);
    }
}
