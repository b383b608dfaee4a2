//! What routers allocate.

use allocation_counter::measure;
use leveret::message::{Properties, Table, TableBuf, Value};
use leveret::routing::{Binding, Kind, Router, Scratch};

/// Calls `change` with `count` bindings. `{}` in the key stands for the binding's number.
fn each_binding(key: &str, count: u32, mut change: impl FnMut(Binding<u64>)) {
    for n in 0..count {
        let key = key.replace("{}", &n.to_string());
        let (arguments, target_name) = (headers(n), &n.to_be_bytes());
        let (key, arguments) = (key.as_bytes(), arguments.as_table());
        change(Binding { key, arguments, target: n.into(), target_name });
    }
}

fn headers(n: u32) -> TableBuf {
    TableBuf::default().with("common", "value").with("n", Value::U32(n / 2))
}

const SHAPES: [(Kind, &str); 8] = [
    (Kind::Direct, "key-{}"),
    (Kind::Direct, "user.7.x"),
    (Kind::Fanout, ""),
    (Kind::Topic, "user.{}.#"),
    (Kind::Topic, "#.{}.#.x"),
    (Kind::Topic, "#"),
    (Kind::Headers, ""),
    (Kind::ConsistentHash, "1{}"),
];

#[test]
fn direct_and_topic_bindings_cost_under_120_bytes() {
    for (kind, key) in [
        (Kind::Direct, "key-{}"),
        (Kind::Topic, "user.{}.#"),
        (Kind::Topic, "device.{}.*.temp"),
        (Kind::Topic, "#.{}"),
    ] {
        let mut router = Router::new(kind, Table::default());
        let held = measure(|| each_binding(key, 100_000, |it| router.bind(it))).bytes_current;
        assert!(held < 120 * 100_000, "{key} takes {held} bytes");
    }
}

#[test]
fn unbinding_everything_frees_everything() {
    for (kind, key) in SHAPES {
        let mut router = Router::new(kind, Table::default());
        let usage = measure(|| {
            each_binding(key, 1000, |it| router.bind(it));
            each_binding(key, 1000, |it| router.unbind(it));
        });
        assert_eq!(usage.bytes_current, 0, "{kind:?} {key}");
    }
}

#[test]
fn steady_routing_allocates_nothing() {
    let (headers, scratch) = (headers(7), &mut Scratch::default());
    let properties = Properties { headers: Some(headers.as_table()), ..Properties::default() };
    let routers = SHAPES.map(|(kind, key)| {
        let mut router = Router::new(kind, Table::default());
        each_binding(key, 100, |it| router.bind(it));
        router
    });
    let mut route =
        || routers.each_ref().map(|it| it.route(b"user.7.x", &properties, scratch).len());
    route();
    let usage = measure(|| assert_eq!(route(), [0, 100, 100, 1, 1, 100, 2, 1]));
    assert_eq!(usage.count_total, 0);
}
