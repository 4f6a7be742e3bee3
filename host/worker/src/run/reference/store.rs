//! Keeps the reference model's log-probability of each sequence on disk, and in checkpoints.
//!
//! A sequence is known by a hash of its tokens and labels. So one that occurs twice is scored once, and the scores of a
//! checkpoint stay right when the run resumes on other data.
//!
//! In a checkpoint, [`SCORES_FILE`] is a [`Header`] followed by a [`Record`] for each sequence, in the order of
//! scoring.

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::fs::FileExt;

use fthost_config::Precision;
use fthost_engine::Row;
use fthost_files::InputFile;
use fthost_types::{Error, Reason, Result};
use twox_hash::XxHash3_64;

pub const SCORES_FILE: &str = "reference_log_probs.bin";

const MAGIC: [u8; 8] = *b"fthostRL";
const FORMAT_VERSION: u64 = 1;

/// The first bytes of the file: [`MAGIC`], and then these fields as little-endian u64 after the format's version.
struct Header {
    /// The width of the activations that the scores were computed with, which is 16 or 32.
    precision_bits: u64,
    records: u64,
    /// The CRC-32C of all the records.
    checksum: u64,
}

/// The hash of a sequence. It is never zero, which marks an empty slot. Checkpoints store it, so it must never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceKey(u64);

impl SequenceKey {
    pub fn of(sequence: &Row) -> Self {
        let mut hash = XxHash3_64::new();
        for (id, label) in sequence.ids.iter().zip(&sequence.labels) {
            hash.write(&id.to_le_bytes());
            hash.write(&label.unwrap_or(u32::MAX).to_le_bytes());
        }
        Self(hash.finish().max(1))
    }
}

/// A sequence's key, and its summed log-probability as an f64. Both are little-endian.
type Record = [[u8; 8]; 2];
const RECORD_BYTES: u64 = size_of::<Record>() as u64;

/// Both files are unlinked, so they cost no memory and vanish with the process.
pub struct ScoreStore {
    /// A hash table of records with linear probing, which is at most half full. The file is sparse.
    table: File,
    slots: u64,
    /// The same records in the order of scoring, as a checkpoint has them.
    journal: File,
    header: Header,
}

impl ScoreStore {
    /// Makes a store with room for `sequences`, besides those of a checkpoint's `saved` file. It leaves out saved
    /// scores of another `precision`, since their rounding would show up as rewards.
    pub fn new(sequences: u64, precision: Precision, saved: Option<&InputFile>) -> Result<Self> {
        let precision_bits = if precision == Precision::Bf16 { 16 } else { 32 };
        let saved_records = saved.map_or(0, |file| file.len / RECORD_BYTES);
        let slots = 2 * (sequences + saved_records) + 1;
        let table = tempfile::tempfile().map_err(scratch_error)?;
        table.set_len(slots * RECORD_BYTES).map_err(scratch_error)?;
        let journal = tempfile::tempfile().map_err(scratch_error)?;
        let mut store = Self { table, slots, journal, header: Header { precision_bits, records: 0, checksum: 0 } };
        if let Some(file) = saved {
            store.restore(file)?;
        }
        Ok(store)
    }

    pub fn get(&self, key: SequenceKey) -> Result<Option<f64>> {
        Ok(self.find(key)?.1)
    }

    /// A sequence that has a score already keeps it.
    pub fn insert(&mut self, key: SequenceKey, score: f64) -> Result<()> {
        let (slot, None) = self.find(key)? else { return Ok(()) };
        let record: Record = [key.0.to_le_bytes(), score.to_le_bytes()];
        let bytes = record.as_flattened();
        self.table.write_all_at(bytes, slot * RECORD_BYTES).map_err(scratch_error)?;
        self.journal.write_all_at(bytes, self.header.records * RECORD_BYTES).map_err(scratch_error)?;
        self.header.records += 1;
        self.header.checksum = crc32c::crc32c_append(self.header.checksum as u32, bytes).into();
        Ok(())
    }

    /// Returns the slot that holds `key` with its score, or else the empty slot where it belongs.
    fn find(&self, key: SequenceKey) -> Result<(u64, Option<f64>)> {
        let first = key.0 % self.slots;
        for slot in (first..self.slots).chain(0..first) {
            let mut record = Record::default();
            self.table.read_exact_at(record.as_flattened_mut(), slot * RECORD_BYTES).map_err(scratch_error)?;
            let [found, score] = record;
            match u64::from_le_bytes(found) {
                0 => return Ok((slot, None)),
                found if found == key.0 => return Ok((slot, Some(f64::from_le_bytes(score)))),
                _ => {}
            }
        }
        Err(Error::failed(Reason::Internal, "the table of reference log-probabilities is full"))
    }

