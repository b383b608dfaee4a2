//! What both copies of the catalog take, and what they hold.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

/// Says which of two copies is the newer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stamp {
    /// Random, so that a copy from another data folder is not taken for a newer one.
    pub(super) catalog: u64,
    /// How many commits there have been since the catalog got its second copy.
    pub(super) commits: u64,
}

impl Stamp {
    pub(super) fn next(self) -> Self {
        Self { commits: self.commits + 1, ..self }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Commit<'a> {
    pub(super) stamp: Stamp,
    /// A new reading of the broker's time.
    pub(super) clock: Option<&'a [u8]>,
    /// Each key with its value, or with none if it is removed.
    #[serde(borrow)]
    pub(super) writes: Vec<(&'a [u8], Option<&'a [u8]>)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Contents {
    pub(super) clock: Option<Vec<u8>>,
    pub(super) entries: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Contents {
    /// The contents that this commit alone leads to.
    pub(super) fn of(all: &Commit) -> Self {
        let entries =
            all.writes.iter().filter_map(|&(key, value)| Some((key.into(), value?.into())));
        Self { clock: all.clock.map(Vec::from), entries: entries.collect() }
    }

    pub(super) fn scan(
        &self,
        mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.entries.iter().try_for_each(|(key, value)| visit(key, value))
    }

    /// The one commit that leads from nothing to these contents.
    pub(super) fn as_commit(&self, stamp: Stamp) -> Commit<'_> {
        let writes = self.entries.iter().map(|(key, value)| (&key[..], Some(&value[..])));
        Commit { stamp, clock: self.clock.as_deref(), writes: writes.collect() }
    }
}
