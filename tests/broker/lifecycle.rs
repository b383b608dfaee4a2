//! Starting and stopping: signals, and each thing that can keep the broker from starting.

use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::Command;

use leveret::protocol::amqp091::codec::method::ConnectionCloseOk;
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::harness::{Broker, Exit};

#[track_caller]
fn assert_one_message(exit: Exit, words: [&str; 2]) {
    assert_eq!((exit.status.code(), exit.output.lines().count()), (Some(1), 1), "{exit:?}");
    assert!(words.iter().all(|word| exit.output.contains(word)), "{exit:?}");
}

#[test]
fn sigterm_and_sigint_close_every_connection_with_320_and_exit_0() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut broker = Broker::start();
        let mut clients: Vec<_> = (0..broker.cores).map(|_| broker.raw()).collect();
        let _never_answers = broker.raw();
        broker.signal(signal);
        for client in &mut clients {
            assert_eq!(client.close_reason().0, 320);
            client.send(0, ConnectionCloseOk {});
        }
        assert_eq!(broker.wait().status.code(), Some(0));
    }
}

#[test]
fn log_says_how_many_cores_are_used() {
    assert!(Broker::start().log().contains("using 3 cores"));
}

#[test]
fn port_in_use_gives_one_message_with_the_cure() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let mut broker = Broker::stopped().flags(&["--listen", &address]);
    assert_one_message(broker.launch(broker.command()).unwrap_err(), [&address, "--listen"]);
}

fn launch_with_memlock(soft_kib: u64, hard_kib: u64) -> Result<(), Exit> {
    let mut broker = Broker::stopped();
    let mut command = broker.command();
    let limit = Rlimit { current: Some(soft_kib << 10), maximum: Some(hard_kib << 10) };
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Memlock, limit)?)) };
    broker.launch(command)
}

#[test]
fn low_memlock_limit_gives_one_message_with_the_cure() {
    assert_one_message(launch_with_memlock(64, 64).unwrap_err(), ["is 64 KiB", "LimitMEMLOCK"]);
}

#[test]
fn low_soft_memlock_limit_is_raised() {
    launch_with_memlock(64, 8192).unwrap();
}

#[test]
fn systemd_hears_when_the_broker_is_ready_and_when_it_stops() {
    let broker = Broker::stopped();
    let path = broker.path("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_nonblocking(true).unwrap();
    broker.env("NOTIFY_SOCKET", path.to_str().unwrap()).started().stop();
    for state in ["READY=1\n", "STOPPING=1\n"] {
        let mut buffer = [0; 64];
        let length = systemd.recv(&mut buffer).unwrap();
        assert_eq!(&buffer[..length], state.as_bytes());
    }
}

/// The broker's command, under which the system call of that number fails.
fn failing(broker: &Broker, call: i64, error: Errno) -> Command {
    let refusal = SeccompAction::Errno(error.raw_os_error() as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let rules = [(call, Vec::new())].into();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, architecture).unwrap();
    let program = BpfProgram::try_from(filter).unwrap();

    let mut command = broker.command();
    let forbid =
        move || seccompiler::apply_filter(&program).map_err(|_| std::io::Error::last_os_error());
    // SAFETY: the closure makes two system calls, and allocates nothing.
    unsafe { command.pre_exec(forbid) };
    command
}

#[test]
fn forbidden_io_uring_gives_one_message_with_the_cure() {
    /// The same on every architecture.
    const IO_URING_SETUP: i64 = 425;
    let mut broker = Broker::stopped();
    let command = failing(&broker, IO_URING_SETUP, Errno::PERM);
    assert_one_message(broker.launch(command).unwrap_err(), ["io_uring", "seccomp"]);
}

/// The sync that fails is the first of a new catalog, so this leaves that half made.
#[test]
fn failed_sync_of_the_catalog_ends_the_process_and_the_next_start_goes_on() {
    const FDATASYNC: i64 = if cfg!(target_arch = "x86_64") { 75 } else { 83 };
    let mut broker = Broker::stopped();
    let command = failing(&broker, FDATASYNC, Errno::IO);
    assert_one_message(
        broker.launch(command).unwrap_err(),
        ["cannot sync the catalog", "stopping"],
    );
    broker.restart(1);
    broker.client().queue("served");
}
