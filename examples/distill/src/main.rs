//! Distillation: a student learns the probabilities that a teacher gives to the likeliest tokens of its own answers.
//! The first argument is the seed.

use fthost_guest::{Adamw, Chat, Config, Example, Options, Result, SoftExample, TokenScores, Trainer, losses};

const EPOCHS: usize = 2;
const ANSWERS_PER_STEP: usize = 4;
const HELD_OUT: usize = 12;
const MAX_NEW_TOKENS: usize = 24;
/// The number of the teacher's likeliest tokens that are kept at each position.
const TOP_K: usize = 32;
const LEARNING_RATE: f64 = 1e-3;

/// A question with the teacher's answer, and what the teacher predicted at each position.
struct Answer {
    teacher: TokenScores,
    /// The teacher's top k as the student's targets. Only the answer's tokens have weight.
    targets: SoftExample,
    /// The position of the answer's first token.
    start: usize,
}

fn main() -> Result {
    let seed = std::env::args().nth(1).map_or(1, |seed| seed.parse().expect("the seed is a whole number"));
    let mut random = fastrand::Rng::with_seed(seed.into());
    let text = std::fs::read_to_string("questions.txt")?;
    let mut questions: Vec<_> = text.lines().collect();
    assert!(questions.len() > HELD_OUT, "questions.txt needs more than {HELD_OUT} lines");
    random.shuffle(&mut questions);

    let teacher = Trainer::open(&Config::from_file("teacher.yaml")?.seed(seed))?;
    let mut train = ask(&teacher, &questions)?;
    let held_out = train.split_off(train.len() - HELD_OUT);
    let teacher_tokens = teacher.encode(&text)?;
    // The teacher's memory returns before the student takes its own.
    drop(teacher);

    let student = Trainer::open(&Config::from_file("student.yaml")?.seed(seed))?;
    assert!(student.encode(&text)? == teacher_tokens, "the teacher and the student need the same tokenizer");
    println!("before: held-out KL {:.3}", mean_kl(&student, &held_out)?);
    for _ in 0..EPOCHS {
        random.shuffle(&mut train);
        for answers in train.chunks(ANSWERS_PER_STEP) {
            let loss = losses::soft_cross_entropy(&student, &targets(answers))?;
            student.optim_step(Adamw::new(LEARNING_RATE))?;
            student.log([("loss", loss)])?;
        }
    }
    println!("after: held-out KL {:.3}", mean_kl(&student, &held_out)?);
    student.save("saves/distill")
}

/// Has the teacher sample one answer to each question, and score it.
fn ask(teacher: &Trainer, questions: &[&str]) -> Result<Vec<Answer>> {
    let mut prompts = Vec::new();
    for question in questions {
        prompts.push(teacher.encode_chat(&Chat::new().user(question))?.example.tokens);
    }
    let completions = teacher.sample(&prompts, &Options::new().max_new_tokens(MAX_NEW_TOKENS))?;
    let examples: Vec<_> =
        prompts.iter().zip(&completions).map(|(prompt, completion)| Example::new(prompt, &completion.tokens)).collect();
    let sequences: Vec<_> = examples.iter().map(|example| example.tokens.clone()).collect();

    let mut answers = Vec::new();
    for (index, scores) in teacher.score_tokens(&sequences, &Options::new().top_k(TOP_K))?.into_iter().enumerate() {
        let targets = SoftExample::from_teacher(&examples[index], &scores)?;
        answers.push(Answer { teacher: scores, targets, start: prompts[index].len() });
    }
    Ok(answers)
}

fn targets(answers: &[Answer]) -> Vec<SoftExample> {
    answers.iter().map(|answer| answer.targets.clone()).collect()
}

/// Returns the mean of [`kl`] over the tokens of all the answers.
fn mean_kl(student: &Trainer, answers: &[Answer]) -> Result<f64> {
    let mut total = 0.0;
    let mut count = 0;
    for (answer, log_probs) in answers.iter().zip(student.score_targets(&targets(answers), &Options::new())?) {
        let positions = answer.teacher.top_log_probs.chunks(TOP_K).zip(log_probs.chunks(TOP_K));
        for (teacher_log_probs, student_log_probs) in positions.skip(answer.start) {
            total += kl(teacher_log_probs, student_log_probs);
            count += 1;
        }
    }
    Ok(total / f64::from(count))
}

/// Returns KL(teacher ‖ student) at one position, in nats, given both models' log-probabilities of the teacher's top k.
///
/// All other tokens count as one more outcome. Merging outcomes never raises a KL divergence, so the result is a lower
/// bound of the divergence over the whole vocabulary.
fn kl(teacher_log_probs: &[f32], student_log_probs: &[f32]) -> f64 {
    let teacher = outcome_probabilities(teacher_log_probs);
    let student = outcome_probabilities(student_log_probs);
    teacher.iter().zip(student).filter(|(p, _)| **p > 0.0).map(|(p, q)| p * (p / q).ln()).sum()
}

/// Returns the probability of each of the k tokens, followed by that of all other tokens together.
fn outcome_probabilities(log_probs: &[f32]) -> Vec<f64> {
    let mut probabilities: Vec<_> = log_probs.iter().map(|log_prob| f64::from(*log_prob).exp()).collect();
    let rest = 1.0 - probabilities.iter().sum::<f64>();
    // Rounding can leave the rest at zero or below.
    probabilities.push(rest.max(f32::EPSILON.into()));
    probabilities
}
