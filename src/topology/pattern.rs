//! The regular expressions of permissions, policies and filters: PCRE on bytes, as in RabbitMQ.

use std::sync::LazyLock;

use pcre2::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use crate::base::limits::{PATTERN_HEAP_MAX_KIB, PATTERN_MAX_BYTES, PATTERN_STEPS_MAX};

/// What the library keeps for any compiled pattern.
const REGEX_BYTES: usize = 1400;

/// Unanchored, as in RabbitMQ, whose users also rely on look-ahead: `^(?!amq\.)`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "Texts", into = "Texts")]
pub struct Pattern {
    texts: Texts,
    matcher: Matcher,
}

#[derive(Clone, Debug)]
enum Matcher {
    /// What most permissions say.
    Everything,
    Regex(Box<Regex>),
    /// A stored pattern that does not compile.
    Nothing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Texts {
    written: String,
    meant: String,
}

/// Escapes the hyphen in a class such as `[\w-.]`. PCRE2 refuses it, but to the first PCRE, which
/// RabbitMQ has up to Erlang 27, it is a hyphen. Outside a class the escape changes nothing.
fn with_hyphens_escaped(text: &str) -> String {
    /// This skips quoted text and other escapes, and matches a hyphen that follows a set.
    static HYPHEN: LazyLock<Regex> = LazyLock::new(|| {
        let set = r"\\[dDhHsSvVwW]|\\[pP](?:\{[^}]*\}|\w)|:\]";
        let other = r"\\Q.*?(?:\\E|\z)|\\c?.";
        Regex::new(&format!(r"(?s)(?:{set})\K-|(?:{other})(*SKIP)(*FAIL)")).expect("it is valid")
    });
    let (mut escaped, hyphens) = (String::from(text), HYPHEN.find_iter(text.as_bytes()));
    for (earlier, hyphen) in hyphens.map_while(Result::ok).enumerate() {
        escaped.insert(hyphen.start() + earlier, '\\');
    }
    escaped
}

impl Matcher {
    /// Never with the JIT, as the Debian unit forbids memory that is both written and run.
    fn compile(texts: &Texts, builder: &RegexBuilder) -> Result<Self, String> {
        let Texts { written, meant } = texts;
        if written.len() > PATTERN_MAX_BYTES {
            return Err(format!("a pattern may have at most {PATTERN_MAX_BYTES} bytes"));
        } else if meant.contains("(*LIMIT_") {
            // A pattern's own limits would replace those that are set below.
            return Err(format!("invalid pattern '{written}': it may not set limits of its own"));
        } else if matches!(&**meant, "" | ".*") {
            return Ok(Self::Everything);
        }
        let meant = &with_hyphens_escaped(meant);
        let limits =
            format!("(*LIMIT_MATCH={PATTERN_STEPS_MAX})(*LIMIT_HEAP={PATTERN_HEAP_MAX_KIB})");
        builder.build(&(limits + meant)).map(|regex| Self::Regex(regex.into())).map_err(|error| {
            // Without the limits, the error's offset is one in the user's text.
            let error = builder.build(meant).err().unwrap_or(error);
            format!("invalid pattern '{written}': {error}")
        })
    }
}

impl Pattern {
    fn compile(written: &str, meant: String, builder: &RegexBuilder) -> Result<Self, String> {
        let texts = Texts { written: written.into(), meant };
        Ok(Self { matcher: Matcher::compile(&texts, builder)?, texts })
    }

    pub fn new(text: &str) -> Result<Self, String> {
        Self::compile(text, text.into(), &RegexBuilder::new())
    }

    /// For filters, which are never stored.
    pub fn caseless(text: &str) -> Result<Self, String> {
        Self::compile(text, text.into(), RegexBuilder::new().caseless(true))
    }

    /// In a permission an empty pattern grants nothing, and each variable stands for its value.
    pub fn granting(text: &str, variables: &[(&str, &str)]) -> Result<Self, String> {
        let mut meant = String::from(if text.is_empty() { "^$" } else { text });
        for (name, value) in variables {
            meant = meant.replace(name, &pcre2::escape(value));
        }
        Self::compile(text, meant, &RegexBuilder::new())
    }

    pub fn as_str(&self) -> &str {
        &self.texts.written
    }

    /// About how much memory it takes. Compiled, a class of a few characters takes 33 bytes.
    pub(super) fn weight_bytes(&self) -> usize {
        let compiled_bytes = match self.matcher {
            Matcher::Regex(_) => REGEX_BYTES + 4 * self.texts.meant.len(),
            Matcher::Everything | Matcher::Nothing => 0,
        };
        self.texts.written.len() + self.texts.meant.len() + compiled_bytes
    }

