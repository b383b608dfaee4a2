//! The rules of `docs/architecture.md` on what each part of `src/` may name.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use pcre2::bytes::Regex;

/// In the order of the page's table. A part imports only from those before it.
static PARTS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let (_, layout) = include_str!("../docs/architecture.md").split_once("## Layout").unwrap();
    let lines = layout.lines().take_while(|line| !line.starts_with("## "));
    let cells = lines.filter_map(|line| line.split('|').nth(1));
    let names = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    names.map(|name| name.trim_end_matches(".rs").trim_end_matches('/')).collect()
});

/// Of those before it, these are hidden from a part too. Owners speak only by commands.
const HIDDEN: &[(&str, &str)] = &[
    ("store", "routing topology"),
    ("raft", "message routing topology store"),
    ("queue", "routing"),
    ("session", "routing store queue"),
    ("protocol", "routing store queue"),
    ("catalog", "queue session protocol shard"),
    ("runtime", "protocol queue"),
    ("admin", "store shard"),
    ("load", "routing topology store command queue session shard catalog runtime admin"),
];

/// The parts that may do I/O. The simulator runs all the others.
const DRIVERS: &str = "cpus tls runtime admin load cli";

/// What only some parts may name.
const RESERVED: &[(&str, &str)] = &[
    ("glommio redb", "runtime"),
    ("openraft", "raft"),
    // Raft takes only its channels.
    ("tokio", "raft runtime admin"),
    ("axum hyper", "admin"),
    ("std::fs std::thread std::env std::process std::os rustix socket2 crossbeam_channel", DRIVERS),
    ("std::net::TcpStream std::net::TcpListener std::time::Instant std::time::SystemTime", DRIVERS),
    ("std::sync::Mutex std::sync::RwLock", DRIVERS),
];

/// A comment, a raw string, a string, a character, or else a piece of code.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r##"(?s)//[^\n]*|r#".*?"#|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\][\x80-\xbf]*)'|::|\w+|\S"##,
    )
    .unwrap()
});

fn has(list: &str, word: &str) -> bool {
    list.split(' ').any(|it| it == word)
}

fn rank(part: &str) -> Option<usize> {
    PARTS.iter().position(|it| *it == part)
}

/// Spells out the `self` and `super` with which a path in `module` begins.
fn resolve(path: &[String], module: &[String]) -> Vec<String> {
    let ups = path.iter().take_while(|it| has("self super", it));
    match (ups.clone().count(), ups.filter(|it| *it == "super").count()) {
        (0, _) => path.to_vec(),
        (steps, ups) => [&module[..module.len() - ups], &path[steps..]].concat(),
    }
}

/// Every path that the code names, in a `use` or elsewhere, and each of its beginnings. One that
/// is renamed ends in `*`, like a glob.
fn paths(code: &str, module: &[String]) -> Vec<Vec<String>> {
    // For each open brace: its module, and the `stem` of `use stem::{a, b}`.
    let mut scopes = vec![(module.to_vec(), Vec::new())];
    let (mut found, mut path, mut before) = (Vec::new(), Vec::new(), ["", ""]);
    for token in
        TOKEN.find_iter(code.as_bytes()).map(Result::unwrap).map(|it| &code[it.start()..it.end()])
    {
        let (module, stem) = scopes.last().unwrap().clone();
        match (before, token) {
            (["mod", name], "{") => scopes.push(([module, vec![name.into()]].concat(), Vec::new())),
            ([_, "::"], "{") => scopes.push((module, path.clone())),
            (_, "{") => scopes.push((module, Vec::new())),
            (_, "}") => _ = scopes.pop(),
            (_, "::") => {}
            _ => {
                // A path that begins with `::` follows no word.
                let is_joined = before[1] == "::" && !has("use { ; ( = < &", before[0]);
                if !is_joined && token != "as" {
                    path = stem;
                }
                path.push(if token == "as" { "*" } else { token }.into());
                found.extend((path.len() > 1).then(|| resolve(&path, &module)));
            }
        }
        before = [before[1], token];
    }
    found
}

