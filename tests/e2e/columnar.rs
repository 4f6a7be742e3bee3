//! Parquet and Arrow files stay inside the plan, however they were written.

mod property;
mod tables;

use std::iter::repeat_n;
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{
    ArrayRef, BinaryArray, DictionaryArray, Int32Array, Int64Array, ListArray, NullArray, RecordBatch, StringArray,
    TimestampSecondArray,
};
use arrow_buffer::OffsetBuffer;
use arrow_ipc::CompressionType;
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::WriterProperties;
use rand_mt::Mt;
use serde_json::json;

use self::tables::{Ipc, Strings, arrow, json_field, large_pages, lists, parquet, table};
use crate::budget::bytes;
use crate::train::losses;
use crate::workdir::{Answer, Workdir, config};

const MIB: usize = 1 << 20;

/// Saves a dataset, and trains on it.
fn train(work: &Workdir, name: &str, contents: impl AsRef<[u8]>, keys: &str) -> Answer {
    work.write("train.yaml", config(json!({ "dataset": name, "max_steps": 1 })).to_string());
    work.write(name, contents);
    work.train(keys)
}

/// What a run that succeeded reported.
#[derive(Debug)]
struct Run {
    losses: Vec<f64>,
    peak: u64,
    planned: u64,
}

impl Run {
    #[track_caller]
    fn of(work: &Workdir, name: &str, contents: impl AsRef<[u8]>, keys: &str) -> Self {
        let report = train(work, name, contents, keys).ok();
        Self { losses: losses(&report), peak: bytes(&report, "peak_bytes"), planned: bytes(&report, "planned_bytes") }
    }

