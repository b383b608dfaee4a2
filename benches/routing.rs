//! The time to route one message, and to bind and unbind, by the number of bindings.

use divan::{Bencher, black_box};
use leveret::message::{Properties, Table, TableBuf};
use leveret::routing::{Binding, Kind, Router, Scratch};

const QUEUES: usize = 10;
/// Messages are routed in turn, so that neither the cache nor the branch predictor learns one.
const MESSAGES: usize = 20_000;

/// The key and the table of a binding or a message.
type Item = (String, TableBuf);

fn main() {
    divan::main();
}

fn keyed(key: String) -> Item {
    (key, TableBuf::default())
}

fn two_headers(region: usize, kind: usize) -> Item {
    let table = TableBuf::default().with("region", &*format!("region-{region}"));
    (String::new(), table.with("kind", &*format!("kind-{kind}")))
}

fn binding((key, table): &Item, queue: usize) -> Binding<'_, u64> {
    let target_name = &b"abcdefghijklmnopqrstuvwxyz"[queue % 26..];
    Binding { key: key.as_bytes(), arguments: table.as_table(), target: queue as u64, target_name }
}

fn router(kind: Kind, count: usize, bound: impl Fn(usize) -> Item) -> Router<u64> {
    let mut router = Router::new(kind, Table::default());
    (0..count).for_each(|n| router.bind(binding(&bound(n), n % QUEUES)));
    router
}

/// Routes messages made from random numbers below `count`. Each must find a queue.
fn route(bencher: Bencher, router: &Router<u64>, count: usize, message: impl Fn(usize) -> Item) {
    let mut rng = fastrand::Rng::with_seed(1);
    let messages: Vec<_> = (0..MESSAGES).map(|_| message(rng.usize(..count))).collect();
    let (mut messages, mut scratch) = (messages.iter().cycle(), Scratch::default());
    bencher.bench_local(|| {
        let (key, table) = messages.next().unwrap();
        let properties = Properties { headers: Some(table.as_table()), ..Properties::default() };
        assert!(!black_box(router).route(key.as_bytes(), &properties, &mut scratch).is_empty());
    });
}

fn direct_key(n: usize) -> Item {
    keyed(format!("orders-{n}"))
}

fn topic_pattern(n: usize) -> Item {
    keyed(match n % 4 {
        0 => format!("stock.s{n}.#"),
        1 => format!("stock.s{n}.*.trade"),
        2 => format!("*.s{n}.nyse.*"),
        _ => format!("#.s{n}.*.trade"),
    })
}

#[divan::bench(args = [10, 100_000], sample_size = MESSAGES as u32)]
fn direct(bencher: Bencher, count: usize) {
    route(bencher, &router(Kind::Direct, count, direct_key), count, direct_key);
}

#[divan::bench(args = [10, 100_000], sample_size = MESSAGES as u32)]
fn fanout(bencher: Bencher, count: usize) {
    route(bencher, &router(Kind::Fanout, count, direct_key), count, direct_key);
}

/// Every kind of wildcard in one table, so each route follows three branches.
#[divan::bench(args = [1000, 100_000], sample_size = MESSAGES as u32)]
fn topic_mixed(bencher: Bencher, count: usize) {
    let router = router(Kind::Topic, count, topic_pattern);
    route(bencher, &router, count, |n| keyed(format!("stock.s{n}.nyse.trade")));
}

#[divan::bench(args = [1000, 100_000], sample_size = MESSAGES as u32)]
fn topic_one_shape(bencher: Bencher, count: usize) {
    let router = router(Kind::Topic, count, |n| keyed(format!("stock.s{n}.*.#")));
    route(bencher, &router, count, |n| keyed(format!("stock.s{n}.nyse.trade")));
}

#[divan::bench]
fn topic_sixty_hashes(bencher: Bencher) {
    let router = router(Kind::Topic, 1, |_| keyed("#.a.".repeat(60) + "a"));
    route(bencher, &router, 1, |_| keyed("a.".repeat(126) + "a"));
}

#[divan::bench(args = [100, 100_000], sample_size = MESSAGES as u32)]
fn headers_one_in_common(bencher: Bencher, count: usize) {
    let item = |n| two_headers(0, n);
    route(bencher, &router(Kind::Headers, count, item), count, item);
}

/// Every pair of values is bound, so no value is rare.
#[divan::bench(args = [100, 100_000], sample_size = MESSAGES as u32)]
fn headers_grid(bencher: Bencher, count: usize) {
    let item = |n| two_headers(n / count.isqrt(), n % count.isqrt());
    route(bencher, &router(Kind::Headers, count, item), count, item);
}

#[divan::bench(args = [4, 10, 26], sample_size = MESSAGES as u32)]
fn consistent_hash(bencher: Bencher, queues: usize) {
    let mut router = Router::new(Kind::ConsistentHash, Table::default());
    (0..queues).for_each(|queue| router.bind(binding(&keyed("10".into()), queue)));
    route(bencher, &router, usize::MAX, direct_key);
}

#[divan::bench(args = [Kind::Direct, Kind::Topic, Kind::Headers], sample_size = 1000)]
fn bind_and_unbind_beside_100_000(bencher: Bencher, kind: Kind) {
    let item = |n| (topic_pattern(n).0, two_headers(0, n).1);
    let (mut router, extra) = (router(kind, 100_000, item), item(100_000));
    bencher.bench_local(|| {
        router.bind(binding(&extra, 0));
        router.unbind(binding(&extra, 0));
    });
}
