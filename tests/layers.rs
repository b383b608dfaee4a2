//! The rule of `docs/architecture.md`: a part of `src/` imports only from those above it.

use std::fs;
use std::path::{Path, PathBuf};

const PARTS: &[&str] = &[
    "config",
    "ids",
    "ranges",
    "text",
    "peer",
    "tls",
    "amqp",
    "message",
    "routing",
    "topology",
    "store",
    "unroutable",
    "stats",
    "inspection",
    "letter",
    "post",
    "sorter",
    "queue",
    "connection",
    "shard",
    "catalog",
    "runtime",
    "admin",
    "load",
    "cli",
];

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => {
            path.extension().filter(|it| *it == "rs").map(|_| path.into()).into_iter().collect()
        }
    }
}

/// Each source file with the rank of its part, and its code without comments.
fn ranked_sources() -> Vec<(PathBuf, usize, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let ranked = sources(&root).into_iter().filter_map(|path| {
        let part =
            Path::new(path.strip_prefix(&root).unwrap().iter().next()?).file_stem()?.to_str()?;
        if ["lib", "main"].contains(&part) {
            return None;
        }
        let rank = PARTS.iter().position(|known| *known == part);
        let rank = rank.unwrap_or_else(|| panic!("{part} has no place among the layers"));
        let text = fs::read_to_string(&path).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        Some((path, rank, code))
    });
    ranked.collect()
}

#[test]
fn no_part_imports_from_one_below_it() {
    for (path, rank, code) in ranked_sources() {
        for lower in &PARTS[rank + 1..] {
            let named = [":", ";"].iter().any(|end| code.contains(&format!("crate::{lower}{end}")));
            assert!(!named, "{} imports from {lower}", path.display());
        }
    }
}

#[test]
fn only_the_runtime_names_glommio() {
    for (path, rank, code) in ranked_sources() {
        assert!(PARTS[rank] == "runtime" || !code.contains("glommio::"), "{}", path.display());
    }
}