/// What the code of a file, whose path is below `src/`, names against the rules.
fn breaches(file: &str, code: &str) -> Vec<String> {
    let steps = file.trim_end_matches(".rs").split('/').filter(|it| *it != "mod");
    let module: Vec<_> = ["crate"].into_iter().chain(steps).map(String::from).collect();
    let part = &*module[1];
    let own_rank =
        rank(part).unwrap_or_else(|| panic!("{part} has no place in docs/architecture.md"));

    let is_breach = |path: &Vec<String>| match &path[..] {
        [root, other, ..] if root == "crate" => {
            other == "*"
                || rank(other).is_some_and(|rank| rank > own_rank)
                || HIDDEN.iter().any(|it| it.0 == part && has(it.1, other))
        }
        _ => RESERVED.iter().any(|(names, parts)| {
            // The AMQP client has sockets of its own, and the simulator does not run it.
            let is_client = *parts == DRIVERS && file.starts_with("protocol/amqp091/client/");
            !is_client
                && !has(parts, part)
                && (1..=path.len()).any(|end| has(names, &path[..end].join("::")))
        }),
    };
    let wrong = paths(code, &module).into_iter().filter(is_breach);
    wrong.map(|it| format!("{file}: {}", it.join("::"))).collect()
}

fn breaches_below(root: &Path, path: &Path) -> Vec<String> {
    let file = path.strip_prefix(root).unwrap().to_str().unwrap();
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        entries.flat_map(|entry| breaches_below(root, &entry.unwrap().path())).collect()
    } else if file.ends_with(".rs") && !has("lib.rs main.rs", file) {
        breaches(file, &fs::read_to_string(path).unwrap())
    } else {
        Vec::new()
    }
}

#[test]
fn every_part_keeps_to_its_layer() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    assert_eq!(breaches_below(&root, &root), [""; 0]);
}

#[test]
fn the_page_lists_each_part_once_and_no_other() {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut found: Vec<_> = names.map(|name| name.replace(".rs", "")).collect();
    let mut listed = [&PARTS[..], &["lib", "main"]].concat();
    found.sort();
    listed.sort();
    assert_eq!(found, listed);
}

#[test]
fn a_wrong_import_is_found_however_it_is_written() {
    for (file, code) in [
        ("queue/lane.rs", "use crate::shard::Shard;"),
        ("queue/lane.rs", "use crate::shard;"),
        ("queue/lane.rs", "use crate::shard as core;"),
        ("queue/lane.rs", "use crate::{ids::Name, shard::{self, Shard}};"),
        ("queue/lane.rs", "use crate::*;"),
        ("queue/lane.rs", "use crate as root;"),
        ("queue/lane.rs", "use super::super::shard::Shard;"),
        ("queue/lane.rs", "use super::{super::shard, Queue};"),
        ("queue/mod.rs", "use super::shard::Shard;"),
        ("message/mod.rs", "mod tests { use super::super::queue; }"),
        ("queue/lane.rs", "fn f(it: &crate::shard::Shard) {}"),
        ("queue/lane.rs", "macro_rules! m { () => { vec![$crate::shard::f()] } }"),
        ("session/mod.rs", "use crate::queue::Queue;"),
        ("load/mod.rs", "use crate::topology::QueueDef;"),
        ("admin/mod.rs", "use glommio as ring;"),
        ("shard/mod.rs", "use std::{io, time::{Duration, Instant}};"),
        ("store/mod.rs", "fn f() { ::std::fs::read(path); }"),
    ] {
        assert!(!breaches(file, code).is_empty(), "{file}: {code}");
    }
}

#[test]
fn a_name_that_only_looks_like_a_later_part_is_no_import() {
    for (file, code) in [
        ("store/mod.rs", "use self::load::Load; pub(crate) fn f(shard: u16) {}"),
        ("store/spill.rs", "use super::load::Load;"),
        ("topology/mod.rs", "mod tests { use super::*; use super::queue::QueueDef; }"),
        ("queue/lane.rs", "/// See [`crate::shard::Shard`].\nconst A: &str = \"glommio::\";"),
    ] {
        assert_eq!(breaches(file, code), [""; 0]);
    }
}
