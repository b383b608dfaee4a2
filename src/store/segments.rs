//! A shard's segment files: what uses each, how much of it is live, and which take writes.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::sync::Arc;

use super::disk::{FileKind, FileName};
use super::extent::Extent;
use super::journal::SyncPoint;
use super::record::LogKey;

/// A shard's claim on a file. After a change of the cores, several shards may have one on the same
/// file, and the last to let go removes it.
pub(super) type Lease = Arc<FileName>;

/// Whose spills go into one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Writer {
    /// Every log that spills little. Only the files of durable logs are synced.
    SmallLogs { are_durable: bool },
    /// A log that spills much, whose files then go as it is consumed and need no compaction.
    LargeLog(LogKey),
    /// The batches that several logs have. They outlive the extents that first refer to them.
    Shared { are_durable: bool },
    /// The references to such batches that many logs use.
    List { are_durable: bool, index: usize },
    /// Merged extents, which outlive those that a spill writes.
    Merges { are_durable: bool },
}

/// A segment that nobody is consuming is compacted if no more than one of this many parts is live.
const ABANDONED_PARTS: u64 = 4;

/// Which segments are compacted. Two scans in a row must find one so.
#[derive(Clone, Copy)]
pub(super) struct SparseRule {
    /// No more of it is live, and at least `waste_min_bytes` are dead.
    pub live_percent: u64,
    pub waste_min_bytes: u64,
    /// One that consumers are working through would be copied in vain. So it is left, unless the shard's
    /// segments take more than twice their live bytes and this much. `None` leaves none.
    pub slack_bytes: Option<u64>,
}

/// The live part of a shared span.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LiveSpan {
    start: u64,
    end: u64,
    /// How much of that range the extent needs.
    bytes: u64,
}

/// What the spans need at least: at each offset, as much as the densest one there.
fn densest_bytes(spans: impl Iterator<Item = LiveSpan>) -> u64 {
    const FULL: u128 = 1 << 32;
    let mut spans = spans.filter(|span| span.start < span.end).peekable();
    let (mut open, mut at, mut sum) = (BinaryHeap::new(), 0, 0_u128);
    loop {
        let next_start = spans.peek().map_or(u64::MAX, |span| span.start);
        while let Some(&(density, end)) = open.peek().filter(|_| at < next_start) {
            let to = next_start.min(end).max(at);
            sum += density * u128::from(to - at);
            at = to;
            if end <= at {
                open.pop();
            }
        }
        let Some(LiveSpan { start, end, bytes }) = spans.next() else {
            return sum.div_ceil(FULL) as u64;
        };
        at = start;
        open.push(((u128::from(bytes) * FULL / u128::from(end - start)).min(FULL), end));
    }
}

struct Segment {
    lease: Lease,
    bytes: u64,
    /// How often it is among the files of an indexed extent.
    extents: usize,
    /// The writes and checkpoints that need it to stay.
    holds: usize,
    /// The live part of the extents that lie in it.
    extent_bytes: u64,
    /// The live part of its shared records, counted only for the logs that wrote them.
    written_bytes: u64,
    /// How many extents have each span.
    spans: BTreeMap<LiveSpan, usize>,
    /// [`densest_bytes`] of `spans`, until they change.
    spanned_bytes: Option<u64>,
    open_for: Option<Writer>,
    /// What was live at the last scan, if that found it sparse.
    scanned_live_bytes: Option<u64>,
    is_compacting: bool,
}

impl Segment {
    fn new(lease: Lease, bytes: u64, open_for: Option<Writer>) -> Self {
        Self {
            lease,
            bytes,
            extents: 0,
            holds: 0,
            extent_bytes: 0,
            written_bytes: 0,
            spanned_bytes: None,
            spans: BTreeMap::new(),
            open_for,
            scanned_live_bytes: None,
            is_compacting: false,
        }
    }

    /// An estimate that errs low, so that no waste is overlooked. It is exact until something is
    /// settled, so what compaction has written is not compacted again.
    fn live_bytes(&mut self) -> u64 {
        let spanned_bytes =
            self.spanned_bytes.get_or_insert_with(|| densest_bytes(self.spans.keys().copied()));
        // The extents in a list overlap.
        self.extent_bytes.min(self.bytes) + self.written_bytes.max(*spanned_bytes)
    }
}

