//! Each matcher against a naive one under seeded binds and unbinds, and what that cannot show.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::base::error::ErrorKind;
use crate::message::{ArrayBuf, TableBuf, Value};

/// A binding, or without its target a message.
#[derive(Clone, Debug, Default, PartialEq)]
struct Item {
    key: String,
    table: TableBuf,
    target: u64,
    target_name: String,
}

impl Item {
    fn new(key: impl ToString, target: u64) -> Self {
        Self { key: key.to_string(), target, target_name: format!("q{target}"), ..Self::default() }
    }

    fn binding(&self) -> Binding<'_, u64> {
        Binding {
            key: self.key.as_bytes(),
            arguments: self.table.as_table(),
            target: self.target,
            target_name: self.target_name.as_bytes(),
        }
    }

    fn route(&self, router: &Router<u64>, scratch: &mut Scratch<u64>) -> Vec<u64> {
        let properties = Properties { headers: Some(self.table.as_table()), ..Default::default() };
        router.route(self.key.as_bytes(), &properties, scratch).to_vec()
    }
}

fn router(kind: Kind, bindings: &[Item]) -> Router<u64> {
    let mut router = Router::new(kind, Table::default());
    bindings.iter().for_each(|item| router.bind(item.binding()));
    router
}

fn random_item(rng: &mut Rng, kind: Kind) -> Item {
    let words = ["a", "b", "*", "#", "a", "#", "", "ab", "a#", "a-word-too-long-to-be-inline"];
    let variety = rng.usize(2..=words.len());
    let key: Vec<_> = (0..rng.usize(..6)).map(|_| words[rng.usize(..variety)]).collect();
    let mut item = Item::new(key.join("."), rng.u64(..40));
    if kind == Kind::Headers {
        if let Some(mode) = ["all", "any", "all-with-x", "any-with-x"].get(rng.usize(..6)) {
            item.table.push("x-match", *mode);
        }
        let values = [
            Value::I8(1),
            Value::Void,
            "1".into(),
            Value::I64(1),
            Value::Bool(true),
            Value::U16(2),
            "a".into(),
        ];
        for _ in 0..rng.usize(..5) {
            let name = rng.choice(["a", "b", "c", "x-a", ""]).unwrap();
            item.table.push(name, values[rng.usize(..variety.min(values.len()))]);
        }
    }
    item
}

fn agrees_with(kind: Kind, matches: fn(binding: &Item, message: &Item) -> bool) {
    let run = |seed| {
        let (rng, scratch) = (&mut Rng::with_seed(seed), &mut Scratch::default());
        let (mut router, mut bound) = (router(kind, &[]), Vec::<Item>::new());
        let phase_steps = rng.usize(5..100);
        for step in 0..200 {
            let is_growing = (step / phase_steps).is_multiple_of(2);
            if bound.is_empty() || rng.u8(..10) < if is_growing { 8 } else { 2 } {
                bound.push(random_item(rng, kind));
                router.bind(bound[bound.len() - 1].binding());
            } else {
                router.unbind(bound.swap_remove(rng.usize(..bound.len())).binding());
            }
            for _ in 0..3 {
                let message = random_item(rng, kind);
                let matching = bound.iter().filter(|binding| matches(binding, &message));
                let expected: BTreeSet<_> = matching.map(|binding| binding.target).collect();
                let found = message.route(&router, scratch);
                assert_eq!(found, Vec::from_iter(expected), "{message:?} through {bound:#?}");
            }
        }
    };
    for seed in 0..100 {
        assert!(std::panic::catch_unwind(|| run(seed)).is_ok(), "failed with seed {seed}");
    }
}

#[test]
fn direct_agrees_with_comparing_every_key() {
    agrees_with(Kind::Direct, |binding, message| binding.key == message.key);
}

#[test]
fn fanout_agrees_with_listing_every_binding() {
    agrees_with(Kind::Fanout, |_, _| true);
}

#[test]
fn topic_agrees_with_backtracking() {
    fn matches(pattern: &[&str], key: &[&str]) -> bool {
        match (pattern, key) {
            (["#", rest @ ..], _) => (0..=key.len()).any(|skip| matches(rest, &key[skip..])),
            ([first, rest @ ..], [word, key @ ..]) => {
                ["*", word].contains(first) && matches(rest, key)
            }
            _ => pattern.is_empty() && key.is_empty(),
        }
    }
    fn words(item: &Item) -> Vec<&str> {
        item.key.split('.').filter(|_| !item.key.is_empty()).collect()
    }
    agrees_with(Kind::Topic, |binding, message| matches(&words(binding), &words(message)));
}

