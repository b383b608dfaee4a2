//! The smallest change to a routing key that would make a topic pattern match it.

use super::{Distance, distance, quoted, typo_hint};

/// A word too many or too few. Two of these cost more than one wrong word.
const GAP: Distance = 60;
const FAULTS_SHOWN: usize = 3;

/// The empty key has no words at all.
pub(super) fn words(key: &[u8]) -> Vec<&[u8]> {
    key.split(|&byte| byte == b'.').filter(|_| !key.is_empty()).collect()
}

/// Compares each word of the pattern with those in its place from the key's front and back.
pub(super) fn rough_distance(key: &[&[u8]], pattern: &[u8]) -> Distance {
    let pattern = words(pattern);
    let needed = pattern.iter().filter(|word| **word != b"#").count();
    let spare = if needed == pattern.len() { key.len().saturating_sub(needed) } else { 0 };
    let literals = pattern.iter().enumerate().filter(|(_, word)| !matches!(**word, b"*" | b"#"));
    let wrong = literals.map(|(at, wanted)| {
        let places = [Some(at), (key.len() + at).checked_sub(pattern.len())];
        let given = places.into_iter().filter_map(|at| key.get(at?));
        given.map(|given| distance(given, wanted)).min().unwrap_or(0)
    });
    wrong.sum::<Distance>() + GAP * (spare + needed.saturating_sub(key.len())) as Distance
}

/// How the next words of a key and a pattern are lined up.
#[derive(Clone, Copy)]
enum Alignment {
    /// A word of each.
    Both,
    /// A word of the pattern alone.
    PatternOnly,
    /// A word of the key alone.
    KeyOnly,
}

pub(super) fn miss(key: &[&[u8]], pattern: &[u8]) -> (Distance, String) {
    let pattern = words(pattern);
    // For the words from each place on: the least distance, and the step that begins it.
    let mut best = vec![vec![(0, Alignment::Both); key.len() + 1]; pattern.len() + 1];
    for p in (0..=pattern.len()).rev() {
        for k in (0..=key.len()).rev() {
            let (wanted, given) = (pattern.get(p).copied(), key.get(k));
            let gap = if wanted == Some(b"#") { 0 } else { GAP };
            let pair = wanted.zip(given).filter(|_| gap > 0).map(|(wanted, given)| {
                let wrong = if wanted == b"*" { 0 } else { distance(given, wanted) };
                (wrong + best[p + 1][k + 1].0, Alignment::Both)
            });
            let lack = wanted.map(|_| (gap + best[p + 1][k].0, Alignment::PatternOnly));
            let spare = given.map(|_| (gap + best[p][k + 1].0, Alignment::KeyOnly));
            if let Some(least) = [pair, lack, spare].into_iter().flatten().min_by_key(|it| it.0) {
                best[p][k] = least;
            }
        }
    }
    let (mut p, mut k, mut faults) = (0, 0, Vec::new());
    while best[p][k].0 > 0 {
        let (before, step) = best[p][k];
        let (next_p, next_k) = match step {
            Alignment::Both => (p + 1, k + 1),
            Alignment::PatternOnly => (p + 1, k),
            Alignment::KeyOnly => (p, k + 1),
        };
        if best[next_p][next_k].0 < before {
            faults.push(match step {
                Alignment::Both => wrong_word(k + 1, key[k], pattern[p]),
                Alignment::PatternOnly => missing_word(pattern[p], key[..k].last().copied()),
                Alignment::KeyOnly => {
                    format!("word {}, {}, is one too many", k + 1, quoted(key[k]))
                }
            });
        }
        (p, k) = (next_p, next_k);
    }
    if faults.len() > FAULTS_SHOWN {
        let more = faults.split_off(FAULTS_SHOWN).len();
        faults.push(format!("and {more} more"));
    }
    (best[0][0].0, faults.join("; "))
}

fn wrong_word(number: usize, given: &[u8], wanted: &[u8]) -> String {
    let remark = match () {
        () if wanted.contains(&b'*') || wanted.contains(&b'#') => {
            " (`*` and `#` are wildcards only as whole words)"
        }
        () => typo_hint(given, wanted),
    };
    format!("word {number} is {}, the binding wants {}{remark}", quoted(given), quoted(wanted))
}

fn missing_word(wanted: &[u8], after: Option<&[u8]>) -> String {
    let what = match wanted {
        b"*" => "a word for `*`".into(),
        _ => format!("the word {}", quoted(wanted)),
    };
    let place = after.map_or("at its start".into(), |word| format!("after {}", quoted(word)));
    format!("the key lacks {what} {place}")
}
