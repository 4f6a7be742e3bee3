//! Tests of which factors longrope picks in packed rows and in sampling. `parity` holds single rows to transformers, on
//! both sides of the switch.

use fthost_backend::DType;
use fthost_engine::{Row, SampleRequest};
use fthost_model::SamplingParams;
use fthost_types::Policy;

use crate::case::{Case, RowList, cpu};

/// The reference's `original_max_position_embeddings`.
const SWITCH: usize = 32;

fn ids(len: usize) -> Vec<u32> {
    (0..len).map(|position| (3 + (len + 7 * position) % 300) as u32).collect()
}

/// Makes a row of examples with these lengths, in which every token but an example's first has a label.
fn packed_row(lens: &[usize], isolate_packed: bool) -> Row {
    let labels_of = |len: &usize| [None].into_iter().chain(ids(*len).into_iter().skip(1).map(Some));
    Row {
        ids: lens.iter().flat_map(|len| ids(*len)).collect(),
        labels: lens.iter().flat_map(labels_of).collect(),
        packed_lens: lens.to_vec(),
        isolate_packed,
    }
}

fn log_probs(rows: Vec<Row>) -> Vec<f32> {
    let mut case = Case::new("phi4_mini", DType::F32);
    case.rows = RowList(rows);
    let plan = case.plans().pop().unwrap();
    case.with_engine(&mut cpu(&plan), &plan, |engine| case.forward_backward(engine))
}

fn are_close(found: &[f32], expected: &[f32]) -> bool {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-4)
}

#[test]
fn with_neat_packing_each_example_has_the_factors_that_it_has_alone() {
    let lens = [SWITCH, SWITCH + 1, 9];
    let alone: Vec<_> = lens.iter().flat_map(|len| log_probs(vec![packed_row(&[*len], false)])).collect();
    assert!(are_close(&log_probs(vec![packed_row(&lens, true)]), &alone));
}

#[test]
fn with_plain_packing_the_longest_example_decides_for_its_row() {
    // The first example sees no other, so only the factors can change its result.
    let first_of = |lens: &[usize]| log_probs(vec![packed_row(lens, false)])[..19].to_vec();
    assert!(are_close(&first_of(&[20, SWITCH, SWITCH]), &first_of(&[20])));
    assert!(!are_close(&first_of(&[20, SWITCH + 1]), &first_of(&[20])));
}

#[test]
fn each_token_is_sampled_as_a_full_forward_of_its_prefix_scores_it() {
    let mut case = Case::new("phi4_mini", DType::F32);
    case.cutoff_len = SWITCH + 8;
    case.samples = true;
    let prompts = [5, SWITCH - 6, SWITCH - 5, SWITCH - 2, SWITCH - 2, SWITCH, SWITCH + 1, SWITCH + 5].map(ids);
    let request = SampleRequest {
        prompts: &prompts,
        max_new_tokens: 7,
        params: SamplingParams { vocab_size: 300, temperature: 1.0, top_k: None, top_p: 1.0 },
        policy: Policy::Initial,
        seed: 7,
        call: 0,
        first_prompt_number: 0,
    };
    let plans = case.plans();
    for plan in [&plans[0], &plans[plans.len() - 1]] {
        let mut never_stop = |_: usize, _: &[u32]| Ok(false);
        let completions =
            case.with_engine(&mut cpu(plan), plan, |engine| engine.sample(&request, &mut never_stop).unwrap());
        let lens: Vec<_> = completions.iter().map(|completion| completion.tokens.len()).collect();
        assert_eq!(lens, [7, 7, 7, 7, 7, 7, 7, 3]);

        let mut rows = Vec::new();
        let mut sampled = Vec::new();
        for (prompt, completion) in prompts.iter().zip(&completions) {
            for (index, token) in completion.tokens.iter().enumerate() {
                // A row must end with the token that it scores. Packing that token as an example of its own keeps it
                // from counting towards the prefix's length.
                let prefix_len = prompt.len() + index;
                let ids = [&prompt[..], &completion.tokens[..=index]].concat();
                let labels = [vec![None; prefix_len], vec![Some(*token)]].concat();
                rows.push(Row { ids, labels, packed_lens: vec![prefix_len, 1], isolate_packed: false });
                sampled.push(f32::from(completion.log_probs[index]));
            }
        }
        assert!(are_close(&sampled, &log_probs(rows)));
    }
}
