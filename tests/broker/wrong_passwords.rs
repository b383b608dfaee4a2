//! Wrong passwords slow their source. Only lower bounds on time are asserted, which load cannot
//! break.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use leveret::base::limits::{
    GUESS_DELAY_MS, GUESS_REPEAT_MS, GUESS_WINDOW_MS, GUESSES_FREE, TICK_MS,
};
use leveret::protocol::amqp091::codec::Method;

use crate::harness::{Broker, Raw};

const GUESSES: u64 = 40;

/// Makes all guesses at once, and then logs in.
fn assert_slowed(is_let_in: impl Fn(&str) -> bool + Sync) {
    let (start, is_let_in) = (Instant::now(), &is_let_in);
    thread::scope(|scope| {
        for guess in 0..GUESSES {
            scope.spawn(move || assert!(!is_let_in(&guess.to_string())));
        }
    });
    let guessed = Instant::now();
    assert!(is_let_in("guest"));
    // A shard answers at a tick, which may come at once.
    let delay = Duration::from_millis((GUESSES - GUESSES_FREE) * GUESS_DELAY_MS - TICK_MS);
    let may_be_forgotten = start.elapsed() > Duration::from_millis(GUESS_WINDOW_MS - TICK_MS);
    assert!(guessed.elapsed() >= delay || may_be_forgotten, "{:?}", guessed.elapsed());
}

#[test]
fn guesses_on_all_cores_delay_even_the_right_password_and_do_not_lock_it_out() {
    let broker = Broker::start();
    let address = broker.address();
    assert_slowed(|password| {
        matches!(Raw::connect(address).log_in("guest", password), Method::ConnectionTune(_))
    });
}

#[test]
fn guesses_over_http_delay_even_the_right_password_and_do_not_lock_it_out() {
    let broker = Broker::start();
    let api = broker.api();
    assert_slowed(|password| match api.user("guest", password).status("GET", "whoami") {
        200 => true,
        401 => false,
        other => panic!("{other}"),
    });
}

#[test]
fn hundreds_of_guesses_that_wait_under_a_name_do_not_keep_its_user_out() {
    let broker = Broker::start();
    let guess = |number: usize| {
        let mut raw = Raw::connect(broker.address());
        raw.send_login("guest", &number.to_string());
        raw
    };
    let _waiting: Vec<_> = (0..500).map(guess).collect();
    let mut user = Raw::connect(broker.address());
    assert!(matches!(user.log_in("guest", "guest"), Method::ConnectionTune(_)));
}

#[test]
fn guesses_that_take_all_http_connections_give_way_to_another_client() {
    let broker = Broker::stopped().cores(1).flags(&["--memory-limit", "32MiB"]).started();
    let address = broker.logged("listening for HTTP on ");
    let guess = |number: usize| {
        let mut socket = TcpStream::connect(&address).unwrap();
        let login = BASE64_STANDARD.encode(format!("ann:{number}"));
        let request = format!("GET /api/whoami HTTP/1.1\r\nauthorization: Basic {login}\r\n\r\n");
        socket.write_all(request.as_bytes()).unwrap();
        socket
    };
    let guesses: Vec<_> = (0..400).map(guess).collect();
    assert_eq!(broker.api().status("GET", "whoami"), 200);
    let has_given_way = |mut socket: &TcpStream| {
        let mut status = [0; 12];
        socket.set_nonblocking(true).unwrap();
        socket.read_exact(&mut status).is_ok() && status == *b"HTTP/1.1 429"
    };
    assert!(guesses.iter().any(has_given_way));
}

#[test]
fn the_same_wrong_password_is_refused_slowly() {
    let broker = Broker::start();
    let (stale, start) = (broker.api().user("guest", "outdated"), Instant::now());
    assert_eq!([(); 3].map(|()| stale.status("GET", "whoami")), [401; 3]);
    assert!(start.elapsed() >= Duration::from_millis(2 * GUESS_REPEAT_MS));
}
