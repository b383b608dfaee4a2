//! A client for the management API that can also send what a proper one would not.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use super::{Broker, Client, TIMEOUT};

#[derive(Clone)]
pub struct Api {
    pub address: SocketAddr,
    source: Ipv4Addr,
    headers: Vec<(&'static str, String)>,
}

impl Broker {
    /// As guest.
    pub fn api(&self) -> Api {
        self.anonymous("HTTP").user("guest", "guest")
    }

    /// For the listener that the log calls `what`.
    pub fn anonymous(&self, what: &str) -> Api {
        Api::at(self.logged(&format!("listening for {what} on ")).parse().unwrap())
    }

    pub fn client_as(&self, user: &str, password: &str, vhost: &str) -> lapin::Result<Client> {
        Client::connect(&format!("amqp://{user}:{password}@{}/{vhost}", self.address()))
    }
}

impl Api {
    pub fn at(address: SocketAddr) -> Self {
        Self { address, source: Ipv4Addr::LOCALHOST, headers: vec![("Host", address.to_string())] }
    }

    pub fn header(&self, name: &'static str, value: &str) -> Self {
        let mut api = self.clone();
        api.headers.retain(|(other, _)| *other != name);
        api.headers.push((name, value.into()));
        api
    }

    /// As from another machine, by a loopback address of its own.
    pub fn via(&self, host: u8) -> Self {
        Self { source: Ipv4Addr::new(127, 0, 1, host), ..self.clone() }
    }

    pub fn user(&self, name: &str, password: &str) -> Self {
        let login = BASE64_STANDARD.encode(format!("{name}:{password}"));
        self.header("Authorization", &format!("Basic {login}"))
    }

    /// The status and the body. A path is below `/api/` unless it begins with a slash.
    pub fn send(&self, method: &str, path: &str, body: &[u8]) -> (u16, String) {
        let answer = self.whole_answer(method, path, body);
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
    }

    /// With the status line and the headers.
    pub fn whole_answer(&self, method: &str, path: &str, body: &[u8]) -> String {
        let mut api = self.header("Connection", "close");
        if self.headers.iter().all(|(name, _)| *name != "Content-Length") {
            api = api.header("Content-Length", &body.len().to_string());
        }
        let root = if path.starts_with('/') { "" } else { "/api/" };
        let lines: String =
            api.headers.iter().map(|(name, it)| format!("{name}: {it}\r\n")).collect();
        let head = format!("{method} {root}{path} HTTP/1.1\r\n{lines}\r\n");
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from((self.source, 0)).into()).unwrap();
        socket.connect(&self.address.into()).unwrap();
        let (mut socket, mut answer) = (TcpStream::from(socket), Vec::new());
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.write_all(&[head.as_bytes(), body].concat()).unwrap();
        socket.read_to_end(&mut answer).unwrap();
        String::from_utf8_lossy(&answer).into()
    }

    pub fn status(&self, method: &str, path: &str) -> u16 {
        self.send(method, path, b"").0
    }

    #[track_caller]
    pub fn ok(&self, method: &str, path: &str, body: Value) -> Value {
        let (status, answer) = self.send(method, path, body.to_string().as_bytes());
        assert!(status < 300, "{method} {path}: {status} {answer}");
        serde_json::from_str(&answer).unwrap_or_default()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.ok("GET", path, json!({}))
    }

    #[track_caller]
    pub fn put(&self, path: &str, body: Value) {
        self.ok("PUT", path, body);
    }

    /// A user with the password `secret`, and all permissions in one vhost.
    pub fn add_user(&self, name: &str, tags: &str, vhost: &str) -> Self {
        self.put(&format!("users/{name}"), json!({"password": "secret", "tags": tags}));
        let all = json!({"configure": ".*", "write": ".*", "read": ".*"});
        self.put(&format!("permissions/{vhost}/{name}"), all);
        self.user(name, "secret")
    }
}