pub(super) struct Segments {
    files: BTreeMap<FileName, Segment>,
    open: BTreeMap<Writer, FileName>,
    last_file: FileName,
    /// How many extents the logs' indexes have.
    extents: usize,
    /// How many shared spans those have.
    spans: usize,
    /// Files that have just lost their last use.
    unused: Vec<Lease>,
    held_until: BTreeSet<(SyncPoint, FileName)>,
}

impl Segments {
    /// `inherited` are the files that recovery has found, with their lengths.
    pub(super) fn new(journal: FileName, inherited: Vec<(Lease, u64)>) -> Self {
        let segment = |(lease, bytes): (Lease, u64)| (*lease, Segment::new(lease, bytes, None));
        Self {
            files: inherited.into_iter().map(segment).collect(),
            open: BTreeMap::new(),
            last_file: FileName { kind: FileKind::Segment, ..journal },
            extents: 0,
            spans: 0,
            unused: Vec::new(),
            held_until: BTreeSet::new(),
        }
    }

    fn get(&mut self, file: FileName) -> &mut Segment {
        self.files.get_mut(&file).expect("a segment stays while it is used")
    }

    pub(super) fn contains(&self, file: FileName) -> bool {
        self.files.contains_key(&file)
    }

    /// Whether a new extent may refer to the file's records.
    pub(super) fn takes_references(&self, file: FileName) -> bool {
        self.files.get(&file).is_some_and(|segment| !segment.is_compacting)
    }

    pub(super) fn is_compacting(&self, file: FileName) -> bool {
        self.files.get(&file).is_some_and(|segment| segment.is_compacting)
    }

    pub(super) fn extent_count(&self) -> usize {
        self.extents
    }

    pub(super) fn span_count(&self) -> usize {
        self.spans
    }

    pub(super) fn has_unused(&self) -> bool {
        !self.unused.is_empty()
    }

    /// Every file that has not yet been taken as unused.
    pub(super) fn names(&self) -> impl Iterator<Item = FileName> {
        self.files.keys().copied().chain(self.unused.iter().map(|lease| **lease))
    }

    pub(super) fn take_unused(&mut self) -> impl Iterator<Item = Lease> {
        self.unused.drain(..)
    }

    /// Where the writer's next write goes: in a new file if the last is full. The file is held.
    pub(super) fn begin_write(&mut self, writer: Writer, segment_bytes: usize) -> (FileName, u64) {
        if let Some(&file) = self.open.get(&writer)
            && self.files[&file].bytes >= segment_bytes as u64
        {
            self.seal(file);
        }
        let file = *self.open.entry(writer).or_insert_with(|| {
            self.last_file = self.last_file.next();
            self.files.insert(self.last_file, Segment::new(self.last_file.into(), 0, Some(writer)));
            self.last_file
        });
        self.hold(file);
        (file, self.files[&file].bytes)
    }

    pub(super) fn grow(&mut self, file: FileName, bytes: usize) {
        self.get(file).bytes += bytes as u64;
    }

    /// Lets no further write go to this segment.
    pub(super) fn seal(&mut self, file: FileName) {
        if let Some(writer) = self.get(file).open_for.take() {
            self.open.remove(&writer);
        }
    }

    /// Keeps the file until [`Self::release`].
    pub(super) fn hold(&mut self, file: FileName) {
        self.get(file).holds += 1;
    }

    pub(super) fn release(&mut self, file: FileName) {
        self.get(file).holds -= 1;
        self.remove_if_unused(file);
    }

    /// Keeps the file until [`Self::release_if`] finds the journal synced that far.
    pub(super) fn hold_until(&mut self, sync_point: SyncPoint, file: FileName) {
        if self.held_until.insert((sync_point, file)) {
            self.hold(file);
        }
    }

    pub(super) fn release_if(&mut self, is_synced: impl Fn(SyncPoint) -> bool) {
        while let Some(&(_, file)) = self.held_until.first().filter(|it| is_synced(it.0)) {
            self.held_until.pop_first();
            self.release(file);
        }
    }

    fn remove_if_unused(&mut self, file: FileName) {
        let segment = self.get(file);
        if segment.extents == 0 && segment.holds == 0 {
            self.seal(file);
            self.unused.extend(self.files.remove(&file).map(|segment| segment.lease));
        }
    }

    pub(super) fn add(&mut self, extent: &Extent) {
        self.extents += 1;
        self.spans += extent.shared.len();
        extent.files().for_each(|file| self.get(file).extents += 1);
        self.add_live_bytes(extent);
    }

