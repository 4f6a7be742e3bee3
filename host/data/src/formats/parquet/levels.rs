//! Walks the values of a data page without decoding them. The parquet crate keeps its own decoders of levels private.

use bytes::{Buf, Bytes};
use parquet::basic::Encoding;
use parquet::column::page::Page;
use parquet::schema::types::ColumnDescriptor;

/// The three sections of a data page.
pub struct Sections {
    /// A repetition level of zero marks the first value of a row.
    pub repetition: Levels,
    /// A definition level below the column's highest marks a null or an empty list.
    pub definition: Levels,
    pub values: Bytes,
}

impl Sections {
    /// Returns `None` for a dictionary page, and for a page that is shorter than it says.
    pub fn of(page: &Page, column: &ColumnDescriptor) -> Option<Self> {
        let mut rest = page.buffer().clone();
        let repetition_width = bit_width(column.max_rep_level());
        let definition_width = bit_width(column.max_def_level());
        let (repetition, definition) = match *page {
            Page::DataPage { num_values, rep_level_encoding, def_level_encoding, .. } => (
                Levels::take_v1(&mut rest, repetition_width, rep_level_encoding, num_values)?,
                Levels::take_v1(&mut rest, definition_width, def_level_encoding, num_values)?,
            ),
            Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => (
                Levels::new(take(&mut rest, rep_levels_byte_len as usize)?, repetition_width),
                Levels::new(take(&mut rest, def_levels_byte_len as usize)?, definition_width),
            ),
            Page::DictionaryPage { .. } => return None,
        };
        Some(Self { repetition, definition, values: rest })
    }
}

fn bit_width(max_level: i16) -> usize {
    (i16::BITS - max_level.leading_zeros()) as usize
}

fn take(bytes: &mut Bytes, len: usize) -> Option<Bytes> {
    (len <= bytes.len()).then(|| bytes.split_to(len))
}

/// Levels in Parquet's hybrid of run-length encoding and bit packing. The last run may end in padding.
pub struct Levels {
    /// The runs after the current one.
    rest: Bytes,
    bit_width: usize,
    run: Run,
    left_in_run: usize,
}

enum Run {
    Repeated(u16),
    Packed { bits: Bytes, next_bit: usize },
}

impl Levels {
    fn new(runs: Bytes, bit_width: usize) -> Self {
        Self { rest: runs, bit_width, run: Run::Repeated(0), left_in_run: 0 }
    }

    /// Takes levels from the front of a page of version 1.
    fn take_v1(page: &mut Bytes, bit_width: usize, encoding: Encoding, count: u32) -> Option<Self> {
        if encoding == Encoding::RLE {
            let len = page.try_get_u32_le().ok()?;
            return Some(Self::new(take(page, len as usize)?, bit_width));
        }
        // The only other encoding is the deprecated one, which is a single packed run with no header.
        let bits = take(page, (count as usize * bit_width).div_ceil(8))?;
        Some(Self {
            rest: Bytes::new(),
            bit_width,
            run: Run::Packed { bits, next_bit: 0 },
            left_in_run: count as usize,
        })
    }

    fn start_run(&mut self) -> Option<()> {
        let header = prost::encoding::decode_varint(&mut self.rest).ok()?;
        let count = usize::try_from(header >> 1).ok()?;
        if header & 1 == 0 {
            let level = self.rest.try_get_uint_le(self.bit_width.div_ceil(8)).ok()?;
            self.run = Run::Repeated(level as u16);
            self.left_in_run = count;
        } else {
            // A packed run counts groups of eight levels. Some writers leave out the padding of the last group.
            let len = count.saturating_mul(self.bit_width).min(self.rest.len());
            self.run = Run::Packed { bits: self.rest.split_to(len), next_bit: 0 };
            self.left_in_run = count.saturating_mul(8);
        }
        Some(())
    }
}

impl Iterator for Levels {
    type Item = u16;

    fn next(&mut self) -> Option<u16> {
        while self.left_in_run == 0 {
            self.start_run()?;
        }
        self.left_in_run -= 1;
        match &mut self.run {
            Run::Repeated(level) => Some(*level),
            Run::Packed { bits, next_bit } => {
                let mut level = 0;
                for place in 0..self.bit_width {
                    let bit = bits.get(*next_bit / 8)? >> (*next_bit % 8) & 1;
                    level |= u16::from(bit) << place;
                    *next_bit += 1;
                }
                Some(level)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_and_packed_runs_are_decoded() {
        // The level 5 is repeated 130 times. The format's own example of bit packing follows it.
        let runs = Bytes::from_static(&[0x84, 0x02, 5, 0x03, 0b1000_1000, 0b1100_0110, 0b1111_1010]);
        let expected: Vec<u16> = std::iter::repeat_n(5, 130).chain(0..8).collect();
        assert_eq!(Levels::new(runs, 3).collect::<Vec<_>>(), expected);
    }
}
