//! Starting and stopping: signals, and each thing that can keep the broker from starting.

use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixDatagram;

use leveret::protocol::amqp091::codec::method::ConnectionCloseOk;
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::io::Errno;
use rustix::process::Signal;

use crate::harness::{Api, Broker, Exit, refusing, until};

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

/// The sync that fails is the first of a new catalog, so this leaves that half made.
#[test]
fn failed_sync_of_the_catalog_ends_the_process_and_the_next_start_goes_on() {
    const FDATASYNC: i64 = if cfg!(target_arch = "x86_64") { 75 } else { 83 };
    let mut broker = Broker::stopped();
    let exit = refusing(&[FDATASYNC], Errno::IO, || broker.launch(broker.command()).unwrap_err());
    assert_one_message(exit, ["cannot sync the catalog", "stopping"]);
    broker.restart(1);
    broker.client().queue("served");
}

#[test]
fn a_broker_that_still_reads_its_data_is_alive_and_not_ready() {
    let address = TcpListener::bind("127.0.0.18:0").unwrap().local_addr().unwrap();
    let mut broker = Broker::stopped().flags(&["--http", &address.to_string()]);
    // Nobody writes to the pipe, so the start waits for it.
    std::fs::create_dir(broker.data_dir()).unwrap();
    mkfifoat(CWD, broker.data_dir().join("format"), Mode::RUSR).unwrap();
    broker.begin();
    until("the listener", || TcpStream::connect(address).is_ok());
    let probes = ["/health/live", "/health/ready"].map(|it| Api::at(address).status("GET", it));
    assert_eq!(probes, [200, 503]);
}
