//! The nodes of a cluster, as processes on a loopback address of their own.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use crate::harness::{Api, Broker, poll, until};

/// One cluster runs at a time, since a node that gets no CPU for a second is dropped.
static TURN: Mutex<()> = Mutex::new(());

/// Every address stays the same when a node starts again.
pub struct Nodes {
    brokers: Vec<Broker>,
    http: Vec<SocketAddr>,
    _turn: MutexGuard<'static, ()>,
}

pub fn name(node: usize) -> String {
    format!("rabbit@n{node}")
}

/// The node of a name in the API.
pub fn number(name: &Value) -> usize {
    name.as_str().unwrap().strip_prefix("rabbit@n").unwrap().parse().unwrap()
}

impl Nodes {
    /// None runs yet. The first has two cores, and the others one.
    pub fn stopped(count: usize) -> Self {
        Self::stopped_with(count, &[])
    }

    pub fn stopped_with(count: usize, flags: &[&str]) -> Self {
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        // No other test has this address, so a port that is free now stays free.
        let host = Ipv4Addr::new(127, fastrand::u8(2..), fastrand::u8(..), fastrand::u8(1..255));
        let held = Vec::from_iter((0..4 * count).map(|_| TcpListener::bind((host, 0)).unwrap()));
        let address = |node: usize, kind: usize| held[4 * node + kind].local_addr().unwrap();
        let list = Vec::from_iter((0..count).map(|node| format!("n{node}={}", address(node, 0))));
        let broker = |node| {
            let broker = Broker::stopped().cores(if node == 0 { 2 } else { 1 });
            let key = broker.path("key");
            std::fs::write(&key, [b'k'; 32]).unwrap();
            let [amqp, http, metrics] = [1, 2, 3].map(|kind| address(node, kind).to_string());
            broker
                .flags(flags)
                .flags(&["--node", &format!("n{node}"), "--cluster", &list.join(",")])
                .flags(&["--cluster-key-file", key.to_str().unwrap()])
                .flags(&["--listen", &amqp, "--http", &http, "--metrics", &metrics])
        };
        let http = (0..count).map(|node| address(node, 2)).collect();
        Self { brokers: (0..count).map(broker).collect(), http, _turn }
    }

    pub fn start(count: usize) -> Self {
        Self::stopped(count).started()
    }

    pub fn started(mut self) -> Self {
        self.iter_mut().for_each(Broker::begin);
        self.await_whole();
        self
    }

    /// Until each node sees every group with all its copies, and with the leader that it should have.
    pub fn await_whole(&self) {
        for broker in &self.brokers {
            broker.logged("Server startup complete");
            until("a whole cluster", || {
                let groups = broker.api().get("cluster")["groups"].take();
                groups
                    .as_object()
                    .unwrap()
                    .iter()
                    .all(|(what, count)| what == "total" || *count == 0)
            });
        }
    }

    /// For a node that may not have logged its address yet.
    pub fn anonymous(&self, node: usize) -> Api {
        poll("the listener", || std::net::TcpStream::connect(self.http[node]).ok());
        Api::at(self.http[node])
    }
}

impl Deref for Nodes {
    type Target = [Broker];

    fn deref(&self) -> &[Broker] {
        &self.brokers
    }
}

impl DerefMut for Nodes {
    fn deref_mut(&mut self) -> &mut [Broker] {
        &mut self.brokers
    }
}
