//! Both copies of the catalog, in a real folder.

use super::*;

struct Folder(tempfile::TempDir);

/// The bytes of [`FILES`].
type Image = [Vec<u8>; 2];

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        Database::create(folder.0.path()).unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn open(&self) -> Result<Database> {
        let root = self.0.path();
        Database::open(root, DiskSpace::of(root)?.into(), FolderLock::on_this_host(root)?.into())
    }

    fn read(&self) -> Result<DatabaseCopy> {
        DatabaseCopy::read(self.0.path())
    }

    /// While the database is open, this is what a crash would leave.
    fn image(&self) -> Image {
        FILES.map(|name| fs::read(self.path(name)).unwrap())
    }

    fn restore(&self, image: &Image) {
        FILES.iter().zip(image).for_each(|(name, it)| fs::write(self.path(name), it).unwrap());
    }

    /// Asserts that an open finds `expected`, and leaves it in each copy.
    fn assert_mends_to(&self, expected: &Contents) {
        let mut database = self.open().unwrap();
        assert_eq!(&database.tables.as_mut().unwrap().contents().unwrap(), expected);
        assert_eq!(&database.log.as_ref().unwrap().contents().unwrap(), expected);
        drop(database);
        assert!(self.read().unwrap().fault.is_none());
    }
}

fn put(database: &mut Database, key: u8, bytes: usize) -> io::Result<()> {
    database.commit(&[Write { key: vec![key], value: Some(vec![key; bytes]) }])
}

/// A catalog with every kind of commit, and its files after a crash and after a clean stop.
fn filled() -> (Folder, Contents, [Image; 2]) {
    let folder = Folder::new();
    let mut database = folder.open().unwrap();
    database.set_clock_reading(b"noon").unwrap();
    (1..5).for_each(|key| put(&mut database, key, 8).unwrap());
    database.commit(&[Write { key: vec![2], value: None }]).unwrap();
    let (contents, crashed) = (database.contents().unwrap(), folder.image());
    assert_eq!((contents.entries.len(), contents.clock.as_deref()), (3, Some(&b"noon"[..])));
    drop(database);
    let stopped = folder.image();
    (folder, contents, [crashed, stopped])
}

fn flip(bytes: &mut [u8], bit: usize) {
    bytes[bit / 8] ^= 1 << (bit % 8);
}

/// Some bits of a file's head, where redb has fields without a checksum, and some of what else is
/// in use. `LEVERET_FLIPS` asks for more.
fn bits_to_flip(bytes: &[u8], random: &mut fastrand::Rng) -> Vec<usize> {
    let count = std::env::var("LEVERET_FLIPS").map_or(8, |it| it.parse().unwrap());
    let used = (0..bytes.len()).filter(|&at| bytes[at] != 0).flat_map(|at| at * 8..at * 8 + 8);
    [random.choose_multiple(0..64 * 8, count), random.choose_multiple(used, count)].concat()
}

#[test]
fn a_flipped_bit_in_either_copy_loses_nothing() {
    let ((folder, contents, images), mut random) = (filled(), fastrand::Rng::with_seed(1));
    for (sound, file) in images.iter().flat_map(|image| [(image, 0), (image, 1)]) {
        for bit in bits_to_flip(&sound[file], &mut random) {
            println!("bit {bit} of {}", FILES[file]);
            let mut image = sound.clone();
            flip(&mut image[file], bit);
            folder.restore(&image);
            let copy = folder.read().unwrap();
            assert_eq!(copy.contents, contents);
            // redb's file has bytes that nothing reads, and the log has none.
            assert!(copy.fault.map_or(file == 0, |it| it.file == FILES[file]));
            folder.assert_mends_to(&contents);
        }
    }
}

#[test]
fn flipped_bits_in_both_copies_are_refused_or_harmless() {
    let ((folder, contents, images), mut random) = (filled(), fastrand::Rng::with_seed(2));
    let mut refusals = 0;
    for sound in &images {
        let [in_tables, mut in_log] = sound.each_ref().map(|it| bits_to_flip(it, &mut random));
        random.shuffle(&mut in_log);
        for (first, second) in in_tables.into_iter().zip(in_log) {
            let mut image = sound.clone();
            flip(&mut image[0], first);
            flip(&mut image[1], second);
            folder.restore(&image);
            match folder.open() {
                Ok(mut database) => assert_eq!(database.contents().unwrap(), contents),
                Err(error) => {
                    assert!(error.to_string().contains("from a backup"), "{error}");
                    refusals += 1;
                }
            }
        }
    }
    assert!(refusals > 0);
}

