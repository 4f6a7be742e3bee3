//! One dataset: streams the rows of its files, samples them for `num_samples`, and drops those that cannot be trained
//! on.

use std::ops::ControlFlow;

use fthost_config::{ColumnRole, DataSettings, RowKind};
use fthost_files::Folder;
use fthost_types::{Reason, Result};
use rand_mt::Mt;

use crate::column_mapping::{ColumnMapping, RowContent, RowResult};
use crate::disk_strings::{DiskStrings, Span};
use crate::disk_vec::DiskVec;
use crate::encoder::Encoder;
use crate::formats::{Format, ReadingCost, RowVisitor};
use crate::record::{Record, is_same_name};
use crate::stats::{DatasetStats, RowStats};

/// Says how much a dataset's entry in `dataset_info.json` has settled about its columns.
#[derive(Clone, Copy, PartialEq)]
pub enum ColumnChoice {
    /// The mapping is final, because the entry lists its columns or an earlier row has decided them.
    Fixed,
    /// The entry lists no columns. Its defaults hold if the row has them, and otherwise the row's names decide.
    PreferDefaults,
    /// There is no entry, so the first row with familiar column names decides.
    Detect,
}

/// Says for whom the rows are read.
#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    Run,
    /// A run reads chats that it only predicts, and so they need no reply.
    Prediction,
    /// A guest has a loss of its own, so in stage sft it also gets the pairs of a dataset that has no chats.
    Guest,
}

impl ColumnChoice {
    /// Fixes `mapping` if it is still open and `record` has columns that decide it.
    fn decide(&mut self, mapping: &mut ColumnMapping, record: &Record, settings: &DataSettings, reader: Reader) {
        if *self == Self::Fixed {
            return;
        }
        let row_kind = settings.row_kind();
        let familiar = if *self == Self::PreferDefaults && mapping.matches(record, row_kind) {
            Some(mapping.clone())
        } else {
            let takes_pairs = reader == Reader::Guest && row_kind == RowKind::Chat;
            let pairs = || ColumnMapping::detect(record, RowKind::Pair).filter(|_| takes_pairs);
            ColumnMapping::detect(record, row_kind).or_else(pairs)
        };
        // Among several datasets, `dataset_columns` may be meant for only some.
        let is_lacking = |(role, name): (&ColumnRole, &String)| !role.is_optional() && !record.has(name);
        let is_for_others =
            settings.names_several_datasets && familiar.is_some() && settings.columns.iter().any(is_lacking);
        let decided = if settings.columns.is_empty() {
            familiar.or_else(|| ColumnMapping::detect_prompt_alone(record).filter(|_| reader == Reader::Prediction))
        } else if is_for_others {
            familiar
        } else {
            Some(ColumnMapping::named(&settings.columns, record, row_kind))
        };
        if let Some(decided) = decided {
            *mapping = ColumnMapping { tags: mapping.tags.clone(), ..decided };
            if reader == Reader::Prediction {
                mapping.take_plain_messages_as_prompt(record);
            }
            *self = Self::Fixed;
        }
    }
}

pub struct Source {
    pub name: String,
    folder: Folder,
    files: Vec<String>,
    /// Unless the entry lists its columns, this is final only after [`read`](Self::read).
    pub mapping: ColumnMapping,
    column_choice: ColumnChoice,
    num_samples: Option<u64>,
}

/// Draws a number from 0 to `max`, both included, as NumPy's legacy generator does.
fn random_interval(rng: &mut Mt, max: u64) -> u64 {
    if max == 0 {
        return 0;
    }
    let mask = u64::MAX >> max.leading_zeros();
    loop {
        let drawn = u64::from(rng.next_u32()) & mask;
        if drawn <= max {
            return drawn;
        }
    }
}

/// Returns the row indices that LLaMA-Factory draws for `num_samples`: all rows in a random order, and then as many
/// random repeats as it takes to reach that number.
fn sample_order(rows: u64, num_samples: u64, rng: &mut Mt) -> Result<DiskVec<1>> {
    let mut order = DiskVec::identity(rows)?;
    for last in (1..rows).rev() {
        order.swap(last, random_interval(rng, last))?;
    }
    while rows > 0 && order.len() < num_samples {
        order.push([random_interval(rng, rows - 1)])?;
    }
    Ok(order)
}

/// Only `save_to_disk` can list a file with an unknown extension, and it writes Arrow.
fn format_of(file: &str) -> Format {
    Format::of(file).unwrap_or(Format::Arrow)
}

