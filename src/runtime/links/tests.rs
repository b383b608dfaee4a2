//! Links over loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::atomic::AtomicU64;
use std::sync::mpsc::{Receiver, channel};
use std::time::Instant;

use super::*;

/// Only a test that has failed waits this long.
const PATIENCE: Duration = Duration::from_secs(60);
const KEY: &[u8] = &[7; 32];
const MESSAGE_MAX_BYTES: usize = 4 << 20;

struct Node<M = String> {
    own: Identity,
    links: Arc<Links<M>>,
    events: Receiver<Event<M>>,
}

fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Its node's id is the first byte of its name.
fn identity(name: &str, address: SocketAddr) -> Identity {
    static STARTS: AtomicU64 = AtomicU64::new(1);
    Identity {
        name: name.into(),
        address: address.to_string(),
        node: NodeId(name.as_bytes()[0].into()),
        incarnation: Incarnation(STARTS.fetch_add(1, Ordering::Relaxed)),
    }
}

impl<M: Message> Node<M> {
    fn start(own: Identity, listener: TcpListener, key: &[u8], max_bytes: usize) -> Self {
        let (sender, events) = channel();
        let deliver = move |event| _ = sender.send(event);
        let links = Links::start(own.clone(), listener, key, max_bytes, deliver).unwrap();
        Self { own, links, events }
    }

    fn with(name: &str, key: &[u8], max_bytes: usize) -> Self {
        let (listener, address) = listen();
        Self::start(identity(name, address), listener, key, max_bytes)
    }

    fn next<T>(&self, pick: impl FnMut(Event<M>) -> Option<T>) -> T {
        std::iter::repeat_with(|| self.events.recv_timeout(PATIENCE).unwrap())
            .find_map(pick)
            .unwrap()
    }

    fn next_up(&self) -> Identity {
        self.next(|event| if let Event::Up(identity) = event { Some(identity) } else { None })
    }

    fn next_dead(&self) -> Incarnation {
        self.next(|event| match event {
            Event::Down { incarnation, is_dead: true, .. } => Some(incarnation),
            _ => None,
        })
    }

    fn next_message(&self) -> M {
        self.next(|event| match event {
            Event::Received { message, .. } => Some(message),
            Event::Down { is_dead: true, .. } => panic!("a live peer is said to be dead"),
            _ => None,
        })
    }

    fn tell(&self, to: &Identity, message: impl Into<M>) {
        self.links.send_reliably(to.node, to.incarnation, message.into());
    }

    fn assert_logs_only(&self, text: &str) {
        let log = &self.links.0.faults;
        wait_until(|| !log.lines().is_empty());
        assert!(matches!(&log.lines()[..], [line] if line.contains(text)), "{:?}", log.lines());
    }
}

fn node(name: &str) -> Node {
    Node::with(name, KEY, MESSAGE_MAX_BYTES)
}

fn wait_until(is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < PATIENCE);
        thread::sleep(Duration::from_millis(5));
    }
}

/// Passes connections on, and cuts each after `cut_bytes` in either direction.
struct Proxy {
    address: SocketAddr,
    target: Arc<Mutex<Option<SocketAddr>>>,
    sockets: Arc<Mutex<Vec<Arc<TcpStream>>>>,
}

impl Proxy {
    fn new(cut_bytes: u64) -> Self {
        let (listener, address) = listen();
        let proxy = Self { address, target: Arc::default(), sockets: Arc::default() };
        let (target, sockets) = (proxy.target.clone(), proxy.sockets.clone());
        thread::spawn(move || {
            for near in listener.incoming() {
                let (near, target) = (Arc::new(near.unwrap()), lock(&target));
                let Some(Ok(far)) = target.map(TcpStream::connect) else { continue };
                let far = Arc::new(far);
                lock(&sockets).push(near.clone());
                for (from, to) in [(near.clone(), far.clone()), (far, near)] {
                    thread::spawn(move || {
                        _ = std::io::copy(&mut (&*from).take(cut_bytes), &mut &*to);
                        _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
                    });
                }
            }
        });
        proxy
    }

    /// Starts a node behind it, in place of any other.
    fn node(&self, name: &str) -> Node {
        let (listener, address) = listen();
        let mut target = lock(&self.target);
        *target = Some(address);
        lock(&self.sockets).drain(..).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
        Node::start(identity(name, self.address), listener, KEY, MESSAGE_MAX_BYTES)
    }
}

#[test]
fn a_peer_is_dialled_back_and_each_channel_keeps_its_order() {
    let (a, b) = (node("a"), node("b"));
    for address in [&a.own.address, &b.own.address, &b.own.address] {
        a.links.dial(address);
    }
    assert_eq!((a.next_up(), b.next_up()), (b.own.clone(), a.own.clone()));
    let text = |index: usize| index.to_string().repeat(if index == 500 { 1 << 20 } else { 9 });
    for (from, to, channel) in [(&a, &b, Channel::Control), (&b, &a, Channel::Bulk)] {
        (0..2000).for_each(|index| from.links.send(to.own.node, channel, text(index)));
        (0..2000).for_each(|index| assert!(to.next_message() == text(index)));
    }
    assert_eq!(a.links.0.faults.lines(), [""; 0]);
}