    pub(super) fn remove(&mut self, extent: &Extent) {
        self.extents -= 1;
        self.spans -= extent.shared.len();
        self.subtract_live_bytes(extent);
        for file in extent.files() {
            self.get(file).extents -= 1;
            self.remove_if_unused(file);
        }
    }

    /// Takes note that `count` more of an extent's messages are settled.
    pub(super) fn settle(&mut self, extent: &mut Extent, count: u32) {
        self.subtract_live_bytes(extent);
        extent.live -= count;
        self.add_live_bytes(extent);
    }

    fn add_live_bytes(&mut self, extent: &Extent) {
        self.get(extent.file).extent_bytes += extent.live_part(extent.bytes.into());
        for (file, bytes, span) in live_spans(extent) {
            let segment = self.get(file);
            segment.written_bytes += bytes;
            segment.spanned_bytes = None;
            *segment.spans.entry(span).or_default() += 1;
        }
    }

    fn subtract_live_bytes(&mut self, extent: &Extent) {
        self.get(extent.file).extent_bytes -= extent.live_part(extent.bytes.into());
        for (file, bytes, span) in live_spans(extent) {
            let segment = self.get(file);
            segment.written_bytes -= bytes;
            segment.spanned_bytes = None;
            match segment.spans.entry(span) {
                Entry::Occupied(users) if *users.get() == 1 => _ = users.remove(),
                users => *users.or_default() -= 1,
            }
        }
    }

    /// The segments that are worth compacting, the deadest first, each with its live bytes.
    pub(super) fn scan(&mut self, rule: SparseRule) -> Vec<(FileName, u64)> {
        let SparseRule { live_percent, waste_min_bytes, slack_bytes } = rule;
        let (mut sparse, mut total_bytes, mut total_live_bytes) = (Vec::new(), 0, 0);
        for (&file, segment) in &mut self.files {
            let bytes = segment.bytes / Arc::strong_count(&segment.lease) as u64;
            let live_bytes = segment.live_bytes();
            (total_bytes, total_live_bytes) = (total_bytes + bytes, total_live_bytes + live_bytes);
            let is_sparse = segment.holds == 0
                && live_bytes <= bytes * live_percent / 100
                && bytes - live_bytes >= waste_min_bytes;
            let now = is_sparse.then_some(live_bytes);
            let before = std::mem::replace(&mut segment.scanned_live_bytes, now);
            if is_sparse && before.is_some() {
                let is_abandoned = before == now && live_bytes <= bytes / ABANDONED_PARTS;
                sparse.push((live_bytes * 100 / bytes.max(1), file, live_bytes, is_abandoned));
            }
        }
        let is_wasteful =
            slack_bytes.is_none_or(|slack| total_bytes > 2 * total_live_bytes + slack);
        sparse.retain(|&(.., is_abandoned)| is_abandoned || is_wasteful);
        sparse.sort_unstable();
        sparse.into_iter().map(|(_, file, live_bytes, _)| (file, live_bytes)).collect()
    }

    /// From now on the file gains no extent and no reference.
    pub(super) fn begin_compacting(&mut self, file: FileName) {
        self.seal(file);
        self.get(file).is_compacting = true;
    }
}

/// The file, the live written bytes, and the live part of each shared span. Messages are taken to be
/// settled in their order, so what is live is the last spans, and the end of the one before.
fn live_spans(extent: &Extent) -> impl Iterator<Item = (FileName, u64, LiveSpan)> {
    let mut left_bytes = extent.live_part(extent.referred_bytes() as u64);
    extent.shared.iter().rev().map(move |span| {
        let bytes = left_bytes.min(span.bytes.into());
        left_bytes -= bytes;
        let part =
            |whole: u64| (u128::from(whole) * u128::from(bytes)).div_ceil(span.bytes.max(1).into());
        let end = span.offsets.end;
        let start = end - part(end - span.offsets.start) as u64;
        (span.file, part(span.written_bytes.into()) as u64, LiveSpan { start, end, bytes })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_spans_count_as_the_densest_at_each_offset() {
        let spans = [(0, 1024, 64), (0, 1024, 128), (256, 512, 256), (2048, 2112, 32)];
        let spans = spans.map(|(start, end, bytes)| LiveSpan { start, end, bytes });
        assert_eq!(densest_bytes(spans.into_iter()), 32 + 256 + 64 + 32);
    }
}