#[test]
fn headers_agrees_with_checking_every_binding() {
    agrees_with(Kind::Headers, |binding, message| {
        let mode = binding.table.as_table().get("x-match").unwrap_or("all".into()).to_string();
        let mut met = (binding.table.as_table().iter())
            .filter(|(name, _)| *name != b"x-match")
            .filter(|(name, _)| mode.ends_with("-with-x") || !name.starts_with(b"x-"))
            .map(|(name, wanted)| {
                let last = message.table.as_table().iter().filter(|(it, _)| *it == name).last();
                last.is_some_and(|(_, value)| wanted == Value::Void || wanted.is_equivalent(value))
            });
        if mode.starts_with("all") { met.all(|it| it) } else { met.any(|it| it) }
    });
}

#[test]
fn topic_with_sixty_hashes_does_not_backtrack() {
    let bindings = [Item::new("#.a.".repeat(60) + "b", 1), Item::new("#.".repeat(60) + "a", 2)];
    let (router, scratch) = (router(Kind::Topic, &bindings), &mut Scratch::default());
    assert_eq!(Item::new("a.".repeat(126) + "a", 0).route(&router, scratch), [2]);
    assert_eq!(Item::new("a.".repeat(126) + "b", 0).route(&router, scratch), [1]);
}

#[test]
fn header_values_match_only_within_their_class() {
    let mut array = ArrayBuf::default();
    array.push(Value::Void);
    let table = TableBuf::default().with("", Value::Void);
    let alike: [&[Value]; _] = [
        &[Value::I8(1), Value::U8(1), Value::I16(1), Value::U16(1), Value::U32(1), Value::I64(1)],
        &[Value::I8(-1), Value::I32(-1)],
        &[Value::U8(255)],
        &[Value::F32(1.0), Value::F64(1.0)],
        &[Value::String(b"\0V"), Value::Bytes(b"\0V")],
        &[Value::String(b"V")],
        &[Value::Bool(true)],
        &[Value::Timestamp(1)],
        &[Value::Decimal { scale: 0, digits: 1 }],
        &[Value::Decimal { scale: 1, digits: 1 }],
        &[Value::Array(array.as_array())],
        &[Value::Table(table.as_table())],
    ];
    let item = |value, target| Item {
        table: TableBuf::default().with("h", value),
        ..Item::new("", target)
    };
    let bindings: Vec<_> = alike.iter().zip(0..).map(|(values, n)| item(values[0], n)).collect();
    let router = router(Kind::Headers, &bindings);
    for (values, target) in alike.iter().zip(0..) {
        for &value in *values {
            assert_eq!(
                item(value, 0).route(&router, &mut Scratch::default()),
                [target],
                "{value:?}"
            );
        }
    }
}

/// Where a consistent-hash exchange sends the keys 0 to `count`.
fn owners(router: &Router<u64>, count: usize) -> Vec<u64> {
    let scratch = &mut Scratch::default();
    let owner = |key| <[_; 1]>::try_from(Item::new(key, 0).route(router, scratch)).unwrap()[0];
    (0..count).map(owner).collect()
}

#[test]
fn consistent_hash_forgets_history_and_moves_keys_only_for_the_target_that_changed() {
    for seed in 0..20 {
        let rng = &mut Rng::with_seed(seed);
        let mut bound = vec![Item::new(5, 0)];
        let mut changing = router(Kind::ConsistentHash, &bound);
        for _ in 0..40 {
            let before = owners(&changing, 100);
            let mut item = Item::new(rng.u8(1..20), rng.u64(..10));
            if bound.len() == 1 || rng.bool() {
                changing.bind(item.binding());
                bound.push(item.clone());
            } else {
                item = bound.swap_remove(rng.usize(..bound.len()));
                changing.unbind(item.binding());
            }
            let after = owners(&changing, 100);
            let is_fair = |(old, new)| old == new || [old, new].contains(&&item.target);
            assert!(before.iter().zip(&after).all(is_fair), "seed {seed}");
            rng.shuffle(&mut bound);
            assert_eq!(after, owners(&router(Kind::ConsistentHash, &bound), 100), "seed {seed}");
        }
    }
}