#[test]
fn reliable_messages_arrive_once_and_in_order_across_resets_and_are_then_freed() {
    let (a, proxy) = (node("a"), Proxy::new(300_000));
    let b = proxy.node("b");
    let text = |index| format!("{index:1000}");
    (0..500).for_each(|index| a.tell(&b.own, text(index)));
    a.links.dial(&b.own.address);
    for index in 0..2000 {
        a.tell(&b.own, text(500 + index));
        assert!(b.next_message() == text(index));
    }
    assert!(lock(&proxy.sockets).len() > 6);
    let peer = a.links.0.peers.get(b.own.node, b.own.incarnation);
    wait_until(|| peer.outbox(Channel::Bulk).is_empty());
}

#[test]
fn a_peer_whose_port_refuses_is_dead() {
    let (a, b) = (node("a"), node("b"));
    a.links.dial(&b.own.address);
    let Identity { node, incarnation, .. } = a.next_up();
    drop(b);
    assert_eq!(a.next(Some), Event::Down { node, incarnation, is_dead: false });
    assert_eq!(a.next_dead(), incarnation);
}

#[test]
fn a_silent_peer_is_down_but_not_dead() {
    let (a, b) = (node("a"), node("b"));
    a.links.dial(&b.own.address);
    let Identity { node, incarnation, .. } = a.next_up();
    let a_at_b = b.links.0.peers.get(a.own.node, a.own.incarnation);
    let frozen = a_at_b.inbox(Channel::Bulk);
    assert_eq!(a.next(Some), Event::Down { node, incarnation, is_dead: false });
    drop(frozen);
    assert_eq!(a.next(Some), Event::Up(b.own.clone()));
}

#[test]
fn a_new_incarnation_ends_the_old_and_gets_none_of_its_messages() {
    let (a, proxy) = (node("a"), Proxy::new(u64::MAX));
    let old = proxy.node("b");
    a.links.dial(&old.own.address);
    a.next_up();
    let new = proxy.node("b");
    a.tell(&old.own, "old");
    a.tell(&new.own, "new");
    assert_eq!((a.next_dead(), a.next_up()), (old.own.incarnation, new.own.clone()));
    assert_eq!(new.next_message(), "new");
    a.tell(&old.own, "late");
    let peer = a.links.0.peers.get(old.own.node, old.own.incarnation);
    assert!(peer.outbox(Channel::Bulk).is_empty());
}

#[test]
fn a_forgotten_incarnation_gets_no_reliable_message() {
    let (a, b) = (node("a"), node("b"));
    a.tell(&b.own, "before");
    a.links.forget(b.own.incarnation);
    a.tell(&b.own, "after");
    a.links.dial(&b.own.address);
    a.links.send(a.next_up().node, Channel::Bulk, "best effort".into());
    assert_eq!(b.next_message(), "best effort");
}

#[test]
fn a_wrong_key_or_a_name_used_twice_is_logged_at_both_ends_and_makes_no_link() {
    for (name, key, text) in
        [("b", &[8; 32][..], "another cluster key"), ("a", KEY, "itself \"a\"")]
    {
        let pair = [node("a"), Node::with(name, key, MESSAGE_MAX_BYTES)];
        pair[0].links.dial(&pair[1].own.address);
        for node in &pair {
            node.assert_logs_only(text);
            assert!(node.events.try_recv().is_err());
        }
    }
}

#[test]
fn garbage_and_idle_strangers_keep_no_peer_out() {
    let (a, b) = (node("a"), node("b"));
    let connect = || TcpStream::connect(&b.own.address).unwrap();
    for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"AMQP\0\0\x09\x01", &[0xff; 999]] {
        let mut stranger = connect();
        stranger.write_all(garbage).unwrap();
        _ = stranger.read_to_end(&mut Vec::new());
    }
    let idle: Vec<_> = (0..lobby::HANDSHAKES_MAX + 8).map(|_| connect()).collect();
    a.links.dial(&b.own.address);
    a.tell(&b.own, "through");
    assert_eq!(b.next_message(), "through");
    b.assert_logs_only("does not speak");
    idle.iter().for_each(|mut stranger| assert_eq!(stranger.read(&mut [0]).unwrap(), 0));
}

#[test]
fn an_oversized_or_undecodable_message_is_logged_and_the_next_arrives() {
    for (bad, text) in [(vec![b'x'; 999], "above this node's limit"), (vec![0xff], "cannot decode")]
    {
        let (a, b) = (Node::<Vec<u8>>::with("a", KEY, 9999), Node::<String>::with("b", KEY, 99));
        a.links.dial(&b.own.address);
        [bad.clone(), bad, b"good".into()].into_iter().for_each(|message| a.tell(&b.own, message));
        assert_eq!(b.next_message(), "good");
        b.assert_logs_only(text);
    }
}
