//! Puts several examples in one row, as LLaMA-Factory does.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use fthost_config::Packing;
use fthost_types::{RankInfo, Result, pack};

use crate::token_file::TokenWriter;
use crate::{Encoder, Row, TokenFile};

/// The runs of `rows` that are packed together.
pub(crate) fn batches(rows: Range<u64>, packing: Option<Packing>) -> impl Iterator<Item = Range<u64>> {
    let count = rows.end - rows.start;
    let (shards, len) = packing.map_or((1, 1), |packing| (packing.shards.min(count).max(1), packing.batch_rows));
    let start = move |shard: u64| rows.start + count / shards * shard + shard.min(count % shards);
    (0..shards).flat_map(move |shard| {
        let end = start(shard + 1);
        (start(shard)..end).step_by(len as usize).map(move |first| first..end.min(first + len))
    })
}

pub(crate) fn write_packs(all: &TokenFile, rows: &[Row], row_len: usize, writer: &mut TokenWriter) -> Result<()> {
    for members in pack(rows.iter().map(|row| row.tokens), row_len) {
        members.into_iter().try_for_each(|index| writer.extend(&all.read(rows[index])?, true))?;
        writer.end_row()?;
    }
    Ok(())
}

/// Joins documents and cuts them into whole blocks. Returns the count of tokens that are left over.
pub(crate) fn write_blocks(
    all: &TokenFile,
    rows: &[Row],
    encoder: &Encoder,
    writer: &mut TokenWriter,
) -> Result<usize> {
    let len = encoder.settings.row_len();
    let mut block = Vec::new();
    for row in rows {
        let mut done = 0;
        while done < row.tokens {
            let end = row.tokens.min(done + len - block.len());
            block.extend(all.read(row.part(done..end))?.ids);
            done = end;
            if block.len() == len {
                block[0] = encoder.document_bos().unwrap_or(block[0]);
                writer.push(&encoder.label_document(&std::mem::take(&mut block)))?;
            }
        }
    }
    Ok(block.len())
}

/// The lengths of a worker's own rows, with none for the others'. The longest row goes to the worker with the fewest
/// tokens, again and again.
pub fn deal(lens: impl IntoIterator<Item = usize>, rank_info: RankInfo) -> Vec<Option<usize>> {
    let mut lens: Vec<_> = lens.into_iter().map(Some).collect();
    let mut rows: Vec<_> = (0..lens.len()).collect();
    rows.sort_by_key(|row| Reverse(lens[*row]));
    let mut loads: BinaryHeap<_> = (0..rank_info.world_size).map(|rank| Reverse((0, rank))).collect();
    for row in rows {
        if let Some(Reverse((tokens, rank))) = loads.peek_mut().as_deref_mut() {
            *tokens += lens[row].unwrap_or(0);
            lens[row].take_if(|_| *rank != rank_info.rank);
        }
    }
    lens
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_dealt_by_their_tokens_and_each_to_one_worker() {
        let hand = |rank| deal([10, 500, 0, 200, 290], RankInfo { rank, world_size: 2 });
        assert_eq!(hand(0), [None, Some(500), Some(0), None, None]);
        assert_eq!(hand(1), [Some(10), None, None, Some(200), Some(290)]);
    }
}
