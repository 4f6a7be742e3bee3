//! Continuous batching: gives sequence numbers and token slots to waiting prompts, as soon as others leave them.
//!
//! Prompts start strictly in order, so none starves. A sequence reserves all its slots when it starts, so it never
//! waits again. The slots of a prompt and those of each completion are separate ranges.
//!
//! Identical prompts are prefilled once. That sequence is *parked* while the others are forked from it, for however
//! many steps that takes, and the last of them takes it over.
//!
//! The scheduler cannot deadlock on a fragmented cache. Once nothing runs, either the cache is empty, or it holds only
//! the parked prompt. That was placed only when there was also room for a completion, and this room is free again.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use fthost_model::{CacheSize, DecodeRow, PrefillRow};
use range_alloc::RangeAllocator;

/// A parked sequence holds a recurrent state that could be decoding. If the cache has fewer states than this, that
/// would lose more time than prefilling the prompt again.
const MIN_SEQUENCES_TO_PARK: usize = 8;

/// Identical prompts.
#[derive(Clone, Copy)]
pub(super) struct PromptGroup<'a> {
    pub ids: &'a [u32],
    /// The index in the request of each of the prompts.
    pub prompts: &'a [usize],
    /// The most tokens that are decoded for each of their completions.
    pub max_fed_tokens: usize,
}

/// How much may run at once.
#[derive(Clone, Copy, Debug)]
pub(super) struct Capacity {
    /// The most sequences in a step. The cache may have one more, for a parked sequence.
    pub width: usize,
    pub cache: CacheSize,
}

/// A completion under way.
pub(super) struct Running {
    /// The index of its prompt in the request.
    pub prompt: usize,
    pub sequence: usize,
    prompt_slots: Range<u32>,
    /// The slots that are reserved for the tokens that it generates.
    reserved_slots: Range<u32>,
}

impl Running {
    /// The number of tokens that were prefilled for it.
    pub fn prefilled_len(&self) -> usize {
        self.prompt_slots.len()
    }

    /// The most tokens that it can feed back.
    pub fn max_fed_tokens(&self) -> usize {
        self.reserved_slots.len()
    }

    /// Returns the row that feeds back the last of the `tokens` that it has generated so far.
    pub fn decode_row(&self, tokens: &[u32]) -> DecodeRow {
        let first_slot = self.reserved_slots.start;
        DecodeRow {
            sequence: self.sequence,
            id: tokens[tokens.len() - 1],
            prompt_slots: self.prompt_slots.clone(),
            generated_slots: first_slot..first_slot + tokens.len() as u32,
        }
    }
}

/// A copy of one sequence's state to another.
pub(super) struct Fork {
    pub from: usize,
    pub to: usize,
}

/// The sequences that start in one step. They can be sampled after the prefills, and then the forks, have run.
#[derive(Default)]
pub(super) struct Admission<'a> {
    pub prefills: Vec<PrefillRow<'a>>,
    pub forks: Vec<Fork>,
    pub started: Vec<Running>,
}

/// The prefilled prompt of the first waiting group.
#[derive(Clone)]
struct Parked {
    sequence: usize,
    prompt_slots: Range<u32>,
}

pub(super) struct Scheduler<'a> {
    capacity: Capacity,
    waiting: VecDeque<PromptGroup<'a>>,
    parked: Option<Parked>,
    running_count: usize,
    free_sequences: Vec<usize>,
    slots: RangeAllocator<u32>,
    /// The number of sequences, running or parked, that share each prompt. A prompt is known by its first slot.
    prompt_users: HashMap<u32, usize>,
}