/// Reads a row's content, or says why the row is dropped: its columns, or messages that the template cannot write.
fn content_of(
    record: &Record,
    mapping: &ColumnMapping,
    settings: &DataSettings,
    encoder: &Encoder,
) -> RowResult<RowContent> {
    let content = mapping.read(record, settings)?;
    for chat in content.iter().flat_map(RowContent::chats) {
        if let Some(reason) = encoder.drop_reason(chat) {
            return Ok(Err(reason));
        }
        encoder.check_media_placeholders(chat.messages())?;
    }
    Ok(content)
}

impl Source {
    /// Checks that every file can be opened, so that a missing one is reported before any row is read.
    pub fn new(
        name: String,
        folder: Folder,
        files: Vec<String>,
        mapping: ColumnMapping,
        column_choice: ColumnChoice,
        num_samples: Option<u64>,
    ) -> Result<Self> {
        let folder = folder.with_pointer_reason(Reason::BadDataset);
        for file in &files {
            folder.open(file)?;
        }
        Ok(Self { name, folder, files, mapping, column_choice, num_samples })
    }

    /// Returns the cost of the file that takes the most memory to read.
    pub fn reading_cost(&self) -> ReadingCost {
        let cost = |file: &String| Some(format_of(file).reading_cost(&self.folder.open(file).ok()?));
        self.files.iter().filter_map(cost).max().unwrap_or_default()
    }

    fn visit_in_file_order(&self, settings: &DataSettings, visit: RowVisitor) -> Result<()> {
        let is_known_column = &|name: &str| {
            self.mapping.is_known_column(name) || settings.columns.values().any(|named| is_same_name(named, name))
        };
        for file in &self.files {
            let input = self.folder.open(file)?;
            if format_of(file).for_each(input, settings, is_known_column, visit)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    pub(crate) fn has_num_samples(&self) -> bool {
        self.num_samples.is_some()
    }

    /// Copies every row to disk, and then visits those that [`sample_order`] draws.
    fn visit_sampled(&self, settings: &DataSettings, num_samples: u64, rng: &mut Mt, visit: RowVisitor) -> Result<()> {
        let mut texts = DiskStrings::new()?;
        let mut rows = DiskVec::new()?;
        self.visit_in_file_order(settings, &mut |number, json| {
            let span = texts.push(json)?;
            rows.push([span.start, span.len, number])?;
            Ok(ControlFlow::Continue(()))
        })?;

        let order = sample_order(rows.len(), num_samples, rng)?;
        for position in 0..num_samples.min(order.len()) {
            let [row] = order.get(position)?;
            let [start, len, number] = rows.get(row)?;
            let visited = visit(number, &texts.get(Span { start, len })?);
            if visited.map_err(|error| error.at(format_args!("{}, row {number}", self.name)))?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Calls `on_row` with each row's JSON and its content, up to `max_samples` rows. A dropped row has no content.
    /// If `on_row` itself drops a row, it must store nothing, and it is called again without the content.
    pub fn read(
        &mut self,
        settings: &DataSettings,
        reader: Reader,
        encoder: &Encoder,
        rng: &mut Mt,
        mut on_row: impl FnMut(&str, Option<RowContent>) -> RowResult<RowStats>,
    ) -> Result<DatasetStats> {
        let mut mapping = self.mapping.clone();
        let mut column_choice = self.column_choice;
        let mut stats = DatasetStats::default();
        let visit = &mut |number, json: &str| {
            let record = Record::parse(json)?;
            let is_empty = record.members().all(|(_, value)| value == "null");
            if is_empty {
                return Ok(ControlFlow::Continue(()));
            }
            column_choice.decide(&mut mapping, &record, settings, reader);
            mapping.has_optional_reply = reader == Reader::Prediction;
            stats.check_columns(&record, &mapping, settings, reader);
            let kept = match content_of(&record, &mapping, settings, encoder)? {
                Ok(content) => {
                    if reader == Reader::Prediction {
                        stats.check_reply(&content);
                    }
                    on_row(json, Some(content))?
                }
                Err(reason) => Err(reason),
            };
            match kept {
                Ok(row) => stats.count_kept(row),
                Err(reason) => {
                    // A row without content has no reason left to be dropped for.
                    _ = on_row(json, None)?;
                    stats.count_dropped(number, reason);
                }
            }
            if settings.max_samples == Some(stats.rows()) {
                return Ok(ControlFlow::Break(()));
            }
            Ok(ControlFlow::Continue(()))
        };
        match self.num_samples {
            Some(num_samples) => self.visit_sampled(settings, num_samples, rng, visit)?,
            None => self.visit_in_file_order(settings, visit)?,
        }
        self.mapping = mapping;
        Ok(stats)
    }
}
