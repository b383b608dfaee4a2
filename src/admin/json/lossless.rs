//! Refusing JSON that would not be read as it was written. serde_json rounds a long integer to a
//! float and keeps the last of two equal keys, and does not tell its caller of either.

use std::hash::BuildHasher;

use hashbrown::HashSet;

use crate::base::limits::JSON_KEYS_MAX;

/// serde_json makes no deeper tree.
const DEPTH_MAX: usize = 128;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Loss {
    #[error(
        "the number {0:.40} is beyond what AMQP's numbers hold; put it in quotes to make it a string"
    )]
    Number(String),
    #[error("the key \"{0:.255}\" is given twice")]
    RepeatedKey(String),
    #[error("an object has more than {JSON_KEYS_MAX} keys")]
    TooManyKeys,
    #[error("objects are nested more than {DEPTH_MAX} deep")]
    TooDeep,
}

/// Finds a number or a key that parsing would lose. `json` must be well formed.
pub fn check(json: &str) -> Result<(), Loss> {
    // For each open object, a hash of each of its keys.
    let mut objects = Vec::<HashSet<u64>>::new();
    let hasher = foldhash::quality::RandomState::default();
    let (mut rest, mut last_string) = (json, "");
    while let Some(start) = rest.find(|it| matches!(it, '{' | '}' | '"' | ':' | '-' | '0'..='9')) {
        rest = &rest[start..];
        let token;
        (token, rest) = rest.split_at(token_bytes(rest));
        match token.as_bytes()[0] {
            b'{' if objects.len() == DEPTH_MAX => return Err(Loss::TooDeep),
            b'{' => objects.push(HashSet::new()),
            b'}' => _ = objects.pop(),
            b'"' => last_string = token,
            b':' => {
                let key = serde_json::from_str(last_string).unwrap_or_else(|_| last_string.into());
                let keys = objects.last_mut().expect("a key is in an object");
                if keys.len() == JSON_KEYS_MAX {
                    return Err(Loss::TooManyKeys);
                } else if !keys.insert(hasher.hash_one(&key)) {
                    return Err(Loss::RepeatedKey(key));
                }
            }
            _ if fits(token) => {}
            _ => return Err(Loss::Number(token.into())),
        }
    }
    Ok(())
}

/// The length of the string, the number or the punctuation that `text` begins with.
fn token_bytes(text: &str) -> usize {
    let mut is_escaped = false;
    let mut after_first = text.bytes().skip(1);
    let length = match text.as_bytes()[0] {
        b'{' | b'}' | b':' => Some(1),
        b'"' => after_first
            .position(|byte| {
                let ends = byte == b'"' && !is_escaped;
                is_escaped = byte == b'\\' && !is_escaped;
                ends
            })
            .map(|inner| inner + 2),
        _ => after_first.position(|byte| !b"0123456789+-.eE".contains(&byte)).map(|more| more + 1),
    };
    length.unwrap_or(text.len())
}

/// A number with a fraction or an exponent means the nearest double, unless that loses all of it.
fn fits(number: &str) -> bool {
    if !number.contains(['.', 'e', 'E']) {
        return number.parse::<i64>().is_ok() || number.parse::<u64>().is_ok();
    }
    let mut digits = number.bytes().take_while(|byte| !b"eE".contains(byte));
    let is_zero = !digits.any(|byte| matches!(byte, b'1'..=b'9'));
    number.parse::<f64>().is_ok_and(|it| it.is_finite() && (it == 0.0) == is_zero)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn number_that_no_type_holds_is_refused() {
        for number in ["18446744073709551616", "-9223372036854775809", "1e-400", "1E400"] {
            let refusal = Err(Loss::Number(number.into()));
            assert_eq!(check(number), refusal);
            assert_eq!(check(&format!(r#"{{"a\\": [true, {number}]}}"#)), refusal);
            assert_eq!(check(&format!(r#"["\"{number}"]"#)), Ok(()));
        }
        assert_eq!(check("[18446744073709551615, -9223372036854775808, 1e30, -0.0e7]"), Ok(()));
    }

    #[test]
    fn key_is_refused_only_if_its_own_object_has_it_already() {
        assert_eq!(check(r#"{"a": {"a": "a", "b": 1}, "b": [{"a": 1}, {"a": "}:"}]}"#), Ok(()));
        assert_eq!(check(r#"{"a": {}, "\u0061": 2}"#), Err(Loss::RepeatedKey("a".into())));
    }
}
