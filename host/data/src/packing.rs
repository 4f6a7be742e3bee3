//! Sequence packing: puts several examples in one row, as LLaMA-Factory does.

use std::ops::Range;

use fthost_config::Preprocessing;
use fthost_types::{Result, pack};

use crate::encoder::Encoder;
use crate::token_file::{RowEntry, TokenFile, TokenWriter};

/// Splits `rows` into the ranges that are preprocessed together. LLaMA-Factory gives each preprocessing worker a
/// contiguous shard, and takes each shard in batches.
pub(crate) fn batches(rows: Range<u64>, preprocessing: Preprocessing) -> impl Iterator<Item = Range<u64>> {
    let count = rows.end - rows.start;
    let shards = preprocessing.shards.min(count).max(1);
    let batch_rows = preprocessing.batch_rows;
    // The first `count % shards` shards have one row more than the others.
    let shard_start = move |shard: u64| rows.start + count / shards * shard + shard.min(count % shards);
    (0..shards).flat_map(move |shard| {
        let shard_end = shard_start(shard + 1);
        let batch_starts = (shard_start(shard)..shard_end).step_by(batch_rows as usize);
        batch_starts.map(move |start| start..shard_end.min(start + batch_rows))
    })
}

/// Bin-packs whole chats into rows of at most `row_len` tokens.
pub(crate) fn pack_chats(all: &TokenFile, rows: &[RowEntry], row_len: usize, writer: &mut TokenWriter) -> Result<()> {
    for members in pack(rows.iter().map(|row| row.tokens), row_len) {
        for index in members {
            writer.extend_packed(&all.read(rows[index])?)?;
        }
        writer.end_row()?;
    }
    Ok(())
}

/// Concatenates documents and cuts them into full blocks. Returns the number of tokens that are left over at the end.
pub(crate) fn pack_documents(
    all: &TokenFile,
    rows: &[RowEntry],
    encoder: &Encoder,
    writer: &mut TokenWriter,
) -> Result<usize> {
    let block_len = encoder.settings.row_len();
    let mut block = Vec::new();
    for row in rows {
        let mut copied = 0;
        while copied < row.tokens {
            let end = row.tokens.min(copied + block_len - block.len());
            block.extend(all.read(row.slice(copied..end))?.ids);
            copied = end;
            if block.len() == block_len {
                // LLaMA-Factory overwrites a block's first token with BOS, and does not insert one.
                if let Some(bos) = encoder.document_bos() {
                    block[0] = bos;
                }
                writer.push(&encoder.label_document(&std::mem::take(&mut block)))?;
            }
        }
    }
    Ok(block.len())
}
