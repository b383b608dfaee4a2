//! Erlang's terms, as far as `advanced.config` and `enabled_plugins` use them.

use anyhow::{Context, Result, bail, ensure};

const DEPTH_MAX: usize = 32;

#[derive(Debug, PartialEq)]
pub(super) enum Term {
    /// Or a number.
    Atom(String),
    /// A string or a binary.
    Text(String),
    Tuple(Vec<Term>),
    /// A map is the list of its pairs.
    List(Vec<Term>),
}

impl Term {
    /// A file's one term, which a full stop ends.
    pub(super) fn of_file(text: &str) -> Result<Self> {
        let mut reader = TermReader { rest: text };
        let outcome = reader.term(0).and_then(|term| {
            reader.expect(".")?;
            ensure!(reader.is_at_end(), "text follows the full stop");
            Ok(term)
        });
        outcome.with_context(|| {
            format!("line {}", text[..text.len() - reader.rest.len()].split('\n').count())
        })
    }

    /// The term that `text` begins with, and what follows it.
    pub(super) fn leading(text: &str) -> Result<(Self, &str)> {
        let mut reader = TermReader { rest: text };
        Ok((reader.term(0)?, reader.rest))
    }

    pub(super) fn scalar(&self) -> Option<&str> {
        match self {
            Self::Atom(text) | Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The parts of `{key, Value}`.
    pub(super) fn pair(&self) -> Option<(&str, &Term)> {
        let Self::Tuple(parts) = self else { return None };
        let [Self::Atom(key), value] = &parts[..] else { return None };
        Some((key, value))
    }

    pub(super) fn items(&self) -> Result<&[Term]> {
        let Self::List(items) = self else { bail!("expected a list") };
        Ok(items)
    }
}

struct TermReader<'a> {
    rest: &'a str,
}

impl TermReader<'_> {
    fn is_at_end(&mut self) -> bool {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('%') {
            self.rest = self.rest.trim_start_matches(|c| c != '\n' && c != '\r').trim_start();
        }
        self.rest.is_empty()
    }

    fn take(&mut self, token: &str) -> bool {
        let rest = if self.is_at_end() { None } else { self.rest.strip_prefix(token) };
        rest.map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        ensure!(self.take(token), "expected `{token}`");
        Ok(())
    }

    fn term(&mut self, depth: usize) -> Result<Term> {
        ensure!(depth < DEPTH_MAX, "the terms are nested too deeply");
        Ok(if self.take("[") {
            Term::List(self.terms("]", depth)?)
        } else if self.take("#{") {
            Term::List(self.terms("}", depth)?)
        } else if self.take("{") {
            Term::Tuple(self.terms("}", depth)?)
        } else if self.take("<<") {
            let text = if self.take("\"") { self.quoted('"')? } else { String::new() };
            self.take("/utf8");
            self.expect(">>")?;
            Term::Text(text)
        } else if self.take("\"") {
            Term::Text(self.quoted('"')?)
        } else if self.take("'") {
            Term::Atom(self.quoted('\'')?)
        } else {
            let after =
                self.rest.trim_start_matches(|c: char| c.is_alphanumeric() || "_@.-+#".contains(c));
            let word = self.rest[..self.rest.len() - after.len()].trim_end_matches('.');
            ensure!(!word.is_empty(), "expected an Erlang term");
            self.rest = &self.rest[word.len()..];
            Term::Atom(word.into())
        })
    }

    fn terms(&mut self, end: &str, depth: usize) -> Result<Vec<Term>> {
        let mut terms = Vec::new();
        while !self.take(end) {
            ensure!(terms.is_empty() || self.take(","), "expected `,` or `{end}`");
            let term = self.term(depth + 1)?;
            terms.push(if self.take("=>") {
                Term::Tuple(vec![term, self.term(depth + 1)?])
            } else {
                term
            });
        }
        Ok(terms)
    }

    fn quoted(&mut self, quote: char) -> Result<String> {
        let (mut text, mut chars) = (String::new(), self.rest.chars());
        loop {
            text.push(match chars.next().context("a quote is not closed")? {
                c if c == quote => break,
                '\\' => match chars.next() {
                    Some('n') => '\n',
                    Some('t') => '\t',
                    Some(c) if !c.is_ascii_alphanumeric() && c != '^' => c,
                    _ => bail!("this escape is not read; write the character itself"),
                },
                c => c,
            });
        }
        self.rest = chars.as_str();
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_quotes_binaries_and_maps_are_read() {
        let term =
            Term::of_file("% c\r\n[{'a.b', <<\"%\\\"\"/utf8>>}, % d\n #{k => 0.5}, <<>>].\n");
        let pair = |key: &str, value| Term::Tuple(vec![Term::Atom(key.into()), value]);
        let map = Term::List(vec![pair("k", Term::Atom("0.5".into()))]);
        let items = vec![pair("a.b", Term::Text("%\"".into())), map, Term::Text(String::new())];
        assert_eq!(term.unwrap(), Term::List(items));
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, said) in [
            ("[a,\n b c].", "line 2: expected `,` or `]`"),
            ("[a]", "line 1: expected `.`"),
            ("[\"a].", "line 1: a quote is not closed"),
            (&"[".repeat(99), "line 1: the terms are nested too deeply"),
        ] {
            assert_eq!(format!("{:#}", Term::of_file(text).unwrap_err()), said);
        }
    }
}
