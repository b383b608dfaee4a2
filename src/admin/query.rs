//! The query string of a request.

use std::collections::BTreeMap;

use axum::http::Uri;
use serde::{Deserialize, Serialize};

use super::failure::Failure;
use crate::base::limits::HTTP_PARAMETERS_MAX;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Query(BTreeMap<String, String>);

impl Query {
    pub(super) fn parse(uri: &Uri) -> Result<Self, Failure> {
        if uri.query().is_some_and(|it| it.split('&').count() > HTTP_PARAMETERS_MAX) {
            return Err(Failure::bad(format_args!(
                "a query has at most {HTTP_PARAMETERS_MAX} parameters"
            )));
        }
        axum::extract::Query::try_from_uri(uri).map(|it| Self(it.0)).map_err(Failure::bad)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (&**name, &**value))
    }

    /// An empty value counts as none.
    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|it| !it.is_empty())
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        self.text(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    /// A number from 1 to `max`, if it is given.
    pub(super) fn number(&self, name: &str, max: usize) -> Result<Option<usize>, Failure> {
        let parse = |text: &str| {
            let number = text.parse().ok().filter(|number| (1..=max).contains(number));
            number.ok_or_else(|| {
                Failure::bad(format_args!("{name} must be a number from 1 to {max}"))
            })
        };
        self.text(name).map(parse).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn number_is_absent_if_empty_and_refused_outside_its_range() {
        let query = Query::parse(&Uri::from_static("/?a=&b=0&c=5&d=6")).unwrap();
        let numbers = ["a", "b", "c", "d"].map(|name| query.number(name, 5).ok());
        assert_eq!(numbers, [Some(None), None, Some(Some(5)), None]);
    }
}
