//! A broker under abuse, with a quiet client beside the abuser.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use leveret::base::settings::Settings;
use leveret::base::shares::overhead_bytes;
use leveret::message::Properties;
use leveret::protocol::amqp091::codec::method::QueueDeclare;

use super::{Broker, Raw, tunnel, until};

const ROUND_TRIP_MAX: Duration = Duration::from_millis(50);

/// One shard and 256 MiB.
pub fn capped() -> Broker {
    with_memory(256)
}

/// The settings that such a broker has.
pub fn capped_settings() -> Settings {
    Settings {
        memory_limit_bytes: 256 << 20,
        overhead_bytes: overhead_bytes(1),
        ..Settings::default()
    }
}

pub fn with_memory(mebibytes: u64) -> Broker {
    Broker::stopped().cores(1).flags(&["--memory-limit", &format!("{mebibytes}MiB")])
}

pub struct WatchedBroker<'a> {
    broker: &'a Broker,
    is_over: AtomicBool,
    trips: AtomicU64,
    /// The quiet client's longest round trip in this phase, and in those before.
    worst_micros: AtomicU64,
    earlier_micros: AtomicU64,
}

impl Deref for WatchedBroker<'_> {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        self.broker
    }
}

impl WatchedBroker<'_> {
    /// Ends a phase of the abuse, once the quiet client has been served after it.
    pub fn end_phase(&self, what: &str) {
        let trips = self.trips.load(SeqCst);
        until("the quiet client", || self.trips.load(SeqCst) > trips + 2);
        let micros = self.worst_micros.swap(0, SeqCst);
        self.earlier_micros.fetch_max(micros, SeqCst);
        print!("[{what}: {:.1} ms] ", micros as f64 / 1000.0);
    }

    /// A thousand times a second, it publishes a message and waits for its delivery.
    fn run_quiet_client(&self, mut raw: Raw) {
        while !self.is_over.load(SeqCst) {
            let start = Instant::now();
            raw.publish("", "neighbour", Properties::default(), b"ping");
            assert_eq!(raw.delivery().body, b"ping");
            self.worst_micros.fetch_max(start.elapsed().as_micros() as u64, SeqCst);
            self.trips.fetch_add(1, SeqCst);
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Stops the quiet client, also when the abuser fails.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

impl Broker {
    /// Starts the broker, unless it runs, and runs `abuse`. The quiet client must be served
    /// throughout, and memory stay under the limit. With `LEVERET_TIMED` set, no round trip may
    /// take 50 ms.
    pub fn withstands(self, abuse: impl FnOnce(&WatchedBroker)) {
        let broker = if self.log().is_empty() { self.started() } else { self };
        let mut quiet = match broker.flags.iter().any(|flag| flag == "--proxy-protocol") {
            true => Raw::open(tunnel(broker.address(), b"PROXY UNKNOWN\r\n", None)),
            false => broker.raw(),
        };
        quiet.must(QueueDeclare { queue: b"neighbour", exclusive: true, ..Default::default() });
        quiet.consume("neighbour", true);
        let [trips, worst_micros, earlier_micros] = Default::default();
        let watched = WatchedBroker {
            broker: &broker,
            is_over: false.into(),
            trips,
            worst_micros,
            earlier_micros,
        };
        thread::scope(|scope| {
            scope.spawn(|| watched.run_quiet_client(quiet));
            let _stop = StopOnDrop(&watched.is_over);
            abuse(&watched);
            watched.end_phase("round trip");
        });
        let limit = broker.logged("and at most ");
        let (peak, limit) = (broker.peak_bytes() >> 20, limit.split(' ').next().unwrap());
        print!("[peak {peak} of {limit} MiB] ");
        let worst = Duration::from_micros(watched.earlier_micros.into_inner());
        assert!(peak < limit.parse().unwrap(), "it took {peak} MiB");
        if std::env::var_os("LEVERET_TIMED").is_some() {
            assert!(worst < ROUND_TRIP_MAX, "the quiet client waited for {worst:?}");
        }
    }

    /// Gives the broker a port for TLS, with a certificate of the authority in `ca.pem`.
    pub fn with_tls(self) -> Self {
        let file = self.path("broker.pem");
        super::Authority::new(&self.path("ca.pem")).issue("broker", &file);
        self.flags(&["--tls-listen", "127.0.0.1:0", "--tls-cert", file.to_str().unwrap()])
    }

    /// How many descriptors the broker has open, apart from the store's files,
    /// which it opens and closes as it needs.
    pub fn descriptors(&self) -> usize {
        let open = std::fs::read_dir(format!("/proc/{}/fd", self.pid().as_raw_nonzero())).unwrap();
        let targets = open.filter_map(|entry| entry.ok()?.path().read_link().ok());
        targets.filter(|target| !target.starts_with(self.data_dir())).count()
    }
}
