//! TLS, client certificates and EXTERNAL.

use std::fs;
use std::net::{SocketAddr, TcpStream};

use leveret::protocol::amqp091::codec::{Method, PROTOCOL_HEADER};
use rustix::process::Signal;

use crate::harness::*;

/// A stopped broker with a TLS port, and the authority that `ca.pem` beside it is of.
fn prepared(flags: &[&str]) -> (Broker, Authority) {
    let broker = Broker::stopped().flags(&["--tls-listen", "127.0.0.1:0"]).flags(flags);
    let authority = Authority::new(&broker.path("ca.pem"));
    authority.issue("broker", &broker.path("broker.pem"));
    (with_file(broker, "--tls-cert", "broker.pem"), authority)
}

fn with_file(broker: Broker, flag: &str, file: &str) -> Broker {
    let path = broker.path(file);
    broker.flags(&[flag, path.to_str().unwrap()])
}

fn port(broker: &Broker) -> SocketAddr {
    broker.logged("listening for AMQPS on ").parse().unwrap()
}

fn tls_tunnel(broker: &Broker, header: &[u8], ca: &str, own: Option<&str>) -> SocketAddr {
    let own = own.map(|name| broker.path(name));
    let own = own.as_deref().map(|file| (file, file));
    tunnel(
        port(broker),
        header,
        Some(leveret::tls::client_config(Some(&broker.path(ca)), own).unwrap()),
    )
}

fn connect(broker: &Broker, ca: &str, own: Option<&str>, query: &str) -> lapin::Result<Client> {
    Client::connect(&format!("amqp://guest:guest@{}/%2f{query}", tls_tunnel(broker, b"", ca, own)))
}

const EXTERNAL: &str = "?auth_mechanism=external";

#[test]
fn messages_of_every_size_reach_a_consumer_that_lets_its_socket_fill() {
    let broker = prepared(&[]).0.started();
    let client = connect(&broker, "ca.pem", None, "").unwrap();
    let mut slow = Raw::open(tls_tunnel(&broker, b"", "ca.pem", None));
    client.queue("q");
    slow.consume("q", true);
    let bodies: Vec<Vec<u8>> =
        (0..24).map(|power| (0..1 << power).map(|at| (at % 251) as u8).collect()).collect();
    client.publish("", "q", transient(), &bodies);
    assert!(bodies.iter().all(|body| slow.delivery().body == *body));
    client.close();
}

#[test]
fn certificate_logs_in_as_the_user_that_its_chosen_part_names() {
    for (part, user) in
        [("distinguished-name", "CN=shop,O=Acme"), ("common-name", "shop"), ("dns", "shop.test")]
    {
        let flags = ["--tls-login", part, "--default-user", user, "--default-pass", "unused"];
        let (broker, authority) = prepared(&flags);
        let broker = with_file(broker, "--tls-client-ca", "ca.pem").started();
        authority.issue("shop", &broker.path("shop.pem"));
        authority.issue("other", &broker.path("other.pem"));
        connect(&broker, "ca.pem", Some("shop.pem"), EXTERNAL).unwrap().queue("q");
        assert!(connect(&broker, "ca.pem", Some("other.pem"), EXTERNAL).is_err());
        assert!(broker.logged("refused the user").contains("other"));
    }
}

#[test]
fn external_needs_both_a_certificate_and_the_setting() {
    for (flags, own) in [(&["--tls-login", "common-name"][..], None), (&[], Some("guest.pem"))] {
        let (broker, authority) = prepared(&[flags, &["--tls-client-cert", "optional"]].concat());
        let broker = with_file(broker, "--tls-client-ca", "ca.pem").started();
        authority.issue("guest", &broker.path("guest.pem"));
        let mut raw = Raw::connect(tls_tunnel(&broker, b"", "ca.pem", own));
        raw.write(PROTOCOL_HEADER);
        raw.method();
        raw.send(
            0,
            leveret::protocol::amqp091::codec::method::ConnectionStartOk {
                mechanism: b"EXTERNAL",
                ..Default::default()
            },
        );
        assert_eq!(raw.close_reason().0, 403);
        broker.logged("EXTERNAL needs");
        connect(&broker, "ca.pem", own, "").unwrap().close();
    }
}

