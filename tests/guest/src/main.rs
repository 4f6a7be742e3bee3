//! The guest that the end-to-end tests drive. Each line of its input, and each argument that begins with `[`, is a
//! request: a JSON list of a verb and its arguments. The guest answers each request with one line of JSON.

mod training;

use std::collections::HashMap;
use std::hint::black_box;
use std::io::Write;
use std::time::Duration;
use std::{fs, io};

use fthost_guest::{Config, Error, Report, Run, Trainer, budget, plan, run_exp, wait_any};
use serde_json::{Value, json};

fn main() {
    let mut runs = HashMap::new();
    let mut trainers = HashMap::new();
    for line in
        std::env::args().filter(|argument| argument.starts_with('[')).chain(io::stdin().lines().map(Result::unwrap))
    {
        let request: Value = serde_json::from_str(&line).unwrap();
        println!("{}", handle_request(&request, &mut runs, &mut trainers).unwrap_or_else(|error| describe(&error)));
    }
}

/// Carries out one request. `runs` and `trainers` hold the open handles, under the names that the test gave them.
fn handle_request(
    request: &Value,
    runs: &mut HashMap<String, Run>,
    trainers: &mut HashMap<String, Trainer>,
) -> Result<Value, Error> {
    let text = |at: usize| request[at].as_str().unwrap();
    let config = || Config::parse(&request[1].to_string());
    Ok(match text(0) {
        "run_exp" => checked_details(run_exp(&config()?)?),
        "plan" => plan(&config()?)?.details,
        "budget" => {
            let usage = budget();
            json!({ "limit": usage.limit_bytes, "held": usage.held_bytes, "peak": usage.peak_bytes, "details": usage.details })
        }
        "start" => json!(runs.insert(text(2).to_owned(), Run::start(&config()?)?).is_none()),
        "next_log" => json!(runs[text(1)].next_log().map(|entry| entry.details)),
        "stop" => json!(runs[text(1)].stop()),
        "wait" => checked_details(runs[text(1)].wait()?),
        "drop" => json!(runs.remove(text(1)).is_some() || trainers.remove(text(1)).is_some()),
        "wait_any" => json!(wait_any((1..request.as_array().unwrap().len()).map(|at| &runs[text(at)]))),
        "open" => json!(trainers.insert(text(2).to_owned(), Trainer::open(&config()?)?).is_none()),
        "call" => training::call(&trainers[text(1)], text(2), &request.as_array().unwrap()[3..])?,

        "read" => json!(fs::read_to_string(text(1))?),
        "write" => json!(fs::write(text(1), "from the guest")?),
        "rename" => json!(fs::rename(text(1), text(2))?),
        "hard_link" => json!(fs::hard_link(text(1), text(2))?),
        #[expect(deprecated, reason = "its replacement is not stable on WASI")]
        "symlink" => json!(fs::soft_link(text(1), text(2))?),
        "connect" => json!(std::net::TcpStream::connect(text(1)).map(drop)?),
        "surroundings" => {
            json!({ "args": std::env::args().collect::<Vec<_>>(), "variables": std::env::vars().count() })
        }

        "print" => json!(println!("{}", text(1))),
        "sleep" => json!(std::thread::sleep(Duration::from_secs_f64(request[1].as_f64().unwrap_or(1e6)))),
        "flood" => loop {
            println!("{}", "flood ".repeat(1000));
        },
        "fill" => fill(request[1] == true),
        "nest" => loop {
            // No path is long, but each round puts all the earlier folders one level deeper.
            fs::create_dir_all("saves/top").and_then(|()| fs::create_dir("saves/new"))?;
            fs::rename("saves/top", "saves/new/top").and_then(|()| fs::rename("saves/new", "saves/top"))?;
        },
        "spin" => loop {
            black_box(());
        },
        "hoard" => loop {
            black_box(vec![1_u8; 1 << 20].leak());
        },
        "exit" => fthost_guest::exit(request[1].as_u64().unwrap() as u8),
        other => panic!("told to {other}"),
    })
}

/// Writes files of 1 MiB until the guest is stopped. If `unlinked` is set, each file is kept open but is in no folder.
fn fill(unlinked: bool) -> ! {
    for name in 0.. {
        let path = format!("saves/{name}");
        let mut file = fs::File::create(&path).unwrap();
        if unlinked {
            fs::remove_file(path).unwrap();
        }
        file.write_all(&vec![1; 1 << 20]).unwrap();
        std::mem::forget(file);
        std::thread::sleep(Duration::from_millis(5));
    }
    unreachable!()
}

/// Checks that the report's details agree with its fields, and returns the details.
fn checked_details(report: Report) -> Value {
    let fields = json!([report.steps, report.train_loss, report.planned_bytes, report.peak_bytes, report.output_dir]);
    assert_eq!(
        fields,
        json!(["steps", "train_loss", "planned_bytes", "peak_bytes", "output_dir"].map(|key| &report.details[key]))
    );
    report.details
}

/// Turns an error into the JSON that the tests assert on.
fn describe(error: &Error) -> Value {
    let (code, needed) = match error {
        Error::Invalid(_) => ("invalid", None),
        Error::OverBudget(shortfall) => ("over-budget", Some(shortfall.needed_bytes)),
        Error::Denied(_) => ("denied", None),
        Error::Cancelled(_) => ("cancelled", None),
        _ => ("failed", None),
    };
    json!({ "error": { "code": code, "reason": error.reason(), "message": error.to_string(), "index": error.index(), "needed_bytes": needed } })
}
