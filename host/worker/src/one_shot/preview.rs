//! `fthost data`: shows rows as they will be trained, and how long they are.

use fthost_data::{Datasets, Encoder, Example, GroupKind, RowEntry};
use fthost_protocol::{Event, LengthHistogram, ShownRow};
use fthost_types::Result;

use crate::link::Outbox;

const HISTOGRAM_BINS: usize = 8;
/// transformers gives this label to a token that is not trained.
const IGNORE_INDEX: i64 = -100;

/// Sends the first `count` training rows, in file order.
pub fn send_rows(outbox: &Outbox, data: &Datasets, encoder: &Encoder, count: u64, as_text: bool) -> Result<()> {
    for row in data.in_file_order().take(count.try_into().unwrap_or(usize::MAX)) {
        let row = row?;
        let mut sequences = Vec::new();
        for sequence in row.sequences() {
            let example = data.train.read(sequence)?;
            sequences.push(if as_text { decode(&example, encoder)? } else { with_ids(example) });
        }
        let first = sequences.remove(0);
        let shown = match (row.group_kind(), sequences.pop().map(Box::new)) {
            (Some(GroupKind::Pair), Some(rejected)) => ShownRow::Pair { chosen: first.into(), rejected },
            (Some(kind), Some(mismatched)) => {
                ShownRow::Feedback { reply: first.into(), is_desirable: kind == GroupKind::Desirable, mismatched }
            }
            _ => first,
        };
        outbox.event(Event::Row(shown));
    }
    Ok(())
}

fn with_ids(example: Example) -> ShownRow {
    let labels = example.labels.iter().map(|label| label.map_or(IGNORE_INDEX, i64::from)).collect();
    ShownRow::Ids { input_ids: example.ids, labels }
}

/// Splits the row wherever training starts or stops, and decodes each stretch.
fn decode(example: &Example, encoder: &Encoder) -> Result<ShownRow> {
    let mut stretches = Vec::new();
    let mut start = 0;
    for labels in example.labels.chunk_by(|a, b| a.is_some() == b.is_some()) {
        let end = start + labels.len();
        let text = encoder.tokenizer().decode_after(&example.ids[..start], &example.ids[start..end])?;
        stretches.push((text, labels[0].is_some()));
        start = end;
    }
    Ok(ShownRow::Text { tokens: start, stretches })
}

/// Yields the length of each sequence of a row that is trained, which KTO's mismatched one is not.
fn trained_lengths(row: RowEntry) -> impl Iterator<Item = usize> {
    let count = if row.group_kind() == Some(GroupKind::Pair) { 2 } else { 1 };
    row.sequences().take(count).map(|sequence| sequence.tokens)
}

/// A pair counts as one row, with the length of its longer side.
pub fn length_histogram(Datasets { train, eval, .. }: &Datasets, cutoff_len: usize) -> Result<LengthHistogram> {
    let mut longest = 1;
    let mut tokens = 0;
    for index in 0..train.rows() {
        for length in trained_lengths(train.row(index)?) {
            longest = longest.max(length);
            tokens += length as u64;
        }
    }
    let width = longest.div_ceil(HISTOGRAM_BINS);
    let mut bands: Vec<_> = (1..=longest.div_ceil(width)).map(|bin| ((bin * width).min(cutoff_len), 0)).collect();
    for index in 0..train.rows() {
        let length = trained_lengths(train.row(index)?).max().unwrap_or(0);
        let (_, rows) = &mut bands[length.saturating_sub(1) / width];
        *rows += 1;
    }
    Ok(LengthHistogram { rows: train.rows(), tokens, trained: train.totals.trained, held_out: eval.rows(), bands })
}