    /// A match that passes a limit fails.
    pub fn matches(&self, name: &[u8]) -> bool {
        match &self.matcher {
            Matcher::Everything => true,
            // `is_match` would keep 20 KiB or more for each pattern and thread, in a pool with locks.
            Matcher::Regex(regex) => {
                matches!(regex.captures_read(&mut regex.capture_locations(), name), Ok(Some(_)))
            }
            Matcher::Nothing => false,
        }
    }

    /// Whether it matches the name as Unicode text. `None` if it does not compile.
    pub(super) fn matches_as_text(&self, name: &[u8]) -> Option<bool> {
        if matches!(self.matcher, Matcher::Nothing) {
            None
        } else if name.is_ascii() && self.as_str().is_ascii() {
            Some(self.matches(name))
        } else {
            let text = Self::new(&format!("(*UTF)(*UCP){}", self.as_str())).ok()?;
            Some(text.matches(String::from_utf8_lossy(name).as_bytes()))
        }
    }
}

/// A stored pattern must not stop the start, or nobody could correct it.
impl From<Texts> for Pattern {
    fn from(texts: Texts) -> Self {
        let matcher = Matcher::compile(&texts, &RegexBuilder::new()).unwrap_or_else(|fault| {
            tracing::warn!("a stored permission or policy matches nothing: {fault:?}");
            Matcher::Nothing
        });
        Self { texts, matcher }
    }
}

impl From<Pattern> for Texts {
    fn from(pattern: Pattern) -> Self {
        pattern.texts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn look_ahead_excludes_a_prefix() {
        let pattern = Pattern::new(r"^(?!amq\.).*").unwrap();
        assert!(pattern.matches(b"orders") && !pattern.matches(b"amq.gen-1"));
    }

    #[test]
    fn the_syntax_is_pcre() {
        for text in [r"^[\w-.]+$", r"^[\w.-]{1,255}$", r"^\Qa.b\E$", r"(*UTF)^a\.\p{Ll}$"] {
            let pattern = Pattern::new(text).unwrap();
            assert!(pattern.matches(b"a.b") && !pattern.matches(b"a b"), "{text}");
        }
        assert!(Pattern::new("ab)").unwrap_err().contains("offset 2"));
    }

    #[test]
    fn only_a_hyphen_that_follows_a_set_is_escaped() {
        let escaped = with_hyphens_escaped(r"é[\w-.\p{L}-_[:digit:]-a-z]\d-");
        assert_eq!(escaped, r"é[\w\-.\p{L}\-_[:digit:]\-a-z]\d\-");
        for text in [r"[\\w-z]", r"\Q\w-\E", r"\Q\w-", r"[\.-9]"] {
            assert_eq!(with_hyphens_escaped(text), text);
        }
    }

    #[test]
    fn a_name_is_bytes() {
        assert!(!Pattern::new(r"^\w+$").unwrap().matches("заказы".as_bytes()));
        assert!(Pattern::new("^..$").unwrap().matches("é".as_bytes()));
        assert!(Pattern::new(r"^\xff$").unwrap().matches(b"\xff"));
    }

    #[test]
    fn a_match_fails_past_the_limits_which_a_pattern_cannot_lift() {
        let slow = Pattern::new(r"^((a|aa)(?!x))+b|c$").unwrap();
        assert!(slow.matches(b"aaac") && !slow.matches(("a".repeat(25) + "c").as_bytes()));
        let large = Pattern::new(&format!("^(a)*$|^b{}", "()".repeat(1000))).unwrap();
        assert!(large.matches(b"aa") && !large.matches(&[b'a'; 255]));
        assert!(Pattern::new("(*LIMIT_MATCH=9999999)a").is_err());
    }

    #[test]
    fn a_stored_pattern_that_does_not_compile_loads_and_matches_nothing() {
        let text = r"^\u{e9}|";
        assert!(Pattern::new(text).is_err());
        let stored = postcard::to_stdvec(&(text, text)).unwrap();
        let pattern: Pattern = postcard::from_bytes(&stored).unwrap();
        assert!(!pattern.matches("é".as_bytes()) && !pattern.matches(b""));
        assert_eq!(postcard::to_stdvec(&pattern).unwrap(), stored);
    }

    #[test]
    fn an_empty_permission_grants_nothing_and_an_empty_policy_covers_all() {
        assert!(!Pattern::granting("", &[]).unwrap().matches(b"q"));
        assert!(Pattern::new("").unwrap().matches(b"q"));
    }

    #[test]
    fn a_variable_stands_for_its_value_as_text() {
        let pattern = Pattern::granting("^{username}-", &[("{username}", "a.b")]).unwrap();
        assert!(pattern.matches(b"a.b-1") && !pattern.matches(b"axb-1"));
        assert_eq!(pattern.as_str(), "^{username}-");
    }
}
