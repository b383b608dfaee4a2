//! The broker on epoll and file threads, where it can have no ring.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::harness::{Broker, refusing, run};

const IO_URING: [i64; 3] =
    [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];

/// Runs tests of other topics as Docker's default seccomp profile would.
macro_rules! again {
    ($($topic:ident::$test:ident,)*) => {$(
        #[test]
        fn $test() {
            refusing(&IO_URING, Errno::PERM, crate::$topic::$test);
        }
    )*};
}

again! {
    messaging::publishers_and_consumers_on_all_shards_lose_and_reorder_nothing,
    messaging::body_of_many_frames_arrives_whole_after_a_restart,
    messaging::client_that_shuts_its_side_with_a_full_socket_still_gets_all_its_answers,
    durability::queues_stay_in_order_while_the_cores_change,
    crashes::nothing_confirmed_is_lost_in_a_few_crashes,
    backlogs::backlog_comes_back_in_order_and_acks_free_the_disk,
}

/// The one line in which the log speaks of io_uring gives the cause, and the API agrees.
#[track_caller]
fn assert_runs_on_epoll(broker: &Broker, cause: &str) {
    let said = broker.logged("using epoll instead of io_uring on 3 of 3 cores: ");
    assert!(said.contains(cause), "{said}");
    assert_eq!(broker.log().lines().filter(|line| line.contains("io_uring")).count(), 1);
    assert_eq!(broker.api().get("/api/nodes")[0]["cores"][2]["io_driver"], "epoll");
    broker.client().queue("served");
}

#[test]
fn log_gives_the_cause_of_a_refused_ring() {
    for (error, cause) in [(Errno::PERM, "not permitted"), (Errno::NOSYS, "not implemented")] {
        refusing(&IO_URING, error, || assert_runs_on_epoll(&Broker::start(), cause));
    }
}

fn with_memlock(soft_kib: u64, hard_kib: u64) -> Broker {
    let mut broker = Broker::stopped();
    let mut command = broker.command();
    let limit = Rlimit { current: Some(soft_kib << 10), maximum: Some(hard_kib << 10) };
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Memlock, limit)?)) };
    broker.launch(command).unwrap();
    broker
}

#[test]
fn low_memlock_limit_is_given_as_the_cause() {
    assert_runs_on_epoll(&with_memlock(64, 64), "is 64 KiB");
}

#[test]
fn low_soft_memlock_limit_is_raised() {
    assert!(!with_memlock(64, 8192).log().contains("is 64 KiB"));
}

#[test]
fn disk_that_fills_at_once_works_again_when_there_is_room() {
    let disk = tempfile::tempdir().unwrap();
    let on_small_disk = || {
        let script = r#"mount -t tmpfs -o size=256m small "$LEVERET_SMALL_DISK" && exec "$@""#;
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", script, "sh"]);
        command.env("LEVERET_SMALL_DISK", disk.path());
        command
    };
    if !on_small_disk().arg("true").output().is_ok_and(|it| it.status.success()) {
        return eprintln!("skipped: a small disk needs user namespaces");
    }
    let test = "full_disk::disk_that_fills_at_once_works_again_when_there_is_room";
    let mut command = on_small_disk();
    command.arg(std::env::current_exe().unwrap()).args(["--ignored", "--exact", test]);
    let exit = refusing(&IO_URING, Errno::PERM, || run(&mut command));
    assert!(exit.status.success() && exit.output.contains("1 passed"), "{}", exit.output);
}
