//! An input as a row of steps. A marker parts them, since lengths would not survive mutation.

const MARKER: &[u8; 4] = b"\xfe##\xfe";

/// Each step's two leading bytes, and the rest of it.
pub fn split(mut input: &[u8]) -> impl Iterator<Item = ([u8; 2], &[u8])> {
    std::iter::from_fn(move || {
        let (head, rest) = input.split_first_chunk()?;
        let end = rest.array_windows().position(|it| it == MARKER).unwrap_or(rest.len());
        input = rest.get(end + MARKER.len()..).unwrap_or_default();
        Some((*head, &rest[..end]))
    })
}

pub fn push(input: &mut Vec<u8>, head: [u8; 2], rest: &[u8]) {
    input.extend([&head[..], rest, MARKER].concat());
}