#[test]
fn with_tls_login_only_a_right_password_is_refused() {
    let (broker, authority) = prepared(&["--tls-login", "common-name", "--tls-login-only"]);
    let broker = with_file(broker, "--tls-client-ca", "ca.pem").started();
    authority.issue("guest", &broker.path("guest.pem"));
    for address in [broker.address(), tls_tunnel(&broker, b"", "ca.pem", Some("guest.pem"))] {
        let mut raw = Raw::connect(address);
        let answer = raw.log_in("guest", "guest");
        assert!(
            matches!(answer, Method::ConnectionClose(it) if it.reply_code == 403),
            "{answer:?}"
        );
    }
    connect(&broker, "ca.pem", Some("guest.pem"), EXTERNAL).unwrap().close();
}

#[test]
fn missing_foreign_and_revoked_certificates_are_refused_with_the_cause() {
    let (broker, authority) = prepared(&[]);
    Authority::new(&broker.path("foreign-ca.pem")).issue("foreign", &broker.path("foreign.pem"));
    ["good", "bad"].iter().for_each(|name| authority.issue(name, &broker.path(name)));
    authority.revoke("bad", &broker.path("crl.pem"));
    let broker = with_file(broker, "--tls-client-ca", "ca.pem");
    let broker = with_file(broker, "--tls-client-crl", "crl.pem").started();
    for (own, cause) in [
        (None, "no certificates"),
        (Some("foreign.pem"), "UnknownIssuer"),
        (Some("bad"), "Revoked"),
    ] {
        assert!(connect(&broker, "ca.pem", own, "").is_err());
        broker.logged(cause);
    }
    connect(&broker, "ca.pem", Some("good"), "").unwrap().close();
}

#[test]
fn an_expired_revocation_list_is_refused_at_the_start_and_at_a_reload() {
    let (broker, authority) = prepared(&[]);
    let broker = with_file(broker, "--tls-client-ca", "ca.pem");
    let (mut broker, cause) =
        (with_file(broker, "--tls-client-crl", "crl.pem"), "crl.pem expired at 2021-01-01");
    authority.revoke_until("bad", 2021, &broker.path("crl.pem"));
    assert!(broker.refusal().contains(cause));
    authority.revoke("bad", &broker.path("crl.pem"));
    broker.restart(1);
    authority.revoke_until("bad", 2021, &broker.path("crl.pem"));
    broker.signal(Signal::HUP);
    assert!(broker.logged("keeping the old").contains(cause));
}

#[test]
fn a_reload_closes_only_the_connections_whose_certificate_is_now_revoked() {
    let (broker, authority) = prepared(&[]);
    ["good", "bad"].iter().for_each(|name| authority.issue(name, &broker.path(name)));
    authority.revoke("nobody", &broker.path("crl.pem"));
    let broker = with_file(broker, "--tls-client-ca", "ca.pem");
    let broker = with_file(broker, "--tls-client-crl", "crl.pem").started();
    let good = connect(&broker, "ca.pem", Some("good"), "").unwrap();
    let mut bad = Raw::open(tls_tunnel(&broker, b"", "ca.pem", Some("bad")));
    authority.revoke("bad", &broker.path("crl.pem"));
    broker.signal(Signal::HUP);
    let (code, reason) = bad.close_reason();
    assert!(code == 320 && reason.contains("Revoked"), "{code} {reason}");
    good.queue("still served");
}

#[test]
fn sighup_swaps_the_certificate_and_keeps_the_old_one_if_the_new_is_bad() {
    let broker = prepared(&[]).0.started();
    let early = connect(&broker, "ca.pem", None, "").unwrap();
    fs::write(broker.path("broker.pem"), "half written").unwrap();
    broker.signal(Signal::HUP);
    assert!(broker.logged("keeping the old").contains("broker.pem holds no certificate"));
    connect(&broker, "ca.pem", None, "").unwrap().close();

    Authority::new(&broker.path("new-ca.pem")).issue("broker", &broker.path("broker.pem"));
    broker.signal(Signal::HUP);
    broker.logged("reloaded the TLS");
    connect(&broker, "new-ca.pem", None, "").unwrap().close();
    assert!(connect(&broker, "ca.pem", None, "").is_err());
    early.queue("still served");
}

