//! Workload files and command lines, as users write them.

use tempfile::TempDir;

use crate::{Finished, perf};

fn run_file(text: &str, options: &str) -> Finished {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("mine.toml");
    std::fs::write(&file, text).unwrap();
    perf(&format!("{} --uri relay {options}", file.display()))
}

const FILE: &str = "# Mine\npmessages = 50\nsize = 100\n\n[message-properties]\nappId = \"a\"\n";

#[test]
fn windows_line_ends_and_a_byte_order_mark_give_the_same_run() {
    let clean = run_file(FILE, "");
    assert_eq!(clean.run()["delivered"], 50, "{}", clean.text);
    let windows = FILE.replace('\n', "\r\n");
    for text in [format!("\u{feff}{FILE}"), format!("\u{feff}{windows}"), windows] {
        let finished = run_file(&text, "");
        assert_eq!(finished.run()["workload"], clean.run()["workload"], "{}", finished.text);
        assert_eq!(finished.run()["delivered"], 50);
    }
}

#[test]
fn misspelt_key_is_named_with_its_line() {
    let Finished { is_success, text, .. } = run_file(&FILE.replace("size", "szie"), "");
    assert!(!is_success && text.contains("line 3") && text.contains("`szie`"), "{text}");
}

#[test]
fn flag_overrides_the_file_even_with_its_default_value() {
    let finished = run_file(FILE, "-s 16");
    let workload = &finished.run()["workload"];
    assert_eq!((&workload["size"], &workload["pmessages"]), (&16.into(), &50.into()));
    assert_eq!(workload["id"], "mine");
}

#[test]
fn perftest_spellings_mean_what_the_long_flags_do() {
    let common = "-h relay -x 2 -y 2 -C 10";
    let short = perf(&format!("{common} -qp q-%d -qpf 1 -qpt 2 -qq -mp priority=1 -ad true -c -1"));
    let long = perf(&format!(
        "{common} --queue-pattern q-%d --queue-pattern-from 1 --queue-pattern-to 2 \
         --quorum-queue --message-properties priority=1 --auto-delete true"
    ));
    assert_eq!(short.run()["delivered"], 20, "{}", short.text);
    assert_eq!(short.run()["workload"], long.run()["workload"]);
}

#[test]
fn what_cannot_be_done_is_refused_by_name() {
    let long_name = format!("-u {}", "q".repeat(256));
    for (options, cause) in [
        ("-sni host", "-sni: add ?server_name_indication=NAME"),
        ("-r 0", "--rate must be above 0"),
        ("-z inf", "--time must be a finite number"),
        ("-q 5 -A 6", "no ack would ever be sent"),
        ("-x 0 -y 0", "needs a publisher or a consumer"),
        ("-y 2000000", "at most 1000000"),
        ("-s 999999999999", "a body may have at most"),
        ("-s 1000000 --keys 100000", "needs more than 2048 MiB"),
        ("-mp priority=300", "priority is from 0 to 255"),
        ("-qp q -qpf 1 -qpt 2", "needs %d"),
        ("--rpc", "the relay cannot run this workload"),
        ("--tls", "the relay cannot run this workload"),
        ("-q 5 --shuffle-acks 6", "no ack would ever be sent"),
        ("-q 5 -A 2 -n 5", "no ack would ever be sent"),
        ("-m 5 --in-flight 4", "no transaction would ever fill"),
        ("-m 5 -c 5", "--confirm excludes --ptxsize"),
        ("--channels 0", "--channels must be above 0"),
        ("--broker-pid 1", "more of --broker-pid than of URIs"),
        ("--cpus 1000", "cannot run on CPU 1000"),
        (&long_name, "longer than the 255 bytes"),
    ] {
        let Finished { is_success, text, .. } = perf(&format!("-h relay -C 1 {options}"));
        assert!(!is_success && text.contains(cause), "{options}: {text}");
    }
    assert!(perf("-h amqps://127.0.0.1:1?verify=verify_none").text.contains("cacertfile"));
}
