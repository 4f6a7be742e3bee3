//! GRPO: the model answers each question several times, and learns from the answers that beat the others.
//! The first argument is the seed.

use fthost_guest::{Adamw, Chat, Completion, Config, Example, Options, Result, Trainer, losses};

const STEPS: usize = 12;
const QUESTIONS_PER_STEP: usize = 4;
/// The number of answers that are sampled for each question.
const GROUP_SIZE: usize = 8;
const HELD_OUT: usize = 24;
const LEARNING_RATE: f64 = 5e-4;
const CLIP: f64 = 0.2;

/// The two numbers that the model is asked to add.
type Question = (u32, u32);

/// Gives 0.5 if the answer's last number is the right sum, and 0.5 if the answer stops before the token limit.
fn reward((a, b): Question, answer: &Completion) -> f64 {
    let last = answer.text.rsplit(|letter: char| !letter.is_ascii_digit()).find_map(|digits| digits.parse().ok());
    0.5 * f64::from(last == Some(a + b)) + 0.5 * f64::from(answer.finish_reason == "stop")
}

fn main() -> Result {
    let seed = std::env::args().nth(1).map_or(1, |seed| seed.parse().expect("the seed is a whole number"));
    let trainer = Trainer::open(&Config::from_file("train.yaml")?.seed(seed))?;
    let mut questions: Vec<Question> = (1..10).flat_map(|a| (1..10).map(move |b| (a, b))).collect();
    fastrand::Rng::with_seed(seed.into()).shuffle(&mut questions);
    let (held_out, train) = questions.split_at(HELD_OUT);

    println!("before: held-out reward {:.3}", mean(&sample_rollouts(&trainer, held_out)?.rewards));
    for questions in train.chunks(QUESTIONS_PER_STEP).cycle().take(STEPS) {
        let Rollouts { examples, log_probs, rewards } = sample_rollouts(&trainer, questions)?;
        let advantages: Vec<_> = rewards.chunks(GROUP_SIZE).flat_map(standardized).collect();
        losses::clipped_policy_gradient(&trainer, &examples, &log_probs, &advantages, CLIP)?;
        trainer.optim_step(Adamw::new(LEARNING_RATE))?;
        trainer.log([("reward", mean(&rewards))])?;
    }
    println!("after: held-out reward {:.3}", mean(&sample_rollouts(&trainer, held_out)?.rewards));
    trainer.save("saves/grpo")
}

/// Sampled answers, with their log-probabilities at the time of sampling and their rewards.
#[derive(Default)]
struct Rollouts {
    examples: Vec<Example>,
    log_probs: Vec<Vec<f32>>,
    rewards: Vec<f64>,
}

/// Samples a group of answers to each question.
fn sample_rollouts(trainer: &Trainer, questions: &[Question]) -> Result<Rollouts> {
    let mut prompts = Vec::new();
    let mut rollouts = Rollouts::default();
    for (a, b) in questions {
        let prompt = trainer.encode_chat(&Chat::new().user(&format!("What is {a} + {b}?")))?.example.tokens;
        prompts.extend(vec![prompt; GROUP_SIZE]);
    }
    for (index, answer) in trainer.sample(&prompts, &Options::new().max_new_tokens(12))?.into_iter().enumerate() {
        rollouts.rewards.push(reward(questions[index / GROUP_SIZE], &answer));
        rollouts.examples.push(Example::new(&prompts[index], &answer.tokens));
        rollouts.log_probs.push(answer.log_probs);
    }
    Ok(rollouts)
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Turns one group's rewards into advantages, with a mean of zero and a standard deviation of one.
fn standardized(rewards: &[f64]) -> Vec<f64> {
    let centred: Vec<_> = rewards.iter().map(|reward| reward - mean(rewards)).collect();
    let deviation = mean(&centred.iter().map(|value| value * value).collect::<Vec<_>>()).sqrt();
    centred.iter().map(|value| value / (deviation + 1e-6)).collect()
}
