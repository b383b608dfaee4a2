//! Backups, made as `runtime::backup` makes them, and restoring one in place of the disk.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use leveret::base::ids::ShardId;
use leveret::catalog::{Catalog, Storage, Write};
use leveret::command::{BackupRequest, Responder, ToShard};
use leveret::store::{self, DiskOp, FileKind, FileName, Folder, PinnedFile, PinnedLength};

use crate::disk::Disk;
use crate::history::Exit;
use crate::machine::{LIVENESS_TIMEOUT, Machine};
use crate::sim::{MS, trace};

struct Cut {
    pinned: Vec<(ShardId, PinnedFile)>,
    /// What a restore would make of it.
    restored: Disk,
}

fn shards(machine: &Machine) -> Vec<ShardId> {
    (0..machine.sim.shards.get() as u16).map(ShardId).collect()
}

fn tell(machine: &mut Machine, shard: ShardId, request: BackupRequest) {
    machine.process().send_as_catalog(shard, ToShard::Backup(request));
}

/// `None` if the broker crashes first.
fn ask<T: Send + 'static>(
    machine: &mut Machine,
    shards: &[ShardId],
    request: impl Fn(Responder<T>) -> BackupRequest,
) -> Option<BTreeMap<ShardId, T>> {
    let answers = Arc::new(Mutex::new(BTreeMap::new()));
    for &shard in shards {
        let answers = answers.clone();
        let responder =
            Responder(Arc::new(move |it| _ = answers.lock().unwrap().insert(shard, it)));
        tell(machine, shard, request(responder));
    }
    let is_answered =
        machine.run_until(LIVENESS_TIMEOUT, |_| answers.lock().unwrap().len() == shards.len());
    assert!(is_answered || machine.has_crashed(), "a shard does not answer a backup");
    is_answered.then(|| std::mem::take(&mut *answers.lock().unwrap()))
}

/// `None` for a segment that has never been written.
fn read(disk: &mut Disk, PinnedFile { name, length }: PinnedFile) -> Option<Bytes> {
    let flaky_percent = std::mem::take(&mut disk.flaky_percent);
    let found = disk.read(name).ok();
    disk.flaky_percent = flaky_percent;
    match length {
        PinnedLength::Synced(0) => Some(Bytes::new()),
        PinnedLength::Synced(bytes) => {
            found.and_then(|it| it.get(..bytes as usize).map(Bytes::copy_from_slice))
        }
        PinnedLength::Whole => found,
    }
}

fn write(disk: &mut Disk, file: FileName, bytes: Bytes) {
    let length = bytes.len() as u64;
    disk.execute(&DiskOp::Write { file, offset: 0, parts: vec![bytes] }).unwrap();
    disk.set_length(file, length).and_then(|()| disk.sync()).unwrap();
}

/// Leaves the shards and the catalog held.
fn cut(machine: &mut Machine) -> Option<Cut> {
    trace!(machine.sim, "a backup begins");
    machine.process().hold_catalog(true);
    let answers = ask(machine, &shards(machine), BackupRequest::Cut)?;
    let of_shard = |(shard, files): (_, Vec<_>)| files.into_iter().map(move |file| (shard, file));
    let mut pinned: Vec<_> = answers.into_iter().flat_map(of_shard).collect();
    let (mut restored, mut writes) = (Disk::new(machine.sim.clone()), Vec::new());
    let copy = |key: &[u8], value: &[u8]| {
        writes.push(Write { key: key.into(), value: Some(value.into()) });
        Ok(())
    };
    machine.disk.scan(copy).and_then(|()| restored.commit(&writes)).unwrap();
    let mut missing = Vec::new();
    for &(shard, file) in &pinned {
        match read(&mut machine.disk, file) {
            Some(bytes) => write(&mut restored, file.name, bytes),
            None => missing.push((shard, file)),
        }
    }
    // As the broker does, it fails if a shard has given up its pins already.
    for (shard, file) in missing {
        if !ask(machine, &[shard], |it| BackupRequest::Unpin(file.name, it))?[&shard] {
            assert!(machine.sim.history.borrow().disk_has_failed, "{file:?} has lost its pin");
            resume(machine);
            shards(machine).into_iter().for_each(|shard| tell(machine, shard, BackupRequest::End));
            return None;
        }
        assert_ne!(file.name.kind, FileKind::Journal, "{file:?} is not there");
        pinned.retain(|&it| it != (shard, file));
    }
    Some(Cut { pinned, restored })
}

fn resume(machine: &mut Machine) {
    shards(machine).into_iter().for_each(|shard| tell(machine, shard, BackupRequest::Resume));
    machine.process().hold_catalog(false);
}

/// Loses the machine just after a cut, and goes on from the backup. To clients that must be no
/// different from a crash.
pub fn lose_machine_and_restore(machine: &mut Machine) {
    let cut = cut(machine);
    machine.run_for(machine.sim.log_uniform(50 * MS));
    machine.end(Exit::Crash);
    if let Some(Cut { restored, .. }) = cut {
        trace!(machine.sim, "the backup is restored");
        machine.disk = restored;
    }
}

/// Makes a backup slowly, while the clients go on. The backup must be sound, and no file may
/// lose a byte of it while it is pinned.
pub fn copy_slowly(machine: &mut Machine) -> Option<()> {
    let Cut { pinned, mut restored } = cut(machine)?;
    resume(machine);
    let (catalog, _) = Catalog::open(&mut restored, 1, &Default::default()).unwrap();
    let findings = store::check(&mut restored, |queue| catalog.placement(queue)).unwrap();
    assert_eq!(findings.faults.first().map(|it| &it.damage), None, "the backup is damaged");

    let sim = machine.sim.clone();
    machine.run_for(sim.log_uniform(1000 * MS));
    let count = sim.pick(&[pinned.len(), sim.index(0..pinned.len())]).min(32);
    for &(shard, file) in &pinned[..count] {
        let (copied, cut) = (read(&mut machine.disk, file), read(&mut restored, file));
        let was_pinned = ask(machine, &[shard], |it| BackupRequest::Unpin(file.name, it))?[&shard];
        assert!(was_pinned || sim.history.borrow().disk_has_failed, "{file:?} has lost its pin");
        let is_kept = cut.is_none_or(|cut| copied.is_some_and(|it| it.starts_with(&cut)));
        assert!(is_kept || !was_pinned, "{file:?} has changed while it was pinned");
    }
    shards(machine).into_iter().for_each(|shard| tell(machine, shard, BackupRequest::End));
    Some(())
}
