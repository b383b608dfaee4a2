//! The regular expressions of permissions and policies.

use fancy_regex::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use crate::config::{PATTERN_BACKTRACKS_MAX, PATTERN_MAX_BYTES};

/// Unanchored, as in RabbitMQ, whose users also rely on look-ahead: `^(?!amq\.)`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Texts", into = "Texts")]
pub struct Pattern {
    texts: Texts,
    /// `None` matches everything, which is what most permissions say.
    regex: Option<Regex>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Texts {
    written: String,
    meant: String,
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self, String> {
        Texts { written: text.into(), meant: text.into() }.try_into()
    }

    /// In a permission an empty pattern grants nothing, and each variable stands for its value.
    pub fn granting(text: &str, variables: &[(&str, &str)]) -> Result<Self, String> {
        let mut meant = String::from(if text.is_empty() { "^$" } else { text });
        for (name, value) in variables {
            meant = meant.replace(name, &fancy_regex::escape(value));
        }
        Texts { written: text.into(), meant }.try_into()
    }

    pub fn as_str(&self) -> &str {
        &self.texts.written
    }

    /// A match that backtracks past the limit fails.
    pub fn matches(&self, name: &[u8]) -> bool {
        let Some(regex) = &self.regex else { return true };
        regex.is_match(&*String::from_utf8_lossy(name)).unwrap_or(false)
    }
}

impl TryFrom<Texts> for Pattern {
    type Error = String;

    fn try_from(texts: Texts) -> Result<Self, String> {
        if texts.written.len() > PATTERN_MAX_BYTES {
            return Err(format!("a pattern may have at most {PATTERN_MAX_BYTES} bytes"));
        }
        let build =
            || RegexBuilder::new(&texts.meant).backtrack_limit(PATTERN_BACKTRACKS_MAX).build();
        let regex = (!matches!(&*texts.meant, "" | ".*")).then(build).transpose();
        let regex =
            regex.map_err(|error| format!("invalid pattern '{}': {error}", texts.written))?;
        Ok(Self { texts, regex })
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
