//! What a scrape asks for.

use axum::extract::Query;
use axum::http::Uri;

use crate::admin::failure::Failure;
use crate::base::limits::HTTP_PARAMETERS_MAX;

/// RabbitMQ's three endpoints.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Detail {
    /// Sums over all queues, exchanges and clients.
    Aggregated,
    /// A sample for each of those.
    PerObject,
    /// The same, but only the families that the query names, and under another prefix.
    Detailed,
}

impl Detail {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Aggregated => "aggregated",
            Self::PerObject => "per-object",
            Self::Detailed => "detailed",
        }
    }
}

pub(super) struct Scope {
    pub detail: Detail,
    /// The query, in which a name may come several times. Only a detailed scrape has one.
    parameters: Vec<(String, String)>,
}

impl Scope {
    pub(super) fn new(detail: Detail, uri: &Uri) -> Result<Self, Failure> {
        let mut parameters = Vec::new();
        if detail == Detail::Detailed {
            Query(parameters) = Query::try_from_uri(uri).map_err(Failure::bad)?;
        }
        if parameters.len() > HTTP_PARAMETERS_MAX {
            return Err(Failure::bad(format_args!(
                "a query has at most {HTTP_PARAMETERS_MAX} parameters"
            )));
        }
        Ok(Self { detail, parameters })
    }

    fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.parameters.iter().filter(move |it| it.0 == name).map(|it| &*it.1)
    }

    /// Whether the query itself names this one of RabbitMQ's families.
    pub(super) fn names(&self, family: &str) -> bool {
        self.values("family").any(|it| it == family)
    }

    /// Whether the scrape has this family.
    pub(super) fn has(&self, family: &str) -> bool {
        self.detail != Detail::Detailed || self.names(family)
    }

    /// Whether a `vhost` or a `queue` of this name is meant: it is named, or none is.
    pub(super) fn admits(&self, parameter: &str, name: &[u8]) -> bool {
        let mut wanted = self.values(parameter).peekable();
        wanted.peek().is_none() || wanted.any(|it| it.as_bytes() == name)
    }

    pub(super) fn is_aggregated(&self) -> bool {
        self.detail == Detail::Aggregated
    }

    pub(super) fn prefix(&self) -> &'static str {
        if self.detail == Detail::Detailed { "rabbitmq_detailed_" } else { "rabbitmq_" }
    }
}
