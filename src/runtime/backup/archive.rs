//! The format of a backup: a tar archive of a summary, a data folder's files, and a manifest.
//!
//! The manifest comes last and has every other member's length and CRC-32, so it tells a whole
//! archive from one that is cut off or damaged. A broker that cannot finish writes its reason there
//! instead.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, BufReader, Read, Write};

use serde::{Deserialize, Serialize};

use super::PIECE_BYTES;
use crate::base::limits::KIB;
use crate::runtime::clock::wall_ms;
use crate::runtime::data_folder::{FORMAT_VERSION, MESSAGES_FOLDER};
use crate::runtime::database::LOG_FILE;
use crate::store::FileName;

const SUMMARY: &str = "backup.json";
const MANIFEST: &str = "manifest.json";
const FAILURE: &str = "failure.txt";
/// Far more than a summary or a failure takes, or one member's part of the manifest.
const TEXT_MAX_BYTES: u64 = 4 * KIB as u64;
/// A tar archive ends with two such blocks of zeros.
const BLOCK_BYTES: u64 = 512;

/// What a reader needs to know at the start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// That of the data folder.
    pub format: u32,
    /// The version of the broker.
    pub leveret: String,
    /// The time of the cut, as in RFC 3339.
    pub made: String,
    /// The sum of the lengths of the data folder's files.
    pub bytes: u64,
}

/// A file of the data folder. It is shown as its path in there, which no archive can choose freely.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Member {
    Catalog,
    Messages(FileName),
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Catalog => f.write_str(LOG_FILE),
            Self::Messages(name) => write!(f, "{MESSAGES_FOLDER}/{name}"),
        }
    }
}

impl Member {
    fn parse(path: &str) -> Option<Self> {
        match path.split_once('/') {
            None if path == LOG_FILE => Some(Self::Catalog),
            Some((MESSAGES_FOLDER, name)) => FileName::parse(name).map(Self::Messages),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Checksum {
    bytes: u64,
    crc32: u32,
}

/// By path.
type Manifest = BTreeMap<String, Checksum>;

pub(super) struct Writer<W: Write> {
    builder: tar::Builder<W>,
    unix_seconds: u64,
    manifest: Manifest,
}

/// A member's bytes. Its header has promised their number, so zeros follow a read that fails.
struct Source<F> {
    read_at: F,
    offset: u64,
    end: u64,
    crc: crc32fast::Hasher,
    outcome: io::Result<()>,
}

impl<F: FnMut(&mut [u8], u64) -> io::Result<()>> Read for Source<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (self.end - self.offset).min(buffer.len() as u64) as usize;
        let piece = &mut buffer[..count];
        if count > 0 && self.outcome.is_ok() {
            self.outcome = (self.read_at)(piece, self.offset);
        }
        if self.outcome.is_err() {
            piece.fill(0);
        }
        self.crc.update(piece);
        self.offset += count as u64;
        Ok(count)
    }
}

impl<W: Write> Writer<W> {
    pub(super) fn begin(out: W, summary: &Summary) -> io::Result<Self> {
        let (builder, unix_seconds) = (tar::Builder::new(out), wall_ms() / 1000);
        let mut this = Self { builder, unix_seconds, manifest: Manifest::new() };
        this.add_bytes(SUMMARY, &serde_json::to_vec(summary)?).map(|()| this)
    }

    /// The inner error is that of `read_at`, after which only [`Self::fail`] may follow.
    pub(super) fn add(
        &mut self,
        path: impl fmt::Display,
        bytes: u64,
        read_at: impl FnMut(&mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<io::Result<()>> {
        let (path, mut header) = (path.to_string(), tar::Header::new_ustar());
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(bytes);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(self.unix_seconds);
        let mut source =
            Source { read_at, offset: 0, end: bytes, crc: Default::default(), outcome: Ok(()) };
        let pieces = BufReader::with_capacity(PIECE_BYTES, &mut source);
        self.builder.append_data(&mut header, &path, pieces)?;
        self.manifest.insert(path, Checksum { bytes, crc32: source.crc.finalize() });
        Ok(source.outcome)
    }

    pub(super) fn add_bytes(&mut self, path: impl fmt::Display, bytes: &[u8]) -> io::Result<()> {
        let read_at = |piece: &mut [u8], offset| (&bytes[offset as usize..]).read_exact(piece);
        self.add(path, bytes.len() as u64, read_at).flatten()
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        let manifest = serde_json::to_vec(&std::mem::take(&mut self.manifest))?;
        self.end_with(MANIFEST, &manifest)
    }

    pub(super) fn fail(self, reason: &str) -> io::Result<()> {
        self.end_with(FAILURE, reason.as_bytes())
    }

    fn end_with(mut self, path: &str, bytes: &[u8]) -> io::Result<()> {
        self.add_bytes(path, bytes)?;
        self.builder.into_inner()?.flush()
    }
}

/// Why an archive is refused. Each completes "the backup ...".
#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error("is empty")]
    Empty,
    #[error(
        "does not begin with {SUMMARY}, as a backup of leveret does; if it is compressed, unpack it into a pipe"
    )]
    Foreign,
    #[error("has format {}, from leveret {:?}, and this leveret reads only up to {FORMAT_VERSION}; use a newer one", .0.format, .0.leveret)]
    Newer(Summary),
    #[error("is cut off {0}")]
    CutOff(String),
    #[error("is damaged: {0}")]
    Damaged(String),
    #[error("was given up by the broker: {0}")]
    GivenUp(String),
    #[error("cannot be read {0}: {1}")]
    Unreadable(String, io::Error),
}

