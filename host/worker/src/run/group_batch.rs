//! The batches of the preference stages, in which each row of the data is a group of two sequences.

use std::ops::Range;

use fthost_data::{RowEntry, TokenFile};
use fthost_types::Result;

use super::context::RunContext;
use super::data_loader::TokenBatch;

/// A pass over the evaluation rows takes about this many micro-batches on each rank at a time. It can be stopped
/// between two such batches.
const MICRO_BATCHES_PER_BATCH: usize = 4;
/// Such a batch has no more rows than this, however short they are.
const MAX_BATCH_ROWS: usize = 1024;

pub struct GroupBatch<'a> {
    file: &'a TokenFile,
    pub groups: Vec<RowEntry>,
}

impl<'a> GroupBatch<'a> {
    pub fn new(file: &'a TokenFile, indices: &[u64]) -> Result<Self> {
        Ok(Self { file, groups: indices.iter().map(|index| file.row(*index)).collect::<Result<_>>()? })
    }

    /// Takes a batch off the start of the rows that `remain` of an evaluation, unless none does.
    pub fn take(run: RunContext, file: &'a TokenFile, remain: &mut Range<u64>) -> Result<Option<Self>> {
        let world_size = run.settings.train.world_size as usize;
        let enough_tokens = MICRO_BATCHES_PER_BATCH * world_size * run.plan.strategy.micro_batch_tokens;
        let mut groups = Vec::new();
        let mut tokens = 0;
        while tokens < enough_tokens
            && groups.len() < MAX_BATCH_ROWS
            && let Some(index) = remain.next()
        {
            let group = file.row(index)?;
            tokens += group.tokens;
            groups.push(group);
        }
        Ok((!groups.is_empty()).then_some(Self { file, groups }))
    }

    /// Returns both sequences of the first group, then those of the second, and so on.
    pub fn sequences(&self) -> TokenBatch<'a> {
        TokenBatch::of_sequences(self.file, self.groups.iter().flat_map(|group| group.sequences()).collect())
    }
}

/// Calls `visit` with each batch of these evaluation `rows`. Every rank returns false if any was asked to stop
/// meanwhile.
pub fn visit_batches<'a>(
    run: RunContext,
    file: &'a TokenFile,
    mut rows: Range<u64>,
    mut visit: impl FnMut(&GroupBatch<'a>) -> Result<()>,
) -> Result<bool> {
    while let Some(batch) = GroupBatch::take(run, file, &mut rows)? {
        if run.worker.group.all_gather(run.worker.link.stop_requested())?.contains(&true) {
            return Ok(false);
        }
        visit(&batch)?;
    }
    Ok(true)
}