#[test]
fn a_missing_or_cut_off_copy_is_reported_and_mended() {
    let (folder, contents, [_, sound]) = filled();
    for (name, bytes) in FILES.iter().zip(&sound) {
        for length in [None, Some(0), Some(70), Some(bytes.len() / 2), Some(bytes.len() - 1)] {
            folder.restore(&sound);
            match length {
                Some(length) => fs::write(folder.path(name), &bytes[..length]).unwrap(),
                None => fs::remove_file(folder.path(name)).unwrap(),
            }
            assert_eq!(folder.read().unwrap().fault.unwrap().file, *name, "{length:?}");
            folder.assert_mends_to(&contents);
        }
    }
}

#[test]
fn a_crash_within_a_commit_leaves_all_of_it_or_none_and_is_no_damage() {
    let (folder, old, _) = filled();
    let mut database = folder.open().unwrap();
    let [old_tables, old_log] = folder.image();
    put(&mut database, 9, 8).unwrap();
    let ([new_tables, _], new) = (folder.image(), database.contents().unwrap());
    drop(database);
    let [_, new_log] = folder.image();
    let appended = &new_log[old_log.len()..];
    let lengths = [0, 1, 16, appended.len() - 1, appended.len()];
    for (written, zeros) in lengths.into_iter().flat_map(|it| [(it, 0), (it, 100)]) {
        let log = [&old_log, &appended[..written], &vec![0; zeros]].concat();
        let without_tables = if written == appended.len() { &new } else { &old };
        for (tables, expected) in [(&old_tables, without_tables), (&new_tables, &new)] {
            folder.restore(&[tables.clone(), log.clone()]);
            assert!(folder.read().unwrap().fault.is_none());
            folder.assert_mends_to(expected);
        }
        folder.restore(&[b"damaged".into(), log]);
        folder.assert_mends_to(without_tables);
    }
}

#[test]
fn a_commit_that_the_tables_refuse_is_taken_out_of_the_log() {
    let (folder, contents, _) = filled();
    let mut database = folder.open().unwrap();
    let read_only = File::open(folder.path(tables::FILE)).unwrap();
    database.tables = Some(Tables::in_file(read_only.into()));
    assert!(put(&mut database, 9, 8).is_err());
    drop(database);
    folder.assert_mends_to(&contents);
}

#[test]
fn a_catalog_that_cannot_be_mended_is_read_and_takes_changes_once_it_can() {
    let (folder, contents, [_, sound]) = filled();
    for name in FILES {
        folder.restore(&sound);
        fs::remove_file(folder.path(name)).unwrap();
        fs::create_dir(folder.path(DRAFT_FILE)).unwrap();
        let mut database = folder.open().unwrap();
        assert!(put(&mut database, 9, 8).is_err());
        assert_eq!(database.contents().unwrap(), contents);
        fs::remove_dir(folder.path(DRAFT_FILE)).unwrap();
        put(&mut database, 9, 8).unwrap();
        assert!(folder.read().unwrap().fault.is_none());
    }
}

#[test]
fn a_copy_from_another_folder_is_refused_however_new() {
    let ((folder, _, [_, own]), (_, _, [_, other])) = (filled(), filled());
    folder.restore(&[own[0].clone(), other[1].clone()]);
    assert!(folder.read().err().unwrap().to_string().contains("different folders"));
}

#[test]
fn the_log_stays_short_and_damage_to_it_is_found_by_its_rewrite() {
    let folder = Folder::new();
    let mut database = folder.open().unwrap();
    for round in 0..40 {
        put(&mut database, round % 2, 64 << 10).unwrap();
        if round == 20 {
            database.log.as_ref().unwrap().file().set_len(100).unwrap();
        }
        assert!(folder.path(log::FILE).metadata().unwrap().len() < 640 << 10);
    }
    let contents = database.contents().unwrap();
    drop(database);
    assert!(folder.path(DAMAGED_FOLDER).join(log::FILE).exists());
    folder.assert_mends_to(&contents);
}

#[test]
fn the_log_for_a_backup_has_every_commit_even_if_the_file_has_been_damaged() {
    let (folder, expected, _) = filled();
    let mut database = folder.open().unwrap();
    let sound = database.log_bytes().unwrap();
    let mut damaged = sound.clone();
    *damaged.last_mut().unwrap() ^= 1;
    fs::write(folder.path(log::FILE), damaged).unwrap();
    for bytes in [sound, database.log_bytes().unwrap()] {
        let restored = Folder(tempfile::tempdir().unwrap());
        fs::write(restored.path(log::FILE), bytes).unwrap();
        restored.assert_mends_to(&expected);
    }
}