/// Remembers how the input has ended, which tar's errors do not tell from damage.
struct Input<R> {
    inner: R,
    read_bytes: u64,
    end: Option<io::Result<()>>,
}

impl<R: Read> Read for Input<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.end.is_none() && !buffer.is_empty() {
            match self.inner.read(buffer) {
                Ok(count @ 1..) => {
                    self.read_bytes += count as u64;
                    return Ok(count);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                ended => self.end = Some(ended.map(drop)),
            }
        }
        Ok(0)
    }
}

/// What a reader is handed, before the manifest has vouched for any of it.
pub enum Part<'a> {
    Summary(&'a Summary),
    /// The member's bytes follow.
    Begin(Member),
    Bytes(&'a [u8]),
}

/// Reads an archive to its end, and succeeds only if all of it is whole and sound. The error is an
/// [`ArchiveError`], or that of `take`.
pub fn read(
    input: impl Read,
    mut take: impl FnMut(Part) -> anyhow::Result<()>,
) -> anyhow::Result<Summary> {
    let mut archive = tar::Archive::new(Input { inner: input, read_bytes: 0, end: None });
    let mut reader = Reader { found: Manifest::new(), place: String::new() };
    let outcome = reader.read_members(&mut archive, &mut take);
    let mut input = archive.into_inner();
    let outcome = outcome.and_then(|summary| reader.read_end(&mut input).map(|()| summary));
    Err(match (outcome, input.end) {
        (_, Some(Err(error))) => ArchiveError::Unreadable(reader.place, error).into(),
        (Ok(summary), _) => return Ok(summary),
        _ if input.read_bytes == 0 => ArchiveError::Empty.into(),
        (Err(error), Some(Ok(())))
            if matches!(error.downcast_ref(), Some(ArchiveError::Damaged(_))) =>
        {
            ArchiveError::CutOff(format!("{}, at {} bytes", reader.place, input.read_bytes)).into()
        }
        (Err(error), _) => error,
    })
}

struct Reader {
    /// The members that have been read.
    found: Manifest,
    /// Such as "in catalog.log".
    place: String,
}

fn damaged(fault: impl fmt::Display) -> anyhow::Error {
    ArchiveError::Damaged(fault.to_string()).into()
}

impl Reader {
    fn read_members(
        &mut self,
        archive: &mut tar::Archive<impl Read>,
        take: &mut impl FnMut(Part) -> anyhow::Result<()>,
    ) -> anyhow::Result<Summary> {
        // Raw entries, as tar would read an extended header of any length into memory.
        let mut entries = archive.entries()?.raw(true);
        self.place = "at its start".into();
        let first = entries.next().and_then(Result::ok);
        let first = first.filter(|it| *it.path_bytes() == *SUMMARY.as_bytes());
        let summary =
            self.read_text(first.ok_or(ArchiveError::Foreign)?, SUMMARY, TEXT_MAX_BYTES)?;
        let summary: Summary = parse(SUMMARY, &summary)?;
        if summary.format > FORMAT_VERSION {
            return Err(ArchiveError::Newer(summary).into());
        }
        take(Part::Summary(&summary))?;
        loop {
            let Some(Ok(entry)) = entries.next() else {
                return Err(damaged(format_args!("there is no sound header {}", self.place)));
            };
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let is_file = entry.header().entry_type().is_file();
            match (&*path, Member::parse(&path).filter(|_| is_file)) {
                _ if self.found.contains_key(&path) => {
                    return Err(damaged(format_args!("it has {path} twice")));
                }
                (_, Some(member)) => {
                    take(Part::Begin(member))?;
                    self.read_member(entry, &path, |piece| take(Part::Bytes(piece)))?;
                }
                (MANIFEST, _) => {
                    let max_bytes = TEXT_MAX_BYTES * self.found.len() as u64;
                    let listed = parse(MANIFEST, &self.read_text(entry, MANIFEST, max_bytes)?)?;
                    self.found.remove(MANIFEST);
                    return self.compare(&listed).map(|()| summary);
                }
                (FAILURE, _) => {
                    let reason = self.read_text(entry, FAILURE, TEXT_MAX_BYTES)?;
                    return Err(
                        ArchiveError::GivenUp(String::from_utf8_lossy(&reason).into()).into()
                    );
                }
                _ => return Err(damaged(format_args!("{path:?} is no file of a data folder"))),
            }
        }
    }

    fn read_member(
        &mut self,
        mut entry: tar::Entry<impl Read>,
        path: &str,
        mut take: impl FnMut(&[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.place = format!("in {path}");
        let (bytes, mut crc) = (entry.size(), crc32fast::Hasher::new());
        let (mut left_bytes, mut buffer) = (bytes, vec![0; bytes.min(PIECE_BYTES as u64) as usize]);
        while left_bytes > 0 {
            let piece = &mut buffer[..left_bytes.min(PIECE_BYTES as u64) as usize];
            entry.read_exact(piece).map_err(damaged)?;
            crc.update(piece);
            take(piece)?;
            left_bytes -= piece.len() as u64;
        }
        self.found.insert(path.into(), Checksum { bytes, crc32: crc.finalize() });
        self.place = format!("after {path}");
        Ok(())
    }

    fn read_text(
        &mut self,
        entry: tar::Entry<impl Read>,
        path: &str,
        max_bytes: u64,
    ) -> anyhow::Result<Vec<u8>> {
        if entry.size() > max_bytes {
            return Err(damaged(format_args!("{path} is too long")));
        }
        let mut text = Vec::new();
        self.read_member(entry, path, |piece| Ok(text.write_all(piece)?)).map(|()| text)
    }

    fn compare(&self, listed: &Manifest) -> anyhow::Result<()> {
        for path in self.found.keys().chain(listed.keys()).map(String::as_str).chain([LOG_FILE]) {
            let fault = match (self.found.get(path), listed.get(path)) {
                (None, _) => format!("{path:?} is missing"),
                (_, None) => format!("{path} is not in {MANIFEST}"),
                (Some(found), Some(listed)) if found.bytes != listed.bytes => {
                    format!(
                        "{path} has {} bytes, and {MANIFEST} says {}",
                        found.bytes, listed.bytes
                    )
                }
                (found, listed) if found != listed => format!("{path} fails its checksum"),
                _ => continue,
            };
            return Err(damaged(fault));
        }
        Ok(())
    }

    /// Only zeros may follow the manifest. A tape may have more of them than tar writes.
    fn read_end(&self, input: &mut Input<impl Read>) -> anyhow::Result<()> {
        let end_bytes = input.read_bytes.next_multiple_of(BLOCK_BYTES) + 2 * BLOCK_BYTES;
        let mut buffer = [0; BLOCK_BYTES as usize];
        while let count @ 1.. = input.read(&mut buffer)? {
            if buffer[..count].iter().any(|&byte| byte != 0) {
                return Err(damaged(format_args!("something follows {MANIFEST}")));
            }
        }
        (input.read_bytes >= end_bytes).then_some(()).ok_or_else(|| damaged("it has no end"))
    }
}

fn parse<T: serde::de::DeserializeOwned>(path: &str, text: &[u8]) -> anyhow::Result<T> {
    serde_json::from_slice(text).map_err(|error| damaged(format_args!("{path}: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEGMENT: &str = "messages/000001-000-00000001.segment";

    fn summary() -> Summary {
        Summary { format: FORMAT_VERSION, leveret: "1".into(), made: "today".into(), bytes: 607 }
    }

    /// An archive with a catalog, which `go_on` ends.
    fn archive(go_on: impl FnOnce(Writer<&mut Vec<u8>>) -> io::Result<()>) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut writer = Writer::begin(&mut bytes, &summary()).unwrap();
        writer.add_bytes(Member::Catalog, b"catalog").unwrap();
        go_on(writer).unwrap();
        bytes
    }

    fn whole() -> Vec<u8> {
        archive(|mut writer| writer.add_bytes(SEGMENT, &[9; 600]).and_then(|()| writer.finish()))
    }

    type Files = Vec<(String, Vec<u8>)>;

    fn unpacked(archive: &[u8]) -> Result<(Summary, Files), String> {
        let mut files = Files::new();
        let summary = read(archive, |part| {
            match part {
                Part::Summary(_) => {}
                Part::Begin(member) => files.push((member.to_string(), Vec::new())),
                Part::Bytes(bytes) => files.last_mut().unwrap().1.extend(bytes),
            }
            Ok(())
        });
        summary.map(|it| (it, files)).map_err(|error| error.to_string())
    }

    #[test]
    fn an_archive_reads_back() {
        let files = vec![(LOG_FILE.into(), b"catalog".into()), (SEGMENT.into(), vec![9; 600])];
        assert_eq!(unpacked(&whole()), Ok((summary(), files)));
    }

    #[test]
    fn an_archive_that_is_cut_off_anywhere_is_refused() {
        let whole = whole();
        for length in BLOCK_BYTES as usize..whole.len() {
            let refusal = unpacked(&whole[..length]).unwrap_err();
            assert!(refusal.starts_with("is cut off"), "{length}: {refusal}");
        }
        assert_eq!(unpacked(&[]).unwrap_err(), "is empty");
        assert_eq!(
            unpacked(&whole[..2600]).unwrap_err(),
            format!("is cut off in {SEGMENT}, at 2600 bytes")
        );
    }

    #[test]
    fn a_flipped_bit_is_refused_unless_it_changes_nothing() {
        let (mut bytes, sound) = (whole(), unpacked(&whole()));
        for at in 0..bytes.len() {
            bytes[at] ^= 1;
            let outcome = unpacked(&bytes);
            assert!(outcome.is_err() || outcome == sound, "{at}");
            bytes[at] ^= 1;
        }
        bytes[2600] ^= 1;
        assert_eq!(
            unpacked(&bytes).unwrap_err(),
            format!("is damaged: {SEGMENT} fails its checksum")
        );
    }

    #[test]
    fn a_member_that_was_taken_out_or_is_there_twice_is_named() {
        let whole = whole();
        let (before, segment, after) = (&whole[..2048], &whole[2048..3584], &whole[3584..]);
        assert!(
            unpacked(&[before, after].concat()).unwrap_err().ends_with(".segment\" is missing")
        );
        let twice = unpacked(&[before, segment, segment, after].concat());
        assert!(twice.unwrap_err().ends_with(".segment twice"));
        assert!(unpacked(&whole.repeat(2)).unwrap_err().contains("something follows"));
    }

    #[test]
    fn only_regular_files_with_a_data_folders_names_are_taken() {
        let outside = ["../catalog.log", "/catalog.log", "messages/../lock", "format", "messages"];
        let kinds = [tar::EntryType::Symlink, tar::EntryType::Link, tar::EntryType::GNULongName];
        let cases = outside.map(|path| (path, tar::EntryType::Regular));
        for (path, kind) in cases.into_iter().chain(kinds.map(|kind| (SEGMENT, kind))) {
            let bytes = archive(|mut writer| {
                let mut header = tar::Header::new_ustar();
                header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
                header.set_entry_type(kind);
                header.set_size(0);
                header.set_cksum();
                writer.builder.append(&header, io::empty()).and_then(|()| writer.finish())
            });
            let refusal = format!("is damaged: {path:?} is no file of a data folder");
            assert_eq!(unpacked(&bytes), Err(refusal));
        }
    }

    #[test]
    fn a_failure_in_the_middle_of_a_file_reaches_the_reader() {
        let bytes = archive(|mut writer| {
            let outcome = writer.add(SEGMENT, 600, |_, _| Err(io::Error::other("no disk")))?;
            writer.fail(&outcome.unwrap_err().to_string())
        });
        assert_eq!(unpacked(&bytes).unwrap_err(), "was given up by the broker: no disk");
    }

    #[test]
    fn a_newer_format_and_another_kind_of_file_are_told_from_damage() {
        let mut bytes = Vec::new();
        Writer::begin(&mut bytes, &Summary { format: FORMAT_VERSION + 1, ..summary() }).unwrap();
        assert!(unpacked(&bytes).unwrap_err().ends_with("use a newer one"));
        assert!(unpacked(b"{}").unwrap_err().starts_with("does not begin with backup.json"));
    }
}
