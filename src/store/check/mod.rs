//! Finding out what a folder holds, what is damaged, and what a repair would keep. It writes
//! nothing.

mod inventory;
mod journals;
mod records;
mod repair;
mod segments;

use std::collections::BTreeMap;

use std::ops::Range;

use self::inventory::Inventory;
use self::journals::Salvage;
pub use self::repair::{Repairable, repair};
use self::segments::check_segments;
use crate::base::ids::{QueueId, ShardId};
use crate::base::settings::Settings;
use crate::store::disk::{Damage, FileName};
use crate::store::folder::{DryRun, Folder};
use crate::store::record::LogKey;
use crate::store::recovery::{Placement, RecoveryError, recover};
use crate::store::seen::Seen;

/// Damage, and how many bytes from its offset cannot be read.
pub struct Fault {
    pub damage: Damage,
    pub bytes: u64,
}

/// What one log holds.
pub struct Tally {
    pub log: LogKey,
    pub sound: u64,
    /// Where the lost messages stood among the log's, counted from 1 at its head.
    pub lost: Vec<Range<u64>>,
    /// Whether the record of which messages it had is gone, so that all that could be found count.
    pub is_rebuilt: bool,
}

#[derive(Default)]
pub struct Findings {
    pub faults: Vec<Fault>,
    /// Whether a journal is damaged, and not only segments.
    pub has_journal_damage: bool,
    /// Whether a lost part of a journal may have held messages that no tally knows of.
    pub has_unknown_loss: bool,
    files: BTreeMap<FileName, u64>,
    inventories: BTreeMap<LogKey, Inventory>,
    seen: Vec<(QueueId, Seen)>,
}

impl Findings {
    pub fn tallies(&self) -> impl Iterator<Item = Tally> {
        self.inventories.iter().map(|(&log, inventory)| inventory.tally(log))
    }

    /// Notes that journals are missing, when no remaining file tells their names.
    fn note_lost_journals(&mut self, error: Option<RecoveryError>) {
        let file = FileName::first_journal(1, ShardId(0));
        let damage = match error {
            Some(RecoveryError::Damage(damage)) => damage,
            _ => Damage { file, offset: 0, cause: "the file, or one that followed it, is missing" },
        };
        (self.has_journal_damage, self.has_unknown_loss) = (true, true);
        self.note(damage, 0);
    }

    fn note(&mut self, damage: Damage, bytes: u64) {
        let place = |it: &Damage| (it.file, it.offset);
        if self.faults.last().is_none_or(|last| place(&last.damage) != place(&damage)) {
            self.faults.push(Fault { damage, bytes });
        }
    }
}

/// Reads the journals as a start would, and every message that they place in a segment.
/// `placement` is the catalog's for one shard. Damage is a finding, not an error.
pub fn check(
    folder: &mut impl Folder,
    placement: impl Fn(QueueId) -> Placement,
) -> Result<Findings, RecoveryError> {
    let mut findings =
        Findings { files: folder.list()?.into_iter().collect(), ..Default::default() };
    let unlimited = Settings { shards: 1, memory_limit_bytes: 1 << 50, ..Settings::default() };
    match recover(&mut DryRun::new(folder, 0), &unlimited, &placement) {
        Ok(mut shards) => {
            let recovered = shards.swap_remove(0);
            let logs = recovered.logs.into_iter();
            findings.inventories =
                logs.map(|(key, log)| (key, Inventory::recovered(log))).collect();
            findings.seen = recovered.seen;
        }
        Err(error @ (RecoveryError::Io(_) | RecoveryError::StaleCatalog(_))) => return Err(error),
        Err(error) => {
            findings.has_journal_damage = true;
            Salvage::run(folder, &placement, &mut findings)?;
            if findings.faults.is_empty() {
                findings.note_lost_journals(Some(error));
            }
        }
    }
    if findings.files.is_empty() {
        findings.note_lost_journals(None);
    }
    check_segments(folder, &placement, &mut findings)?;
    findings.faults.sort_by_key(|fault| (fault.damage.file, fault.damage.offset));
    findings.faults.dedup_by_key(|fault| (fault.damage.file, fault.damage.offset));
    Ok(findings)
}
