//! One dataset: its files, and the content of each of its rows.

use std::ops::ControlFlow;

use fthost_config::DataSettings;
use fthost_files::Folder;
use fthost_types::{Reason, Result};
use rand_mt::Mt;

use crate::Encoder;
use crate::example::Losses;
use crate::formats::{Format, ReadingCost};
use crate::record::Record;
use crate::shape::{Content, Shape};
use crate::spool::Spool;
use crate::table::Table;
use crate::tally::Tally;

type Visit<'a> = &'a mut dyn FnMut(u64, &str) -> Result<ControlFlow<()>>;

pub struct Source {
    pub name: String,
    folder: Folder,
    files: Vec<String>,
    pub shape: Shape,
    /// Whether its entry gave `shape`, so that it holds for any row that it suits.
    is_given: bool,
    /// Whether a row may yet suggest another.
    is_open: bool,
    num_samples: Option<u64>,
}

/// Up to `most`, as NumPy's legacy generator draws it.
fn draw(random: &mut Mt, most: u64) -> u64 {
    let mask = u64::MAX.checked_shr(most.leading_zeros()).unwrap_or(0);
    let mut draws = std::iter::repeat_with(|| u64::from(random.next_u32()) & mask);
    if most == 0 { 0 } else { draws.find(|found| *found <= most).unwrap_or(0) }
}

impl Source {
    pub fn new(
        name: String,
        (folder, files): (Folder, Vec<String>),
        shape: Option<Shape>,
        is_open: bool,
        num_samples: Option<u64>,
    ) -> Result<Self> {
        let folder = folder.with_pointer_reason(Reason::BadDataset);
        files.iter().try_for_each(|file| folder.open(file).map(drop))?;
        let is_given = shape.is_some();
        let shape = shape.unwrap_or_else(|| Shape::usual(false));
        Ok(Self { name, folder, files, shape, is_given, is_open, num_samples })
    }

    fn format(file: &str) -> Format {
        Format::of(file).unwrap_or(Format::Arrow)
    }

    /// The cost of the file that takes the most memory to read.
    pub fn reading_cost(&self) -> ReadingCost {
        let cost = |file: &String| Some(Self::format(file).reading_cost(&self.folder.open(file).ok()?));
        self.files.iter().filter_map(cost).max().unwrap_or_default()
    }

    fn each_in_files(&self, settings: &DataSettings, visit: Visit) -> Result<()> {
        for file in &self.files {
            let input = self.folder.open(file)?;
            let is_known = &|name: &str| self.shape.knows(name);
            if Self::format(file).for_each(input, settings, is_known, visit)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// The rows that LLaMA-Factory draws: all in a random order, and then repeats.
    fn each_sampled(&self, settings: &DataSettings, count: u64, random: &mut Mt, visit: Visit) -> Result<()> {
        let mut spool = Spool::new()?;
        let mut rows = Table::new()?;
        self.each_in_files(settings, &mut |number, text| {
            spool.push(text).and_then(|[start, len]| rows.push([start, len, number])).map(ControlFlow::Continue)
        })?;
        let len = rows.len();
        let mut order = Table::new()?;
        (0..len).try_for_each(|row| order.push([row]))?;
        (1..len).rev().try_for_each(|last| order.swap(last, draw(random, last)))?;
        (len..count).take_while(|_| len > 0).try_for_each(|_| order.push([draw(random, len - 1)]))?;
        for place in 0..count.min(order.len()) {
            let [start, len, number] = rows.get(order.get(place)?[0])?;
            let visited = visit(number, &spool.get([start, len])?);
            if visited.map_err(|error| error.at(format_args!("{}, row {number}", self.name)))?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Gives `keep` each row's text, and its content unless it is dropped. `keep` says what the row lost.
    pub fn read(
        &mut self,
        settings: &DataSettings,
        encoder: &Encoder,
        random: &mut Mt,
        mut keep: impl FnMut(&str, Option<Content>) -> Result<Losses>,
    ) -> Result<Tally> {
        let mut shape = self.shape.clone();
        let mut is_open = self.is_open;
        let mut tally = Tally::default();
        let row_kind = settings.row_kind();
        let visit = &mut |number, text: &str| {
            let record = Record::parse(text)?;
            if record.members().all(|(_, value)| value == "null") {
                return Ok(ControlFlow::Continue(()));
            } else if is_open && self.is_given && shape.suits(&record, row_kind) {
                is_open = false;
            } else if is_open && let Some(found) = Shape::recognise(&record, row_kind) {
                shape = Shape { tags: shape.tags.clone(), ..found };
                is_open = false;
            }
            tally.look_at(&record, &shape, row_kind);
            let content = shape.read(&record, row_kind)?.and_then(|content| match &content {
                Content::Chat(chat, _) => encoder.refusal(chat).map_or(Ok(content), Err),
                Content::Document(_) => Ok(content),
            });
            match content {
                Ok(content) => tally.keep(keep(text, Some(content))?),
                Err(dropped) => keep(text, None).map(|_| tally.drop_row(number, dropped))?,
            }
            Ok(if settings.max_samples == Some(tally.rows()) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            })
        };
        match self.num_samples {
            Some(count) => self.each_sampled(settings, count, random, visit),
            None => self.each_in_files(settings, visit),
        }?;
        self.shape = shape;
        Ok(tally)
    }
}
