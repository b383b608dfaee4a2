//! Addresses, and the PROXY protocol.

use std::net::{SocketAddr, TcpListener};

use leveret::protocol::amqp091::codec::{Method, PROTOCOL_HEADER};

use crate::harness::*;

fn addresses(broker: &Broker) -> Vec<SocketAddr> {
    let log = broker.log();
    let found = log.lines().filter_map(|line| line.split_once("listening for AMQP on "));
    found.map(|(_, address)| address.parse().unwrap()).collect()
}

#[test]
fn several_listeners_serve_one_broker() {
    // Containers often have no IPv6.
    let second = if TcpListener::bind("[::1]:0").is_ok() { "[::1]:0" } else { "127.0.0.2:0" };
    let broker =
        Broker::stopped().flags(&["--listen", "127.0.0.1:0", "--listen", second]).started();
    let [first, second] = addresses(&broker)[..] else { panic!("{}", broker.log()) };
    assert_ne!(first.ip(), second.ip());
    let client = broker.client();
    client.queue("q");
    client.send("q", "across");
    let mut raw = Raw::open(second);
    raw.consume("q", true);
    assert_eq!(raw.delivery().body, b"across");
}

#[test]
fn taken_address_is_an_error_if_it_was_given_and_a_warning_if_not() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = holder.local_addr().unwrap();
    for flag in ["--listen", "--http", "--metrics"] {
        let said = Broker::stopped().flags(&[flag, &taken.to_string()]).refusal();
        assert!(
            said.contains(&format!("cannot listen on {taken}")) && said.contains(flag),
            "{said}"
        );
    }
    // The API's port is found free, and the one 20 above it is held.
    poll("two ports 20 apart", || {
        let holder = TcpListener::bind("127.0.0.1:0").unwrap();
        let http = format!("127.0.0.1:{}", holder.local_addr().unwrap().port() - 20);
        let mut broker = Broker::stopped().flags(&["--http", &http]);
        let started = broker.launch(broker.command());
        if started.as_ref().is_err_and(|exit| exit.output.contains("with --http")) {
            return None;
        }
        started.unwrap();
        assert!(broker.logged("WARN cannot listen on").contains("--metrics"));
        Some(())
    });
}

#[test]
fn api_and_metrics_can_each_be_off() {
    for (flag, serves_api) in [("--http", false), ("--metrics", true)] {
        let log = Broker::stopped().flags(&[flag, "off"]).started().log();
        assert_eq!(log.contains("listening for HTTP"), serves_api);
        assert!(!log.contains("listening for metrics"));
    }
}

#[test]
fn proxied_client_has_the_address_in_its_header_and_is_never_loopback() {
    let broker = Broker::stopped().flags(&["--proxy-protocol"]).started();
    let mut stalled = Raw::connect(broker.address());
    stalled.write(b"PROXY TCP4 192.0.");
    let binary = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\x7f\0\0\x09\x7f\0\0\x01\x0f\xa0\x16\x28";
    for (header, client) in [
        (&b"PROXY TCP6 ::1 ::1 4000 5672\r\n"[..], "[::1]:4000"),
        (binary, "127.0.0.9:4000"),
        (b"PROXY UNKNOWN\r\n", "127.0.0.1:"),
    ] {
        let mut raw = Raw::connect(broker.address());
        header.chunks(5).for_each(|part| raw.write(part));
        assert!(matches!(raw.log_in("guest", "guest"), Method::ConnectionClose(_)));
        assert!(
            broker
                .logged(&format!("\"guest\" from {client}"))
                .contains("only connect from loopback")
        );
    }
    let mut bare = Raw::connect(broker.address());
    bare.write(PROTOCOL_HEADER);
    assert!(bare.frame().is_none());
    broker.logged("it sent no PROXY header");
}

#[test]
fn proxy_header_is_not_believed_unless_asked_for() {
    let broker = Broker::start();
    let mut raw = Raw::connect(broker.address());
    raw.write(b"PROXY TCP4 192.0.2.7 192.0.2.1 4000 5672\r\n");
    let client = raw.socket().local_addr().unwrap();
    assert!(
        broker.logged(&format!("refused the connection from {client}")).contains("proxy-protocol")
    );
}