impl<'a> Scheduler<'a> {
    /// The cache must have room for any one prompt with its completion.
    pub fn new(groups: Vec<PromptGroup<'a>>, capacity: Capacity) -> Self {
        Self {
            capacity,
            waiting: groups.into(),
            parked: None,
            running_count: 0,
            free_sequences: (0..capacity.cache.sequences).rev().collect(),
            slots: RangeAllocator::new(0..capacity.cache.token_slots as u32),
            prompt_users: HashMap::new(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.waiting.is_empty() && self.running_count == 0
    }

    /// Starts waiting prompts, until the next does not fit.
    pub fn admit(&mut self) -> Admission<'a> {
        let mut admission = Admission::default();
        while self.running_count < self.capacity.width
            && let Some(group) = self.waiting.pop_front()
        {
            let Some(running) = self.start_first_of(group, &mut admission) else {
                self.waiting.push_front(group);
                break;
            };
            admission.started.push(running);
            self.running_count += 1;
            if group.prompts.len() > 1 {
                self.waiting.push_front(PromptGroup { prompts: &group.prompts[1..], ..group });
            }
        }
        admission
    }

    /// Frees all that a completion held.
    pub fn finish(&mut self, running: Running) {
        self.running_count -= 1;
        self.free_sequences.push(running.sequence);
        self.free(running.reserved_slots);
        let users = self.prompt_users.remove(&running.prompt_slots.start).unwrap_or(1);
        if users > 1 {
            self.prompt_users.insert(running.prompt_slots.start, users - 1);
        } else {
            self.free(running.prompt_slots);
        }
    }

    /// Starts the group's first prompt if it fits, and adds the work that this takes to `admission`.
    fn start_first_of(&mut self, group: PromptGroup<'a>, admission: &mut Admission<'a>) -> Option<Running> {
        if self.parked.is_none() {
            self.parked = self.prefill(group, admission);
        }
        let Parked { sequence: parked_sequence, prompt_slots } = self.parked.clone()?;
        let reserved_slots = self.allocate(group.max_fed_tokens)?;

        let cannot_spare_it = self.free_sequences.is_empty() && self.capacity.cache.sequences < MIN_SEQUENCES_TO_PARK;
        let sequence = if group.prompts.len() == 1 || cannot_spare_it {
            self.parked = None;
            parked_sequence
        } else if let Some(sequence) = self.free_sequences.pop() {
            admission.forks.push(Fork { from: parked_sequence, to: sequence });
            *self.prompt_users.entry(prompt_slots.start).or_default() += 1;
            sequence
        } else {
            self.free(reserved_slots);
            return None;
        };
        Some(Running { prompt: group.prompts[0], sequence, prompt_slots, reserved_slots })
    }

    /// Places the group's prompt, if there is room for it and for one completion.
    fn prefill(&mut self, group: PromptGroup<'a>, admission: &mut Admission<'a>) -> Option<Parked> {
        let sequence = *self.free_sequences.last()?;
        let prompt_slots = self.allocate(group.ids.len())?;
        let Some(room_for_completion) = self.allocate(group.max_fed_tokens) else {
            self.free(prompt_slots);
            return None;
        };
        self.free(room_for_completion);
        self.free_sequences.pop();
        self.prompt_users.insert(prompt_slots.start, 1);
        admission.prefills.push(PrefillRow { sequence, ids: group.ids, first_slot: prompt_slots.start });
        Some(Parked { sequence, prompt_slots })
    }

    /// Takes `count` slots from the smallest gap that has them.
    fn allocate(&mut self, count: usize) -> Option<Range<u32>> {
        if count == 0 { Some(0..0) } else { self.slots.allocate_range(count as u32).ok() }
    }

    fn free(&mut self, slots: Range<u32>) {
        if !slots.is_empty() {
            self.slots.free_range(slots);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand_mt::Mt;

    use super::*;

    /// A group's prompt length, the most tokens of a completion, and the length that each completion really has.
    struct Work {
        prompt_len: usize,
        max_new_tokens: usize,
        lengths: Vec<usize>,
    }

    #[derive(Debug, PartialEq)]
    struct Counts {
        steps: usize,
        prefills: usize,
    }

    /// Runs the scheduler against a cache that only records whose data it holds, and checks that no sequence finds
    /// another's.
    fn simulate(work: &[Work], capacity: Capacity) -> Counts {
        let ids: Vec<Vec<u32>> = (0..).zip(work).map(|(group, work)| vec![group; work.prompt_len]).collect();
        let mut group_of = Vec::new();
        let mut members = Vec::new();
        for (group, work) in (0_u32..).zip(work) {
            members.push(Vec::from_iter(group_of.len()..group_of.len() + work.lengths.len()));
            group_of.extend(work.lengths.iter().map(|_| group));
        }
        let lengths: Vec<usize> = work.iter().flat_map(|work| work.lengths.clone()).collect();
        let group = |at: usize| PromptGroup {
            ids: &ids[at],
            prompts: &members[at],
            max_fed_tokens: work[at].max_new_tokens - 1,
        };
        let mut scheduler = Scheduler::new((0..work.len()).map(group).collect(), capacity);

        // A slot holds a group's number, and a prompt's index too if its token was generated.
        let mut slots = vec![None; capacity.cache.token_slots];
        // A state holds a group's number and the count of tokens that were decoded.
        let mut states = vec![None; capacity.cache.sequences];
        let mut sampled = vec![0; lengths.len()];
        let mut running: Vec<Running> = Vec::new();
        let mut counts = Counts { steps: 0, prefills: 0 };
        let mut next_prompt = 0;
        while !scheduler.is_done() {
            let admission = scheduler.admit();
            for row in &admission.prefills {
                row.slots().for_each(|slot| slots[slot as usize] = Some((row.ids[0], None)));
                states[row.sequence] = Some((row.ids[0], 0));
            }
            for one in &running {
                let row = one.decode_row(&vec![0; sampled[one.prompt]]);
                slots[row.generated_slots.end as usize - 1] = Some((group_of[one.prompt], Some(one.prompt)));
                states[row.sequence] = states[row.sequence].map(|(group, decoded)| (group, decoded + 1));
            }
            admission.forks.iter().for_each(|fork| states[fork.to] = states[fork.from]);
            for one in admission.started {
                assert_eq!(one.prompt, next_prompt, "prompts start in order");
                next_prompt += 1;
                running.push(one);
            }
            assert!((1..=capacity.width).contains(&running.len()), "{} run with {capacity:?}", running.len());

            for one in &running {
                let group = group_of[one.prompt];
                let mut generated = one.reserved_slots.clone().take(sampled[one.prompt]);
                assert_eq!(states[one.sequence], Some((group, sampled[one.prompt])));
                assert!(one.prompt_slots.clone().all(|slot| slots[slot as usize] == Some((group, None))));
                assert!(generated.all(|slot| slots[slot as usize] == Some((group, Some(one.prompt)))));
                sampled[one.prompt] += 1;
            }
            for ended in running.extract_if(.., |one| sampled[one.prompt] == lengths[one.prompt]) {
                scheduler.finish(ended);
            }
            counts.steps += 1;
            counts.prefills += admission.prefills.len();
        }
        assert_eq!(sampled, lengths);
        assert!(scheduler.slots.is_empty() && scheduler.free_sequences.len() == capacity.cache.sequences);
        counts
    }

    fn capacity(width: usize, sequences: usize, token_slots: usize) -> Capacity {
        Capacity { width, cache: CacheSize { token_slots, sequences } }
    }

    #[test]
    fn a_place_is_refilled_in_the_step_after_it_is_left() {
        // One of two places is taken for 40 steps, and 20 completions of two tokens pass through the other.
        let work = |len| Work { prompt_len: 5, max_new_tokens: 40, lengths: vec![len] };
        let work: Vec<_> = [40].into_iter().chain([2; 20]).map(work).collect();
        for short_of_one_thing in [capacity(2, 9, 1000), capacity(9, 2, 1000), capacity(9, 9, 2 * 44)] {
            assert_eq!(simulate(&work, short_of_one_thing), Counts { steps: 40, prefills: 21 });
        }
    }

    #[test]
    fn identical_prompts_share_one_prefill_however_late_they_start() {
        let work = [Work { prompt_len: 50, max_new_tokens: 11, lengths: vec![3; 80] }];
        // The slots hold eight completions only if those share the prompt.
        assert_eq!(simulate(&work, capacity(64, 65, 50 + 8 * 10)), Counts { steps: 30, prefills: 1 });
        assert_eq!(simulate(&work, capacity(8, 9, 1000)), Counts { steps: 30, prefills: 1 });
        assert_eq!(simulate(&work, capacity(64, 65, 50 + 10)), Counts { steps: 240, prefills: 1 });
    }

    #[test]
    fn a_cache_with_few_recurrent_states_uses_them_all() {
        let work = [Work { prompt_len: 5, max_new_tokens: 3, lengths: vec![3; 8] }];
        assert_eq!(simulate(&work, capacity(2, 2, 1000)), Counts { steps: 12, prefills: 4 });
    }

    #[test]
    fn every_completion_ends_with_its_own_data_in_any_cache_that_holds_the_largest() {
        for seed in 0..300 {
            let mut random = Mt::new(seed);
            let mut up_to = |most: usize| 1 + random.next_u32() as usize % most;
            let mut work = Vec::new();
            for _ in 0..up_to(20) {
                let max_new_tokens = up_to(25);
                let most_members = up_to(14);
                let lengths = (0..up_to(most_members)).map(|_| up_to(max_new_tokens)).collect();
                work.push(Work { prompt_len: up_to(30), max_new_tokens, lengths });
            }
            let largest = work.iter().map(|work| work.prompt_len + work.max_new_tokens - 1).max().unwrap();
            let most_spare_slots = up_to(300);
            let width = up_to(12);
            simulate(&work, capacity(width, width + up_to(2) - 1, largest + up_to(most_spare_slots) - 1));
        }
    }
}