    /// A run on one short row of JSON, whose plan has nothing for its dataset.
    fn baseline(work: &Workdir, keys: &str) -> Self {
        Self::of(work, "short.json", r#"{"instruction": "Go.", "output": "Gone."}"#, keys)
    }
}

/// A text that differs from the others at its start.
fn text_of_len(index: usize, len: usize) -> String {
    let mut text = format!("{index} otters sleep here. ").repeat(len / 20 + 1);
    text.truncate(len);
    text
}

/// Repeats the row of [`Run::baseline`] once for each value of `notes`, a column that is not trained on.
fn rows_with(notes: ArrayRef) -> RecordBatch {
    let repeated = |text| Strings::Plain.array(repeat_n(text, notes.len()));
    table([("instruction", repeated("Go.")), ("output", repeated("Gone.")), ("notes", notes)])
}

/// Returns 1,000 rows of 60 KB, followed by `short_rows` short ones.
fn long_rows_first(strings: Strings, short_rows: usize) -> RecordBatch {
    let length = |index| if index < 1000 { 60_000 } else { 10 };
    let notes: Vec<_> = (0..1000 + short_rows).map(|index| text_of_len(index, length(index))).collect();
    rows_with(strings.array(notes.iter().map(String::as_str)))
}

#[test]
fn long_rows_before_many_short_ones_train_inside_the_plan() {
    let work = Workdir::new();
    let contents = parquet(&[long_rows_first(Strings::Plain, 20_000)], large_pages());
    let run = Run::of(&work, "rows.parquet", contents, "");
    assert!(run.peak <= run.planned, "{run:?}");
    assert!(run.planned <= Run::baseline(&work, "").planned + 60 * MIB as u64, "{run:?}");
}

#[test]
fn a_large_dictionary_trains_inside_the_plan_or_is_refused_by_name() {
    let work = Workdir::new();
    let contents = arrow(&[long_rows_first(Strings::Dictionary, 100)], Ipc::File, Some(CompressionType::ZSTD));
    let too_little = format!("--memory {}", Run::baseline(&work, "").planned);
    let parts = ["Reading rows.arrow takes 58 MiB of the plan", ".jsonl"];
    let error = train(&work, "rows.arrow", &contents, &too_little).fails(3, "over-budget", &parts);
    work.ask(&format!("data train.yaml {too_little}")).fails(3, "over-budget", &parts);

    let run = Run::of(&work, "rows.arrow", &contents, &format!("--memory {}", error["needed_bytes"]));
    assert!(run.peak <= run.planned, "{run:?}");
}

#[test]
fn a_batch_that_was_freed_does_not_count_against_a_larger_one() {
    // Left to itself, glibc's allocator would keep the second batch in its heap while it maps the third.
    let batch = |rows| rows_with(Strings::Plain.array(repeat_n(text_of_len(0, MIB).as_str(), rows)));
    let contents = arrow(&[31, 30, 33].map(batch), Ipc::Stream, None);
    let run = Run::of(&Workdir::new(), "rows.arrow", contents, "max_samples=62");
    assert!(run.peak <= run.planned, "{run:?}");
}

#[test]
fn many_row_groups_add_nothing_to_the_plan() {
    let work = Workdir::new();
    let rows = rows_with(Arc::new(Int64Array::from_iter_values(0..20_000)));
    let contents = parquet(&[rows], WriterProperties::builder().set_max_row_group_row_count(Some(1)));
    let run = Run::of(&work, "rows.parquet", contents, "");
    assert!(run.peak <= run.planned && run.planned == Run::baseline(&work, "").planned, "{run:?}");
}

#[test]
fn a_large_row_group_of_ordinary_pages_adds_nothing_to_the_plan() {
    let work = Workdir::new();
    let notes: Vec<_> = (0..1000).map(|index| text_of_len(index, 20_000)).collect();
    let rows = rows_with(Strings::Plain.array(notes.iter().map(String::as_str)));
    let properties = WriterProperties::builder().set_write_batch_size(16).set_compression(Compression::SNAPPY);
    let run = Run::of(&work, "rows.parquet", parquet(&[rows], properties), "");
    assert!(run.peak <= run.planned && run.planned == Run::baseline(&work, "").planned, "{run:?}");
}

#[test]
fn a_row_that_is_far_larger_than_its_file_is_refused_with_its_number() {
    // The second row's list repeats one text of 1 MiB 150 times.
    let entry = Arc::new(StringArray::from(vec![text_of_len(0, MIB)]));
    let repeats = Arc::new(DictionaryArray::<Int32Type>::new(Int32Array::from(vec![0; 151]), entry));
    let repeats = [rows_with(lists(repeats, [1, 150], false))];
    let prefixes = large_pages().set_dictionary_enabled(false).set_encoding(Encoding::DELTA_BYTE_ARRAY);
    let zeros = [rows_with(lists(Arc::new(Int64Array::from(vec![0; 2_000_001])), [1, 2_000_000], false))];
    let nulls = [rows_with(lists(Arc::new(NullArray::new(1 << 30)), [1, (1 << 30) - 1], false))];
    // JSON spells this character in six bytes.
    let controls = "\u{1}".repeat(4 * MIB - 100);
    let escapes = [rows_with(Strings::Plain.array(["", &controls]))];

    let too_long = "row 2: is longer than the limit of 4 MiB";
    let work = Workdir::new();
    for (name, contents, cause) in [
        ("dictionary.arrow", arrow(&repeats, Ipc::Stream, None), too_long),
        ("dictionary.parquet", parquet(&repeats, large_pages()), too_long),
        ("prefixes.parquet", parquet(&repeats, prefixes), too_long),
        ("zeros.parquet", parquet(&zeros, large_pages()), "row 2: has lists that take more than the limit of 12 MiB"),
        ("nulls.arrow", arrow(&nulls, Ipc::Stream, None), too_long),
        ("escapes.arrow", arrow(&escapes, Ipc::File, None), too_long),
        ("escapes.csv", format!("instruction,output\nGo.,{controls}").into_bytes(), too_long),
        ("escapes.txt", format!("\n{controls}").into_bytes(), too_long),
    ] {
        train(&work, name, contents, "").fails(2, "invalid", &[name, cause]);
    }
}

#[test]
fn the_longest_rows_of_each_format_stay_in_the_plan() {
    let text = "Otters say \"hi\", and sleep. ".repeat(4 * MIB / 31);
    let quoted = format!("\"{}\"\n", text.replace('"', "\"\""));
    let documents = [table([("text", Strings::Plain.array([text.as_str()]))])];
    let work = Workdir::new();
    for (name, contents) in [
        ("rows.txt", text.clone().into_bytes()),
        ("rows.csv", format!("text\n{quoted}").into_bytes()),
        ("rows.parquet", parquet(&documents, large_pages().set_dictionary_enabled(false))),
    ] {
        let run = Run::of(&work, name, contents, "stage=pt packing=false");
        assert!(run.peak <= run.planned, "{name}: {run:?}");
    }
}

#[test]
fn a_file_with_a_damaged_byte_is_read_or_refused_by_name() {
    let rows = [rows_with(lists(Strings::Dictionary.array(["a", "b", "a"]), [2, 0, 1], false))];
    let work = Workdir::new();
    let mut random = Mt::new(9);
    for (name, whole) in [
        ("rows.parquet", parquet(&rows, large_pages().set_compression(Compression::SNAPPY))),
        ("rows.arrow", arrow(&rows, Ipc::File, Some(CompressionType::ZSTD))),
    ] {
        work.write("train.yaml", config(json!({ "dataset": name })).to_string());
        let mut refused = 0;
        for _ in 0..30 {
            let mut contents = whole.clone();
            contents[random.next_u32() as usize % whole.len()] ^= 0x7f;
            work.write(name, contents);
            let answer = work.ask("data train.yaml");
            if answer.code != 0 {
                answer.fails(2, "invalid", &[name]);
                refused += 1;
            }
        }
        assert!(refused >= 5, "{name}: {refused}");
    }
}

#[test]
fn columns_of_other_types_give_the_losses_of_json() {
    let work = Workdir::new();
    let expected = Run::baseline(&work, "").losses;
    let dated = rows_with(Arc::new(TimestampSecondArray::from(vec![0]).with_timezone("Europe/Berlin")));

    // A dictionary's entry can be null where its key is not.
    let null_entry = DictionaryArray::<Int32Type>::new(Int32Array::from(vec![0]), Arc::new(NullArray::new(1)));
    let null_entry = rows_with(Arc::new(null_entry));

    let messages = json!([{ "role": "user", "content": "Go." }, { "role": "assistant", "content": "Gone." }]);
    let messages: Vec<_> = messages.as_array().unwrap().iter().map(ToString::to_string).collect();
    let messages = Strings::Plain.array(messages.iter().map(String::as_str));
    let item = Arc::new(json_field("item", &messages));
    let messages = ListArray::new(item, OffsetBuffer::from_lengths([2]), messages, None);
    let as_json = [table([("messages", Arc::new(messages))])];

    for (name, contents) in [
        ("dated.parquet", parquet(&[dated], large_pages())),
        ("null.arrow", arrow(&[null_entry], Ipc::Stream, None)),
        ("json.parquet", parquet(&as_json, large_pages())),
        ("json.arrow", arrow(&as_json, Ipc::File, None)),
    ] {
        assert_eq!(Run::of(&work, name, contents, "").losses, expected, "{name}");
    }

    let latin = Arc::new(BinaryArray::from_vec(vec![b"caf\xe9"]));
    let latin = table([("instruction", Strings::Plain.array(["Go."])), ("output", latin)]);
    let cause = "row 1: \"output\" has bytes that are not UTF-8";
    train(&work, "latin.parquet", parquet(&[latin], large_pages()), "").fails(2, "invalid", &[cause]);
}
