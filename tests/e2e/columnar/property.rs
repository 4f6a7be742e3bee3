//! A property test of the memory plan, over seeded random rows of skewed sizes, saved in every encoding.

use arrow_array::RecordBatch;
use arrow_ipc::CompressionType;
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::WriterVersion;
use rand_mt::Mt;
use serde_json::json;

use super::tables::{Ipc, Strings, arrow, large_pages, lists, parquet, structs, table};
use super::{Run, text_of_len};
use crate::workdir::Workdir;

const ROWS: usize = 48;
/// The total size of a file's long rows. It is more than a plan has to spare, so a bound that missed them would fail.
const LONG_BYTES: usize = 36 << 20;

/// A row whose `notes` are decoded but not trained on, so that they can be long and the test still quick.
struct Row {
    prompt: String,
    reply: String,
    notes: String,
}

fn below(random: &mut Mt, end: usize) -> usize {
    random.next_u32() as usize % end
}

/// Short rows around one burst of long ones. Some long rows repeat the one before, or begin as it does.
fn skewed_rows(random: &mut Mt) -> Vec<Row> {
    let long_rows = 16 + below(random, 16);
    let first_long = below(random, ROWS - long_rows);
    let mut rows: Vec<Row> = Vec::new();
    for index in 0..ROWS {
        let is_long = (first_long..first_long + long_rows).contains(&index);
        let notes = match (is_long, rows.last(), below(random, 8)) {
            (false, ..) => text_of_len(index, below(random, 40)),
            (true, Some(last), 0) => last.notes.clone(),
            (true, Some(last), 1) => format!("{} and more", last.notes),
            (true, ..) => text_of_len(index, LONG_BYTES / long_rows),
        };
        rows.push(Row { prompt: format!("Say \"{}\".", below(random, 5)), reply: format!("é {index}"), notes });
    }
    rows
}

/// Lays the rows out as three columns, or as one column of lists of messages.
fn to_table(rows: &[Row], strings: Strings, is_nested: bool) -> RecordBatch {
    if !is_nested {
        return table([
            ("instruction", strings.array(rows.iter().map(|row| row.prompt.as_str()))),
            ("output", strings.array(rows.iter().map(|row| row.reply.as_str()))),
            ("notes", strings.array(rows.iter().map(|row| row.notes.as_str()))),
        ]);
    }
    let messages = structs([
        ("role", strings.array(rows.iter().flat_map(|_| ["user", "assistant"]))),
        ("content", strings.array(rows.iter().flat_map(|row| [row.prompt.as_str(), &row.reply]))),
    ]);
    let notes = structs([("text", strings.array(rows.iter().flat_map(|row| ["", &row.notes])))]);
    let pairs = || rows.iter().map(|_| 2);
    let is_large = matches!(strings, Strings::Large);
    table([("messages", lists(messages, pairs(), is_large)), ("notes", lists(notes, pairs(), is_large))])
}

/// Trains on every row of the file. It must give the losses of the same rows as JSON, and stay in its plan.
/// Returns whether it took more memory than the plan for JSON has.
fn check(rows: &[Row], name: &str, contents: Vec<u8>, case: &str) -> bool {
    let work = Workdir::new();
    let clean: Vec<_> = rows.iter().map(|row| json!({ "instruction": row.prompt, "output": row.reply })).collect();
    let all_rows = format!("per_device_train_batch_size={} max_steps=2", ROWS / 2);
    let expected = Run::of(&work, "rows.json", json!(clean).to_string(), &all_rows);
    let run = Run::of(&work, name, contents, &all_rows);
    assert_eq!(run.losses, expected.losses, "{case}");
    assert!(run.peak <= run.planned, "{case}: {run:?}");
    // The costliest encodings hold a page, its compressed form, and two copies of a value that may fill it.
    assert!(run.planned <= expected.planned + 5 * LONG_BYTES as u64, "{case}: {run:?}");
    run.peak > expected.planned
}

#[test]
fn no_parquet_file_passes_its_plan() {
    let compressions = [
        Compression::UNCOMPRESSED,
        Compression::SNAPPY,
        Compression::GZIP(parquet::basic::GzipLevel::try_new(1).unwrap()),
        Compression::BROTLI(Default::default()),
        Compression::LZ4,
        Compression::LZ4_RAW,
        Compression::ZSTD(Default::default()),
    ];
    // `None` stands for a dictionary.
    let encodings =
        [None, Some(Encoding::PLAIN), Some(Encoding::DELTA_LENGTH_BYTE_ARRAY), Some(Encoding::DELTA_BYTE_ARRAY)];
    let mut past_usual_plan = 0;
    // Each encoding is written both flat and nested. Each compression and each type of string comes at least once.
    for seed in 0..2 * encodings.len() {
        let mut random = Mt::new(seed as u32);
        let encoding = encodings[seed / 2];
        let is_nested = seed % 2 == 1;
        let compression = compressions[seed % compressions.len()];
        let strings = Strings::ALL[seed % Strings::ALL.len()];
        let version = if seed % 3 == 0 { WriterVersion::PARQUET_2_0 } else { WriterVersion::PARQUET_1_0 };
        let page_rows = [ROWS, ROWS, 9][below(&mut random, 3)];
        let mut properties = large_pages()
            .set_compression(compression)
            .set_writer_version(version)
            .set_write_batch_size(page_rows)
            .set_data_page_row_count_limit(page_rows)
            .set_max_row_group_row_count(Some(ROWS - below(&mut random, 8)));
        if let Some(encoding) = encoding {
            properties = properties.set_dictionary_enabled(false).set_encoding(encoding);
        }
        let rows = skewed_rows(&mut random);
        let contents = parquet(&[to_table(&rows, strings, is_nested)], properties);
        let case = format!("seed {seed}: {encoding:?}, {compression}, {version:?}, {strings:?}, nested: {is_nested}");
        past_usual_plan += u32::from(check(&rows, "rows.parquet", contents, &case));
    }
    assert!(past_usual_plan >= 3, "only {past_usual_plan} files were large enough to need their bound");
}

#[test]
fn no_arrow_file_passes_its_plan() {
    let compressions = [None, Some(CompressionType::LZ4_FRAME), Some(CompressionType::ZSTD)];
    let cases = [
        (Strings::Plain, Ipc::Stream),
        (Strings::Large, Ipc::File),
        (Strings::View, Ipc::Stream),
        (Strings::Binary, Ipc::File),
        (Strings::RunEnds, Ipc::Stream),
        (Strings::Dictionary, Ipc::File),
        (Strings::Dictionary, Ipc::Stream),
        (Strings::Dictionary, Ipc::DeltaStream),
    ];
    let mut past_usual_plan = 0;
    for (seed, (strings, format)) in cases.into_iter().enumerate() {
        let mut random = Mt::new(100 + seed as u32);
        let compression = compressions[seed % compressions.len()];
        let is_nested = seed % 2 == 1;
        let rows = skewed_rows(&mut random);
        let split = ROWS / 2 + below(&mut random, ROWS / 2);
        // The second batch is cut from a table of all the rows, so its dictionaries extend those of the first.
        let first = to_table(&rows[..split], strings, is_nested);
        let second = to_table(&rows, strings, is_nested).slice(split, ROWS - split);
        let contents = arrow(&[first, second], format, compression);
        let case = format!("seed {seed}: {format:?}, {compression:?}, {strings:?}, nested: {is_nested}");
        past_usual_plan += u32::from(check(&rows, "rows.arrow", contents, &case));
    }
    assert!(past_usual_plan >= 3, "only {past_usual_plan} files were large enough to need their bound");
}
