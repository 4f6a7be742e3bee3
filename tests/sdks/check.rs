//! Tests the Rust SDK's scores, losses and snapshots from inside a guest, in a copy of tests/reference/llama. Its last
//! line is `ok`. The end-to-end tests cover the SDK's other calls through tests/guest.

use std::f64::consts::LN_2;
use std::fs;

use fthost_guest::{
    Adamw, Config, Error, Example, Options, Policy, Result, Rollout, SoftExample, Split, Trainer, Value, budget, json,
    losses, run_exp,
};

fn read_json(path: &str) -> Value {
    serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

/// Returns a number that PyTorch computed, by its JSON pointer.
fn expected(pointer: &str) -> f64 {
    read_json("expected.json").pointer(pointer).unwrap().as_f64().unwrap()
}

fn example(row: &Value) -> Example {
    let labels = row["labels"].as_array().unwrap();
    let weights = labels.iter().map(|label| f32::from(*label != -100)).collect();
    Example { tokens: serde_json::from_value(row["input_ids"].clone()).unwrap(), weights }
}

fn batch() -> Vec<Example> {
    read_json("batch.json").as_array().unwrap().iter().map(example).collect()
}

fn pairs() -> Vec<[Example; 2]> {
    let sides = |pair: &Value| [example(&pair["chosen"]), example(&pair["rejected"])];
    read_json("expected.json")["dpo"]["pairs"].as_array().unwrap().iter().map(sides).collect()
}

fn greedy_prompt() -> Vec<u32> {
    serde_json::from_value(read_json("expected.json")["greedy"]["prompt_ids"].take()).unwrap()
}

fn config() -> Config {
    Config::from_file("train.yaml").unwrap().output_dir("saves/rust").overwrite_output_dir(true)
}

/// Returns the config of a new adapter, whose dropout the config decides.
fn with_dropout(dropout: f64) -> Config {
    config().adapter_name_or_path(Value::Null).set("lora_dropout", dropout)
}

/// Returns the norm of the pending gradient, and clears it.
fn pending_norm(trainer: &Trainer) -> f64 {
    trainer.optim_step(Adamw::new(0.0)).unwrap()
}

#[track_caller]
fn near(found: impl Into<f64>, wanted: impl Into<f64>, tolerance: f64) {
    let found = found.into();
    let wanted = wanted.into();
    assert!((found - wanted).abs() <= tolerance, "{found} is not {wanted} ± {tolerance}");
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err();
    assert!(matches!(error, Error::Invalid(_)) && error.to_string().contains(words), "{error}");
}

fn the_top_k_agrees_with_log_probs() -> Result {
    let trainer = Trainer::open(&config())?;
    let tokens = batch().remove(0).tokens;
    let sequences = [tokens.clone()];
    let scores = trainer.score_tokens(&sequences, &Options::new().top_k(3))?.remove(0);
    let plain = trainer.log_probs(&[Example::new(&tokens[..1], &tokens[1..])])?.remove(0);
    assert_eq!((scores.top_k, scores.log_probs.len()), (3, tokens.len()));
    scores.log_probs.iter().zip(plain).for_each(|(found, wanted)| near(*found, wanted, 1e-5));

    let top: Vec<_> = scores.top(5).collect();
    assert!(top.len() == 3 && top.is_sorted_by(|a, b| a.1 > b.1));
    for (id, log_prob) in &top {
        near(*log_prob, trainer.log_probs(&[Example::new(&tokens[..5], &[*id])])?[0][5], 1e-5);
    }
    let greedy = Options::new().temperature(0.0).max_new_tokens(1);
    assert_eq!(trainer.sample(&[tokens[..5].to_vec()], &greedy)?[0].tokens, [top[0].0]);
    assert_eq!(scores.top(tokens.len()).count(), 0);

    let without_top = trainer.score_tokens(&sequences, &Options::new())?.remove(0);
    refused(SoftExample::from_teacher(&batch()[0], &without_top), "top_k");
    refused(SoftExample::from_teacher(&Example::new(&[1], &[2]), &scores), "another length");
    Ok(())
}

fn soft_targets_match_pytorch() -> Result {
    let trainer = Trainer::open(&config())?;
    // Each token is its own target twice, so the loss is plain cross-entropy.
    let twice = |example: &Example| SoftExample {
        tokens: example.tokens.clone(),
        targets_per_token: 2,
        targets: example.tokens.iter().flat_map(|id| [*id, *id]).collect(),
        weights: example.weights.iter().flat_map(|weight| [*weight, 3.0 * weight]).collect(),
    };
    let soft: Vec<_> = batch().iter().map(twice).collect();
    near(losses::soft_cross_entropy(&trainer, &soft)?, expected("/lora/loss"), 1e-5);
    near(pending_norm(&trainer), expected("/lora/grad_norm"), 1e-4);
    Ok(())
}

fn a_teacher_gives_a_student_its_targets() -> Result {
    let trainer = Trainer::open(&config())?;
    let example = batch().remove(0).scaled(2.0);
    let base = Options::new().policy(Policy::Base);
    let teacher = trainer.score_tokens(std::slice::from_ref(&example.tokens), &base.clone().top_k(4))?.remove(0);
    let soft = [SoftExample::from_teacher(&example, &teacher)?];
    for (weights, weight) in soft[0].weights.chunks(4).zip(&example.weights) {
        near(weights.iter().sum::<f32>(), *weight, 1e-6);
    }
    let last = soft[0].weights.len() - 1;
    let odds = (teacher.top_log_probs[last] - teacher.top_log_probs[last - 1]).exp();
    near(soft[0].weights[last] / soft[0].weights[last - 1], odds, 1e-5);

    assert_eq!(trainer.score_targets(&soft, &base)?[0][4..8], [0.0; 4]);
    let everywhere = trainer.score_targets(&soft, &base.all_positions())?.remove(0);
    assert_eq!(everywhere.len(), teacher.top_log_probs.len());
    everywhere.iter().zip(&teacher.top_log_probs).for_each(|(found, wanted)| near(*found, *wanted, 1e-5));

    let before = losses::soft_cross_entropy(&trainer, &soft)?;
    trainer.optim_step(Adamw::new(1e-3))?;
    assert!(losses::soft_cross_entropy(&trainer, &soft)? < before);
    Ok(())
}

fn the_hosts_dpo_matches_pytorch() -> Result {
    let trainer = Trainer::open(&config())?;
    let pairs = pairs();
    let loss = expected("/dpo/loss");
    let report = trainer.dpo(&pairs, &Options::new().reference(Policy::Base))?;
    near(report.loss, loss, 1e-5);
    near(pending_norm(&trainer), expected("/dpo/grad_norm"), 1e-4);
    near(pairs[1][0].score(&report.log_probs[2]), expected("/dpo/policy_log_probs/1/0"), 1e-3);
    assert_eq!(report.metrics.get("rewards/accuracies"), Some(0.0));

    let reference = losses::pair_log_probs(&trainer, &pairs, &Options::new().policy(Policy::Base))?;
    let quiet = Options::new().forward_only();
    near(trainer.dpo_against(&pairs, &reference, &quiet.clone().sum_loss())?.loss, 2.0 * loss, 1e-4);
    refused(trainer.dpo_against(&pairs, &[], &quiet), "each pair");

    // Against the policy itself every margin is zero, which gives each loss a known value.
    let loss_of = |options: Options| trainer.dpo(&pairs, &options.forward_only()).unwrap().loss;
    near(loss_of(Options::new().pref_loss("hinge")), 1, 1e-4);
    near(loss_of(Options::new().pref_loss("ipo").pref_beta(0.25)), 4, 1e-4);
    near(loss_of(Options::new().pref_loss("simpo").pref_beta(1e-9).simpo_gamma(2.0)), 2f64.exp().ln_1p(), 1e-4);
    assert!(loss_of(Options::new().pref_ftx(1.0)) > LN_2 + 1.0);
    assert!(loss_of(Options::new().reference(Policy::Base).dpo_label_smoothing(0.4)) < loss - 0.1);
    assert_eq!(pending_norm(&trainer), 0.0);
    Ok(())
}

fn the_hosts_policy_gradient_clips_each_side() -> Result {
    let trainer = Trainer::open(&config())?;
    let prompts = [greedy_prompt()];
    let completion = trainer.sample(&prompts, &Options::new().max_new_tokens(8).seed(1))?.remove(0);
    losses::cross_entropy(&trainer, &[Example::new(&prompts[0], &completion.tokens)])?;
    let norm = pending_norm(&trainer);

    let options = Options::new().clip_low(0.1).clip_high(0.3);
    for (ratio, advantage, loss, slope) in [(1.0, 2.0, -2.0, 2.0), (2.0, 1.0, -1.3, 0.0), (0.5, -1.0, 0.9, 0.0)] {
        let mut rollout = Rollout::new(&prompts[0], &completion, advantage);
        rollout.old_log_probs.iter_mut().for_each(|old| *old -= f32::ln(ratio));
        let report = trainer.policy_gradient(&[rollout], &options)?;
        near(report.loss, loss, 1e-3);
        near(report.metrics.get("mean_ratio").unwrap(), ratio, 1e-3);
        near(pending_norm(&trainer) / norm, slope, 1e-3);
    }
    Ok(())
}

fn one_pass_equals_two() -> Result {
    let mut results = Vec::new();
    // The second dropout is too small to drop anything, but it makes the SDK's losses take two passes.
    for dropout in [0.0, 1e-12] {
        let trainer = Trainer::open(&with_dropout(dropout))?;
        assert_eq!(trainer.info().details["dropout"] == 0.0, dropout == 0.0);
        let weighted: Vec<_> =
            pairs().iter().map(|[chosen, rejected]| [chosen.scaled(0.5), rejected.clone()]).collect();
        let dpo = losses::dpo(&trainer, &weighted, &[-100.0, 100.0], 0.02)?;
        let dpo_norm = pending_norm(&trainer);

        let batch = [batch()[0].scaled(0.5), batch().remove(1)];
        let old_log_probs = |example: &Example| vec![-6.0; example.weights.iter().filter(|w| **w != 0.0).count()];
        let old: Vec<_> = batch.iter().map(old_log_probs).collect();
        let loss = losses::clipped_policy_gradient(&trainer, &batch, &old, &[1.0, -0.5], 0.3)?;
        results.push([dpo.loss, dpo.accuracy, dpo_norm, loss, pending_norm(&trainer)]);
    }
    results[0].iter().zip(results[1]).for_each(|(one, two)| near(one / two, 1, 1e-5));
    Ok(())
}

fn the_sdks_dpo_has_no_dropout_in_its_loss() -> Result {
    let trainer = Trainer::open(&with_dropout(0.5))?;
    losses::cross_entropy(&trainer, &batch())?;
    trainer.optim_step(Adamw::new(1e-2))?;
    let reference = losses::margins(&trainer, &pairs(), Policy::Current)?;
    near(losses::dpo(&trainer, &pairs(), &reference, 0.1)?.loss, LN_2, 1e-9);
    assert!((trainer.dpo(&pairs(), &Options::new().reference(Policy::Current))?.loss - LN_2).abs() > 1e-4);

    // The host refuses a negative beta, which this function takes.
    trainer.reset(&with_dropout(0.0))?;
    let reference = losses::margins(&trainer, &pairs(), Policy::Current)?;
    near(losses::dpo(&trainer, &pairs(), &reference, -0.1)?.loss, LN_2, 1e-9);
    Ok(())
}

fn a_snapshot_stays_frozen() -> Result {
    let trainer = Trainer::open(&config())?;
    let train = || losses::cross_entropy(&trainer, &batch()).and_then(|_| trainer.optim_step(Adamw::new(1e-2)));
    let draw = |options: Options| {
        trainer.sample(&[greedy_prompt()], &options.max_new_tokens(4).seed(1)).unwrap().remove(0).log_probs
    };
    train()?;
    trainer.snapshot("old")?;
    let scores = trainer.log_probs(&batch())?;
    let drawn = draw(Options::new());
    near(trainer.dpo(&pairs(), &Options::new().reference_snapshot("old").forward_only())?.loss, LN_2, 1e-5);
    train()?;

    let old = Options::new().snapshot("old");
    assert!(trainer.log_probs(&batch())? != scores && draw(Options::new()) != drawn);
    assert!(trainer.log_probs_with(&batch(), &old)? == scores && draw(old.clone()) == drawn);
    assert_eq!(trainer.info().snapshots, ["old"]);
    trainer.drop_snapshot("old")?;
    refused(trainer.log_probs_with(&batch(), &old), "old");
    Ok(())
}

fn the_log_takes_texts_and_metrics() -> Result {
    let trainer = Trainer::open(&config())?;
    trainer.log(trainer.dpo(&pairs(), &Options::new())?.metrics.iter())?;
    trainer.log_json(&json!({ "reward": 0.5, "prompt": "Say \"hi\".", "answers": ["hi\n", "你好"] }))?;
    refused(trainer.log([("loss", f64::NAN)]), "loss");
    refused(trainer.log_json(&json!({ "loss": f64::NAN })), "loss");
    let log = fs::read_to_string("saves/rust/trainer_log.jsonl")?;
    let entries: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(entries[0]["logps/chosen"].as_f64().unwrap() < 0.0);
    assert_eq!([&entries[1]["prompt"], &entries[1]["answers"]], [&json!("Say \"hi\"."), &json!(["hi\n", "你好"])]);
    Ok(())
}

/// Writes `rows` as a dataset, and returns a config of `stage` for it.
fn stage_config(stage: &str, rows: Value) -> Result<Config> {
    fs::write(format!("saves/{stage}.json"), rows.to_string())?;
    Ok(with_dropout(0.0).set("stage", stage).dataset_dir("saves").dataset(format!("{stage}.json")))
}

fn kto_rows_have_labels() -> Result {
    let row = |label| json!({ "prompt": "Name a colour.", "completion": "Green.", "label": label });
    let rows = Trainer::open(&stage_config("kto", json!([row(true), row(false)]))?)?.examples(Split::Train, ..)?;
    assert_eq!([rows[0].label, rows[1].label], [Some(true), Some(false)]);
    assert_eq!(Trainer::open(&config())?.examples(Split::Train, ..1)?[0].label, None);
    Ok(())
}

fn a_trained_reward_model_scores_replies() -> Result {
    let pair = json!({ "prompt": "Name a colour.", "chosen": "Green.", "rejected": "Seven." });
    let config = stage_config("rm", json!([pair]))?;
    let report = run_exp(&config.clone().output_dir("saves/rm").set("eval_dataset", "rm.json").set("do_eval", true))?;
    assert_eq!(report.metrics.get("eval_accuracy"), Some(1.0));
    assert_eq!([report.metrics.get("eval_loss"), report.metrics.get("absent")], [report.eval_loss, None]);

    let judge = Trainer::open(&config.adapter_name_or_path("saves/rm").set("do_train", false))?;
    let [chosen, rejected] = judge.examples(Split::Train, ..)?.remove(0).pair().unwrap();
    let rewards = judge.rewards(&[chosen.tokens, rejected.tokens], &Options::new())?;
    near((rewards[1] - rewards[0]).exp().ln_1p(), report.eval_loss.unwrap(), 1e-5);
    Ok(())
}

fn main() -> Result {
    for test in [
        the_top_k_agrees_with_log_probs,
        soft_targets_match_pytorch,
        a_teacher_gives_a_student_its_targets,
        the_hosts_dpo_matches_pytorch,
        the_hosts_policy_gradient_clips_each_side,
        one_pass_equals_two,
        the_sdks_dpo_has_no_dropout_in_its_loss,
        a_snapshot_stays_frozen,
        the_log_takes_texts_and_metrics,
        kto_rows_have_labels,
        a_trained_reward_model_scores_replies,
    ] {
        test()?;
        assert_eq!(budget().held_bytes, 0);
    }
    println!("ok");
    Ok(())
}
