//! `fthost data`: shows rows as they will be trained, and how long they are.

use fthost_data::{Datasets, Encoder, Example};
use fthost_protocol::{Event, LengthHistogram, ShownRow};
use fthost_types::Result;

use crate::link::Outbox;

const HISTOGRAM_BINS: usize = 8;
/// transformers gives this label to a token that is not trained.
const IGNORE_INDEX: i64 = -100;

/// Sends the first `count` training rows, in file order.
pub fn send_rows(outbox: &Outbox, data: &Datasets, encoder: &Encoder, count: u64, as_text: bool) -> Result<()> {
    for row in data.in_file_order().take(count.try_into().unwrap_or(usize::MAX)) {
        let example = data.train.read(row?)?;
        let shown = if as_text {
            decode(&example, encoder)?
        } else {
            let labels = example.labels.iter().map(|label| label.map_or(IGNORE_INDEX, i64::from)).collect();
            ShownRow::Ids { input_ids: example.ids, labels }
        };
        outbox.event(Event::Row(shown));
    }
    Ok(())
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

pub fn length_histogram(Datasets { train, eval, .. }: &Datasets, cutoff_len: usize) -> Result<LengthHistogram> {
    let mut longest = 1;
    for index in 0..train.rows() {
        longest = longest.max(train.row(index)?.tokens);
    }
    let width = longest.div_ceil(HISTOGRAM_BINS);
    let mut bands: Vec<_> = (1..=longest.div_ceil(width)).map(|bin| ((bin * width).min(cutoff_len), 0)).collect();
    for index in 0..train.rows() {
        let (_, rows) = &mut bands[train.row(index)?.tokens.saturating_sub(1) / width];
        *rows += 1;
    }
    Ok(LengthHistogram {
        rows: train.rows(),
        tokens: train.totals.tokens,
        trained: train.totals.trained,
        held_out: eval.rows(),
        bands,
    })
}