#[test]
fn consistent_hash_shares_keys_by_the_largest_weight_of_each_target() {
    for unit in [1, 500_000_000] {
        let weights = [(1, 1), (2, 2), (3, 3), (4, 4), (3, 4)];
        let bindings = weights.map(|(weight, target)| Item::new(weight * unit, target));
        let owners = owners(&router(Kind::ConsistentHash, &bindings), 20_000);
        for target in 1..=4 {
            let share = owners.iter().filter(|&&owner| owner == target).count() as u64;
            assert!(share.abs_diff(target * 2000) < 250, "{target} got {share}");
        }
    }
}

#[test]
fn consistent_hash_places_by_name_and_the_same_in_every_release() {
    for first_id in [0, 1000] {
        let bindings = [0, 1, 2].map(|n| Item { target: first_id + n, ..Item::new(n + 1, n) });
        let owners = owners(&router(Kind::ConsistentHash, &bindings), 24);
        let places: String = owners.iter().map(|id| (id - first_id).to_string()).collect();
        assert_eq!(places, "001222202011220202222220");
    }
}

#[test]
fn consistent_hash_reads_only_its_source() {
    type Fill = for<'a> fn(&mut Properties<'a>, Table<'a>, &'a [u8]);
    let sources: [(_, _, Fill); _] = [
        ("hash-header", "tenant", |it, headers, _| it.headers = Some(headers)),
        ("hash-property", "message_id", |it, _, text| it.message_id = Some(text)),
        ("hash-property", "correlation_id", |it, _, text| it.correlation_id = Some(text)),
        ("hash-property", "timestamp", |it, _, text| it.timestamp = Some(text[0].into())),
    ];
    for (index, (argument, source, _)) in sources.into_iter().enumerate() {
        let arguments = TableBuf::default().with(argument, source);
        let mut router = Router::new(Kind::ConsistentHash, arguments.as_table());
        assert!(router.reads_properties());
        (0..3).for_each(|target| router.bind(Item::new(1, target).binding()));
        for (varied, (_, _, fill)) in sources.into_iter().enumerate() {
            let reached = BTreeSet::from_iter((0..50).map(|n| {
                let text = [n];
                let headers =
                    TableBuf::default().with("tenant", "old").with("tenant", Value::U8(n));
                let mut properties = Properties::default();
                fill(&mut properties, headers.as_table(), &text);
                router.route(&text, &properties, &mut Scratch::default())[0]
            }));
            assert_eq!(reached.len(), if varied == index { 3 } else { 1 }, "{source}");
        }
    }
}

#[test]
fn bad_arguments_and_weights_are_refused_with_the_reason() {
    let refused = |outcome: Result<(), Error>, reason: &str| {
        let error = outcome.unwrap_err();
        assert_eq!(error.kind, ErrorKind::PreconditionFailed, "{error}");
        assert!(error.to_string().contains(reason), "{error}");
    };
    let one = |name, value: Value| TableBuf::default().with(name, value);
    for (value, reason) in
        [("some".into(), "value <<\"some\">>"), (Value::I8(1), "type byte (value 1)")]
    {
        refused(Kind::Headers.check_binding(b"", one("x-match", value).as_table()), reason);
    }
    for (arguments, reason) in [
        (one("hash-header", "a".into()).with("hash-property", "timestamp"), "mutually exclusive"),
        (one("hash-property", "app_id".into()), "Unsupported property: app_id"),
        (one("hash-header", Value::Bool(true)), "type bool"),
    ] {
        refused(Kind::ConsistentHash.check_exchange(arguments.as_table()), reason);
    }
    for (weight, reason) in [
        ("", "must be an integer"),
        ("1.5", "must be an integer"),
        ("0", "must be greater than 0"),
        ("-99999999999", "must be greater than 0"),
        ("99999999999", "must not exceed 2147483647"),
    ] {
        refused(Kind::ConsistentHash.check_binding(weight.as_bytes(), Table::default()), reason);
    }
}

#[test]
fn kinds_are_found_by_their_exact_names() {
    let names = [
        "direct",
        "fanout",
        "topic",
        "headers",
        "x-consistent-hash",
        "x-random",
        "x-local-random",
        "x-modulus-hash",
    ];
    assert_eq!(names.map(|name| Kind::from_name(name.as_bytes())), Kind::ALL.map(Some));
    assert_eq!(Kind::from_name(b"Direct"), None);
}
