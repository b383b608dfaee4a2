//! Bindings.

use serde::{Deserialize, Serialize};

use crate::base::ids::{ExchangeId, Name, QueueId};
use crate::message::{Table, TableBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Destination {
    Queue(QueueId),
    Exchange(ExchangeId),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BindingDef {
    pub source: ExchangeId,
    pub destination: Destination,
    pub key: Name,
    /// Sorted by name, as clients do not keep the order of a table.
    pub arguments: TableBuf,
}

impl BindingDef {
    pub fn new(source: ExchangeId, destination: Destination, key: Name, arguments: Table) -> Self {
        let mut entries: Vec<_> = arguments.iter().collect();
        entries.sort_by_key(|&(name, _)| name);
        let mut arguments = TableBuf::default();
        arguments.extend(entries);
        Self { source, destination, key, arguments }
    }
}