#[test]
fn silent_and_plain_clients_are_dropped_and_delay_nobody() {
    let broker = prepared(&[]).0.started();
    let mut silent = Raw::connect(port(&broker));
    silent.write(b"\x16\x03");
    let _others: Vec<_> = (0..50).map(|_| TcpStream::connect(port(&broker)).unwrap()).collect();
    let mut plain = Raw::connect(port(&broker));
    plain.write(PROTOCOL_HEADER);
    broker.logged("it speaks plain AMQP");
    connect(&broker, "ca.pem", None, "").unwrap().close();
    assert!(silent.frame().is_none());
    broker.logged(&format!("{}: its handshake took over", silent.socket().local_addr().unwrap()));
}

#[test]
fn proxy_header_comes_before_the_handshake() {
    let broker = prepared(&["--proxy-protocol", "--remote-guest"]).0.started();
    let header = b"PROXY TCP4 192.0.2.7 192.0.2.1 4000 5671\r\n";
    drop(Raw::open(tls_tunnel(&broker, header, "ca.pem", None)));
    broker.logged("lost the connection from 192.0.2.7:4000");
}

#[test]
fn unusable_files_stop_the_start_and_are_named() {
    let (broker, authority) = prepared(&[]);
    authority.issue("other", &broker.path("key.pem"));
    let mut broker = with_file(broker, "--tls-key", "key.pem");
    assert!(broker.refusal().contains("key.pem is not that of the first certificate"));
    fs::copy(broker.path("ca.pem"), broker.path("key.pem")).unwrap();
    assert!(broker.refusal().contains("key.pem holds no private key"));
    let text = fs::read_to_string(broker.path("broker.pem")).unwrap();
    for file in ["key.pem", "broker.pem"] {
        fs::write(broker.path(file), format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    }
    connect(&broker.started(), "ca.pem", None, "").unwrap().close();
}

#[test]
fn load_generator_and_command_line_verify_the_broker() {
    let (broker, authority) = prepared(&["--https", "127.0.0.1:0", "--tls-login", "common-name"]);
    let broker = with_file(broker, "--tls-client-ca", "ca.pem").started();
    authority.issue("guest", &broker.path("guest.pem"));
    Authority::new(&broker.path("foreign.pem"));
    let url = format!("https://{}", broker.logged("listening for HTTPS on "));
    for (ca, is_trusted) in [("ca.pem", true), ("foreign.pem", false)] {
        let (ca, own) = (broker.path(ca), broker.path("guest.pem"));
        let files = format!("cacertfile={}&certfile={}", ca.display(), own.display());
        let uri = format!("amqps://{}{EXTERNAL}&{files}", port(&broker));
        for exit in [
            run(leveret().args(["perf", "-h", &uri, "-C", "2000", "-s", "5000"])),
            run(leveret().args(["health", "--url", &url, "--ca"]).arg(ca)),
        ] {
            assert_eq!(exit.status.success(), is_trusted, "{exit:?}");
            assert_eq!(exit.output.contains("UnknownIssuer"), !is_trusted, "{exit:?}");
        }
    }
}

#[test]
fn metrics_are_served_over_tls() {
    let broker = prepared(&["--metrics-tls", "127.0.0.1:0"]).0.started();
    let mut api = broker.anonymous("metrics over TLS");
    let config = leveret::tls::client_config(Some(&broker.path("ca.pem")), None).unwrap();
    api.address = tunnel(api.address, b"", Some(config));
    assert!(api.send("GET", "/metrics", b"").1.contains("\nrabbitmq_connections 0\n"));
}

#[test]
fn the_health_check_says_whether_a_certificate_ends_soon() {
    let broker = prepared(&[]).0.started();
    let status = |within| {
        broker.api().status("GET", &format!("health/checks/certificate-expiration/{within}"))
    };
    assert_eq!(["1/days", "9000/years", "1/ages"].map(status), [200, 503, 400]);
}