    /// Writes the contents of [`SCORES_FILE`].
    pub fn save(&self, out: &mut dyn Write) -> io::Result<()> {
        let Header { precision_bits, records, checksum } = self.header;
        out.write_all(&MAGIC)?;
        for field in [FORMAT_VERSION, precision_bits, records, checksum] {
            out.write_all(&field.to_le_bytes())?;
        }
        let mut journal = &self.journal;
        journal.rewind()?;
        io::copy(&mut journal, out).map(drop)
    }

    fn restore(&mut self, saved: &InputFile) -> Result<()> {
        let damaged = || {
            let remedy = "delete this file to have the rows scored again, or resume another checkpoint";
            Error::invalid(Reason::BadCheckpoint, format!("{}: is damaged; {remedy}", saved.name))
        };
        let mut reader = BufReader::new(&saved.file);
        let mut next_word = || {
            let mut word = [0; 8];
            match reader.read_exact(&mut word) {
                Ok(()) => Ok(u64::from_le_bytes(word)),
                Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(damaged()),
                Err(cause) => Err(Error::io(&saved.name, &cause)),
            }
        };
        if next_word()?.to_le_bytes() != MAGIC {
            return Err(damaged());
        }
        let version = next_word()?;
        if version > FORMAT_VERSION {
            let message = format!("{}: has format version {version}; upgrade fthost to read it", saved.name);
            return Err(Error::unsupported(message));
        }
        let header = Header { precision_bits: next_word()?, records: next_word()?, checksum: next_word()? };
        if header.precision_bits != self.header.precision_bits {
            return Ok(());
        }
        for _ in 0..header.records {
            let key = SequenceKey(next_word()?);
            self.insert(key, f64::from_bits(next_word()?))?;
        }
        if self.header.checksum == header.checksum { Ok(()) } else { Err(damaged()) }
    }
}

fn scratch_error(cause: io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::io(format_args!("the file of reference log-probabilities in {} (set by TMPDIR)", folder.display()), &cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn as_input(bytes: &[u8]) -> InputFile {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(bytes, 0).unwrap();
        InputFile { file, name: SCORES_FILE.to_owned(), len: bytes.len() as u64 }
    }

    fn saved_bytes(store: &ScoreStore) -> Vec<u8> {
        let mut bytes = Vec::new();
        store.save(&mut bytes).unwrap();
        bytes
    }

    /// The table has seven slots, so these keys all want the last one.
    const KEYS: [SequenceKey; 3] = [SequenceKey(6), SequenceKey(13), SequenceKey(20)];

    fn full_store() -> ScoreStore {
        let mut store = ScoreStore::new(3, Precision::F32, None).unwrap();
        for key in KEYS {
            store.insert(key, -(key.0 as f64)).unwrap();
        }
        store
    }

    #[test]
    fn scores_survive_collisions_and_a_checkpoint_of_the_same_precision() {
        let bytes = saved_bytes(&full_store());
        let restored = ScoreStore::new(0, Precision::F32, Some(&as_input(&bytes))).unwrap();
        for store in [&full_store(), &restored] {
            assert_eq!(KEYS.map(|key| store.get(key).unwrap()), [Some(-6.0), Some(-13.0), Some(-20.0)]);
            assert_eq!(store.get(SequenceKey(27)).unwrap(), None);
        }
        assert_eq!(saved_bytes(&restored), bytes);
        let in_bf16 = ScoreStore::new(0, Precision::Bf16, Some(&as_input(&bytes))).unwrap();
        assert_eq!(in_bf16.get(KEYS[0]).unwrap(), None);
    }

    #[test]
    fn a_damaged_or_later_file_is_refused() {
        let bytes = saved_bytes(&full_store());
        let refusal = |bytes: &[u8]| ScoreStore::new(3, Precision::F32, Some(&as_input(bytes))).err().unwrap().message;
        for len in 0..bytes.len() {
            assert!(refusal(&bytes[..len]).contains("is damaged"), "cut to {len} bytes");
        }
        for (flipped, expected) in [(0, "is damaged"), (9, "upgrade fthost"), (bytes.len() - 1, "is damaged")] {
            let mut changed = bytes.clone();
            changed[flipped] ^= 1;
            assert!(refusal(&changed).contains(expected), "byte {flipped}");
        }
    }

    #[test]
    fn a_key_depends_on_which_tokens_are_labels() {
        let key = |labels: [Option<u32>; 3]| {
            SequenceKey::of(&Row { ids: vec![1, 2, 3], labels: labels.to_vec(), ..Row::default() })
        };
        assert_ne!(key([None, Some(2), Some(3)]), key([None, None, Some(3)]));
    }
}
