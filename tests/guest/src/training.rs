//! The requests that call a method of a trainer: `["call", name, method, arguments...]`.

use std::time::Instant;

use fthost_guest::{
    Adamw, Chat, Config, Example, LossReport, Options, Policy, Result, Rollout, Row, SoftExample, Split, TokenScores,
    Trainer, losses,
};
use serde_json::{Value, json};

fn list<T>(items: &Value, each: impl Fn(&Value) -> T) -> Vec<T> {
    items.as_array().unwrap().iter().map(each).collect()
}

/// Reads a number. JSON has no NaN, so null stands for it.
fn float(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

fn floats(values: &Value) -> Vec<f32> {
    list(values, |value| float(value) as f32)
}

fn ids(values: &Value) -> Vec<u32> {
    list(values, |id| id.as_u64().unwrap() as u32)
}

fn example(example: &Value) -> Example {
    Example { tokens: ids(&example["tokens"]), weights: floats(&example["weights"]) }
}

fn pairs(pairs: &Value) -> Vec<[Example; 2]> {
    list(pairs, |pair| [example(&pair[0]), example(&pair[1])])
}

fn soft_example(given: &Value) -> SoftExample {
    SoftExample {
        tokens: ids(&given["tokens"]),
        targets_per_token: float(&given["k"]) as u32,
        targets: ids(&given["targets"]),
        weights: floats(&given["weights"]),
    }
}

fn rollout(given: &Value) -> Rollout {
    Rollout { example: example(given), old_log_probs: floats(&given["old"]), advantages: floats(&given["advantages"]) }
}

fn token_scores_to_json(scores: TokenScores) -> Value {
    json!({ "log_probs": scores.log_probs, "top": scores.top_tokens, "top_log_probs": scores.top_log_probs })
}

fn report_to_json(report: LossReport) -> Value {
    json!({ "loss": report.loss, "metrics": report.metrics.iter().collect::<Value>(), "scores": report.log_probs })
}

fn options(given: &Value) -> Options {
    given
        .as_object()
        .into_iter()
        .flatten()
        .fold(Options::new(), |options, (key, value)| options.set(key, value.clone()))
}

fn row_to_json(row: Row) -> Value {
    let rejected = row.rejected.map(|other| json!({ "tokens": other.tokens, "weights": other.weights }));
    let Example { tokens, weights } = row.example;
    json!({ "tokens": tokens, "weights": weights, "truncated": row.truncated, "columns": row.columns, "rejected": rejected })
}

/// Calls a method of `trainer`, or one of the SDK's losses, and returns the result as JSON.
pub fn call(trainer: &Trainer, method: &str, arguments: &[Value]) -> Result<Value> {
    let at = |index: usize| arguments.get(index).unwrap_or(&Value::Null);
    let text = || at(0).as_str().unwrap();
    let batch = || list(at(0), example);
    Ok(match method {
        "info" => trainer.info().details,
        "reset" => json!(trainer.reset(&Config::parse(&at(0).to_string())?)?),
        "encode" => json!(trainer.encode(text())?),
        "decode" => json!(trainer.decode(&ids(at(0)))?),
        "encode_chat" => row_to_json(trainer.encode_chat(&list(at(0), Value::clone).into_iter().fold(Chat::new(), Chat::message))?),
        "examples" => {
            let split = if text() == "train" { Split::Train } else { Split::Eval };
            let rows = at(1).as_u64().unwrap_or(0)..at(2).as_u64().unwrap_or(u64::MAX);
            trainer.examples(split, rows)?.into_iter().map(row_to_json).collect()
        }
        "log_probs" => json!(trainer.log_probs_with(&batch(), &options(at(1)))?),
        "forward_backward" => json!(trainer.forward_backward_with(&batch(), &options(at(1)))?),
        "optim_step" => json!(trainer.optim_step(Adamw { weight_decay: 0.01, ..Adamw::new(float(at(0))) })?),
        "discard_gradient" => json!(trainer.discard_gradient()),
        "sample" => (trainer.sample(&list(at(0), ids), &options(at(1)))?.into_iter())
            .map(|found| json!({ "tokens": found.tokens, "text": found.text, "log_probs": found.log_probs, "finish": found.finish_reason }))
            .collect(),
        "score_tokens" => {
            let scores = trainer.score_tokens(&list(at(0), ids), &options(at(1)))?;
            scores.into_iter().map(token_scores_to_json).collect()
        }
        "score_targets" => json!(trainer.score_targets(&list(at(0), soft_example), &options(at(1)))?),
        "forward_backward_targets" => {
            json!(trainer.forward_backward_targets(&list(at(0), soft_example), &options(at(1)))?)
        }
        "rewards" => json!(trainer.rewards(&list(at(0), ids), &options(at(1)))?),
        "host_dpo" if at(2).is_null() => report_to_json(trainer.dpo(&pairs(at(0)), &options(at(1)))?),
        "host_dpo" => {
            let reference = list(at(2), |pair| [float(&pair[0]), float(&pair[1])]);
            report_to_json(trainer.dpo_against(&pairs(at(0)), &reference, &options(at(1)))?)
        }
        "host_policy_gradient" => report_to_json(trainer.policy_gradient(&list(at(0), rollout), &options(at(1)))?),
        "snapshot" => json!(trainer.snapshot(text())?),
        "drop_snapshot" => json!(trainer.drop_snapshot(text())?),
        "log" => json!(trainer.log_json(at(0))?),
        "save" => json!(trainer.save(text())?),
        "load" => json!(trainer.load(text())?),

        "cross_entropy" => json!(losses::cross_entropy(trainer, &batch())?),
        "dpo" => {
            let pairs = pairs(at(0));
            let found = losses::dpo(trainer, &pairs, &losses::margins(trainer, &pairs, Policy::Base)?, float(at(1)))?;
            json!({ "loss": found.loss, "accuracy": found.accuracy })
        }
        "policy_gradient" => json!(losses::clipped_policy_gradient(trainer, &batch(), &list(at(1), floats), &list(at(2), float), 0.2)?),
        "tokens_per_second" => json!(own_loop(trainer, float(at(0)) as u64, float(at(1)) as u64)?),
        other => panic!("told to {other}"),
    })
}

/// Trains on the dataset in file order, and returns the tokens per second. The first step is not timed, just as it is
/// not in a run's report.
fn own_loop(trainer: &Trainer, steps: u64, rows: u64) -> Result<f64> {
    let mut started = Instant::now();
    let mut tokens = 0;
    for step in 0..steps {
        let batch: Vec<_> = trainer
            .examples(Split::Train, step * rows..(step + 1) * rows)?
            .into_iter()
            .map(|row| row.example)
            .collect();
        trainer.log([("loss", losses::cross_entropy(trainer, &batch)?)])?;
        trainer.optim_step(Adamw::new(1e-4))?;
        match step {
            0 => started = Instant::now(),
            _ => tokens += batch.iter().map(|example| example.tokens.len()).sum::<usize>(),
        }
    }
    Ok(tokens as f64 / started.elapsed().as_secs_f64())
}
