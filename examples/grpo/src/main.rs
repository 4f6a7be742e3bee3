//! GRPO: the model answers each question several times, and learns from the answers that beat the others.
//! The first argument is the seed.

use fthost_guest::{Adamw, Chat, Completion, Config, Options, Result, Rollout, Trainer, json};

const STEPS: usize = 12;
const QUESTIONS_PER_STEP: usize = 4;
/// The number of answers that are sampled for each question.
const GROUP_SIZE: usize = 8;
const HELD_OUT: usize = 24;
const LEARNING_RATE: f64 = 5e-4;
const CLIP: f64 = 0.2;

/// The two numbers that the model is asked to add.
type Question = (u32, u32);

fn wording((a, b): Question) -> String {
    format!("What is {a} + {b}?")
}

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

    println!("before: held-out reward {:.3}", mean(&sample_answers(&trainer, held_out)?.rewards));
    for questions in train.chunks(QUESTIONS_PER_STEP).cycle().take(STEPS) {
        let Answers { prompts, completions, rewards } = sample_answers(&trainer, questions)?;
        let advantages = rewards.chunks(GROUP_SIZE).flat_map(standardized);
        let rollouts: Vec<_> = advantages
            .enumerate()
            .map(|(index, advantage)| Rollout::new(&prompts[index], &completions[index], advantage))
            .collect();
        trainer.policy_gradient(&rollouts, &Options::new().clip(CLIP))?;
        trainer.optim_step(Adamw::new(LEARNING_RATE))?;

        // The log keeps the first question's group of answers.
        let texts: Vec<_> = completions[..GROUP_SIZE].iter().map(|completion| &completion.text).collect();
        trainer.log_json(&json!({ "reward": mean(&rewards), "question": wording(questions[0]), "answers": texts }))?;
    }
    println!("after: held-out reward {:.3}", mean(&sample_answers(&trainer, held_out)?.rewards));
    trainer.save("saves/grpo")
}

/// Sampled answers, each with its prompt and its reward.
struct Answers {
    prompts: Vec<Vec<u32>>,
    completions: Vec<Completion>,
    rewards: Vec<f64>,
}

/// Samples a group of answers to each question.
fn sample_answers(trainer: &Trainer, questions: &[Question]) -> Result<Answers> {
    let mut prompts = Vec::new();
    for question in questions {
        let prompt = trainer.encode_chat(&Chat::new().user(&wording(*question)))?.example.tokens;
        prompts.extend(vec![prompt; GROUP_SIZE]);
    }
    let completions = trainer.sample(&prompts, &Options::new().max_new_tokens(12))?;
    let rewards =
        completions.iter().enumerate().map(|(index, answer)| reward(questions[index / GROUP_SIZE], answer)).collect();
    Ok(Answers { prompts, completions, rewards })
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
