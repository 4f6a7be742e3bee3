//! Tests of continuous batching, through the engine.

use fthost_backend::DType;
use fthost_engine::{Engine, Plan, SampleRequest};
use fthost_model::SamplingParams;
use fthost_types::{Completion, Policy};
use rand_mt::Mt;

use crate::case::{Case, cpu};

fn sampling_case(family: &str, cutoff_len: usize) -> Case {
    let mut case = Case::new(family, DType::F32);
    case.cutoff_len = cutoff_len;
    case.samples = true;
    case
}

/// Samples until each completion has its entry of `lengths`. Returns the completions, and the prompt of each token in
/// the order of sampling.
fn sample(
    engine: &mut Engine,
    prompts: &[Vec<u32>],
    first_prompt_number: usize,
    max_new_tokens: usize,
    lengths: &[usize],
) -> (Vec<Completion>, Vec<usize>) {
    let params = SamplingParams { vocab_size: engine.model().vocab_size(), temperature: 1.0, top_k: None, top_p: 1.0 };
    let request = SampleRequest {
        prompts,
        max_new_tokens,
        params,
        policy: Policy::Initial,
        seed: 7,
        call: 3,
        first_prompt_number,
    };
    let mut order = Vec::new();
    let mut is_stop = |prompt: usize, tokens: &[u32]| {
        order.push(prompt);
        Ok(tokens.len() == lengths[prompt])
    };
    (engine.sample(&request, &mut is_stop).unwrap(), order)
}

/// Returns the number of sequences in each step. Prompt 0 must start first and end last, so that it opens every step.
fn step_widths(case: &Case, plan: &Plan, prompts: &[Vec<u32>], lengths: &[usize]) -> Vec<usize> {
    let (_, order) = case.with_engine(&mut cpu(plan), plan, |engine| sample(engine, prompts, 0, usize::MAX, lengths));
    order.chunk_by(|_, next| *next != 0).map(<[usize]>::len).collect()
}

#[test]
fn the_widest_plan_keeps_256_sequences_of_cutoff_len_going() {
    for family in ["qwen3", "mamba2"] {
        let case = sampling_case(family, 24);
        let widest = case.plans().pop().unwrap();
        // Beside the first, 255 places each serve three completions of two tokens.
        let prompts: Vec<_> = (0..1 + 3 * 255).map(|n| vec![n / 100, n % 100]).collect();
        let lengths: Vec<_> = [7].into_iter().chain([2; 3 * 255]).collect();
        assert_eq!(step_widths(&case, &widest, &prompts, &lengths), [256, 256, 256, 256, 256, 256, 1], "{family}");
    }
}

#[test]
fn the_leanest_plan_refills_its_cache_at_once() {
    let case = sampling_case("llama", 128);
    let leanest = &case.plans()[0];
    let prompts: Vec<_> = (0..200).map(|n| vec![n, 1, 2]).collect();
    let lengths: Vec<_> = [125].into_iter().chain([1, 3, 2].into_iter().cycle().take(199)).collect();
    let widths = step_widths(&case, leanest, &prompts, &lengths);
    assert_eq!(widths.len(), 125);
    assert!((3..64).contains(&widths[0]), "the cache's size is the limit, but {} ran", widths[0]);
    // Only the longest of the last completions to start can leave a step less than full.
    let partly_full = widths.iter().filter(|width| (2..widths[0]).contains(width)).count();
    assert!(partly_full <= 3 && widths.is_sorted_by(|a, b| a >= b), "{widths:?}");
}

#[test]
fn a_completion_is_the_same_in_a_crowd_as_alone() {
    for (seed, family) in
        (0..).zip(["llama", "mistral", "mamba2", "mamba2_groups", "gemma4", "gpt_oss_lora", "lfm2", "qwen3_5_moe"])
    {
        let mut random = Mt::new(seed);
        let mut up_to = |most: usize| 1 + random.next_u32() as usize % most;
        for trains in [false, true] {
            let cutoff_len = 16 + up_to(32);
            let mut case = sampling_case(family, cutoff_len);
            case.trains = trains;
            let mut prompts = Vec::new();
            while prompts.len() < 90 {
                let longest = up_to(cutoff_len - 1);
                let prompt: Vec<_> = (0..up_to(longest)).map(|_| up_to(200) as u32).collect();
                let most_copies = up_to(24);
                prompts.extend(vec![prompt; up_to(most_copies)]);
            }
            let max_new_tokens = 4 + up_to(12);
            let lengths: Vec<_> = prompts.iter().map(|_| up_to(max_new_tokens + 2)).collect();

            let plans = case.plans();
            let alone: Vec<_> = case.with_engine(&mut cpu(&plans[0]), &plans[0], |engine| {
                let sample_one = |at: usize| sample(engine, &prompts[at..=at], at, max_new_tokens, &lengths[at..=at]).0;
                (0..prompts.len()).flat_map(sample_one).collect()
            });
            // Each device has exactly its plan's arena, and refuses to go beyond it.
            for plan in [&plans[0], &plans[plans.len() / 2], &plans[plans.len() - 1]] {
                let (together, _) = case
                    .with_engine(&mut cpu(plan), plan, |engine| sample(engine, &prompts, 0, max_new_tokens, &lengths));
                for (at, (found, expected)) in together.iter().zip(&alone).enumerate() {
                    assert_eq!((&found.tokens, found.stopped), (&expected.tokens, expected.stopped), "{family}, {at}");
                    for (found, expected) in found.log_probs.iter().zip(&expected.log_probs) {
                        assert!((f32::from(*found) - f32::from(*expected)).abs() < 1e-4, "{family}, {at}");
                    }
                }
            }
        }
    }
}
