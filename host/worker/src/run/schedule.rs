//! A run's schedule, as transformers works it out: the number of steps, each step's learning rate, and the steps after
//! which the run logs, evaluates and saves.

use fthost_config::{EvalSettings, Interval, Length, OptimizerSettings, Settings, Warmup};

use crate::manifest::RunProgress;

pub struct Schedule<'a> {
    settings: &'a Settings,
    batches_per_epoch: u64,
    steps_per_epoch: u64,
    /// How far the count of steps is ahead of the steps that the position in the data implies. The two differ only if
    /// the run was resumed with steps of another size, or on another number of rows.
    step_offset: i64,
    pub total_steps: u64,
}

impl<'a> Schedule<'a> {
    pub fn new(settings: &'a Settings, rows: u64, resumed: Option<&RunProgress>) -> Self {
        let batches_per_epoch = rows.div_ceil(settings.train.per_device_batch_size * settings.train.world_size);
        let steps_per_epoch = batches_per_epoch.div_ceil(settings.train.gradient_accumulation_steps);
        let mut step_offset = 0;
        if let Some(progress) = resumed
            && rows > 0
        {
            let steps_at_end_of_epoch = (progress.position() / rows + 1) * steps_per_epoch;
            let steps_left_in_epoch = (rows - progress.position() % rows).div_ceil(settings.train.global_batch_size());
            step_offset = progress.steps.wrapping_sub(steps_at_end_of_epoch - steps_left_in_epoch).cast_signed();
        }
        let total_steps = match settings.train.length {
            Length::Steps(steps) => steps,
            Length::Epochs(epochs) => {
                ((epochs * steps_per_epoch as f64).ceil() as u64).saturating_add_signed(step_offset)
            }
        };
        Self { settings, batches_per_epoch, steps_per_epoch, step_offset, total_steps }
    }

    fn steps_of_ratio(&self, ratio: f64) -> u64 {
        (self.total_steps as f64 * ratio).ceil() as u64
    }

    pub fn warmup_steps(&self) -> u64 {
        match self.settings.optimizer.warmup {
            Warmup::Steps(steps) => steps,
            Warmup::Ratio(ratio) => self.steps_of_ratio(ratio),
        }
    }

    /// The learning rate of the step that follows `done` steps. Warm-up starts at zero.
    pub fn learning_rate(&self, done: u64) -> f64 {
        let OptimizerSettings { learning_rate, scheduler, .. } = &self.settings.optimizer;
        learning_rate * scheduler.factor(*learning_rate, done, self.warmup_steps(), self.total_steps)
    }

    /// The epochs that `done` steps cover.
    pub fn epochs(&self, done: u64) -> f64 {
        let done = done.saturating_sub_signed(self.step_offset);
        let batches = done % self.steps_per_epoch * self.settings.train.gradient_accumulation_steps;
        (done / self.steps_per_epoch) as f64 + batches as f64 / self.batches_per_epoch as f64
    }

    fn is_due(&self, interval: Interval, done: u64) -> bool {
        match interval {
            Interval::Never => false,
            Interval::Epoch => {
                done.saturating_sub_signed(self.step_offset).is_multiple_of(self.steps_per_epoch)
                    || done == self.total_steps
            }
            Interval::Steps(steps) => done.is_multiple_of(steps),
            Interval::Ratio(ratio) => done.is_multiple_of(self.steps_of_ratio(ratio)),
        }
    }

    pub fn logs_after(&self, done: u64) -> bool {
        (done == 1 && self.settings.output.log_first_step) || self.is_due(self.settings.output.logging, done)
    }

    pub fn evaluates_after(&self, done: u64) -> bool {
        let EvalSettings { every, delay, .. } = self.settings.evaluation;
        let reached = if every == Interval::Epoch { self.epochs(done) } else { done as f64 };
        reached >= delay && (self.is_due(every, done) || (every != Interval::Never && done == self.total_steps))
    }

    pub fn saves_after(&self, done: u64, is_last: bool) -> bool {
        self.is_due(self.settings.save.every, done) || (is_last && self.settings.save.every != Interval::Never)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(keys: &str) -> Settings {
        Settings::parse(&format!("{{model_name_or_path: m, learning_rate: 1, {keys}}}")).unwrap()
    }

    #[test]
    fn a_short_last_group_is_a_step() {
        let settings =
            settings("per_device_train_batch_size: 2, gradient_accumulation_steps: 2, num_train_epochs: 1.5");
        let schedule = Schedule::new(&settings, 9, None);
        assert_eq!((schedule.steps_per_epoch, schedule.total_steps), (3, 5));
        assert_eq!([1, 3, 5].map(|done| schedule.epochs(done)), [0.4, 1.0, 1.8]);
    }

    #[test]
    fn epochs_go_on_from_the_same_row_in_steps_of_any_size() {
        let done = RunProgress { steps: 8, rows: 15, ..RunProgress::default() };
        let on = |devices| settings("per_device_train_batch_size: 2, num_train_epochs: 3").with_world_size(devices);
        assert_eq!([1, 2, 3].map(|devices| Schedule::new(&on(devices), 9, Some(&done)).total_steps), [15, 12, 11]);
        assert_eq!(Schedule::new(&on(3), 9, Some(&done)).epochs(9), 2.0);
    }

    #[test]
    fn epochs_go_on_from_the_same_share_of_data_that_has_grown_or_shrunk() {
        let settings = settings("per_device_train_batch_size: 2, num_train_epochs: 3");
        // A run on 8 rows is half-way through its second epoch.
        for (rows, position, total_steps) in [(8, 12, 12), (16, 24, 18), (4, 6, 9), (1, 1, 8)] {
            let mut done = RunProgress { steps: 6, rows: 12, ..RunProgress::default() };
            done.rescale_position(8, rows);
            let schedule = Schedule::new(&settings, rows, Some(&done));
            assert_eq!((done.position(), schedule.total_steps), (position, total_steps));
            assert_eq!(schedule.epochs(total_steps), 3.0);
        }
    }

    /// `tests/reference/make_schedules.py` writes the expected rates.
    #[test]
    fn every_schedule_gives_transformers_rates() {
        let cases = include_str!("../../../../tests/reference/schedules.jsonl").lines();
        for case in cases.map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()) {
            let settings = Settings::parse(&case["config"].to_string()).unwrap();
            let schedule = Schedule::new(&settings, 1, None);
            let rates = case["rates"].as_array().unwrap();
            assert_eq!(rates.len() as u64, schedule.total_steps);
            for (done, rate) in (0..).zip(rates) {
                let found = schedule.learning_rate(done);
                assert!((found - rate.as_f64().unwrap()).abs() < 1e-12, "{found} after {done} steps of {case}");
            }
        }
    }

    /// The expected rates are those of transformers 5.6.
    #[test]
    fn each_schedule_follows_its_arguments() {
        for (name, arguments, rates) in [
            ("cosine", "{num_cycles: 1}", [0.0, 0.25, 0.5, 0.4059, 0.1944, 0.0248, 0.0248, 0.1944, 0.4059]),
            (
                "cosine_with_restarts",
                "{num_cycles: 2}",
                [0.0, 0.25, 0.5, 0.4059, 0.1944, 0.0248, 0.4752, 0.3056, 0.0941],
            ),
            ("cosine_with_min_lr", "{min_lr: 0.1}", [0.0, 0.25, 0.5, 0.4802, 0.4247, 0.3445, 0.2555, 0.1753, 0.1198]),
            (
                "polynomial",
                "{power: 2, lr_end: 0.05}",
                [0.0, 0.25, 0.5, 0.3806, 0.2796, 0.1969, 0.1327, 0.0867, 0.0592],
            ),
            ("inverse_sqrt", "{}", [0.0, 0.25, 0.5, 0.4082, 0.3536, 0.3162, 0.2887, 0.2673, 0.25]),
            ("warmup_stable_decay", "{min_lr_ratio: 0.1}", [0.05, 0.275, 0.5, 0.5, 0.5, 0.457, 0.3445, 0.2055, 0.093]),
        ] {
            let keys =
                format!("max_steps: 9, warmup_steps: 2, lr_scheduler_type: {name}, lr_scheduler_kwargs: {arguments}");
            let settings = Settings::parse(&format!("{{model_name_or_path: m, learning_rate: 0.5, {keys}}}")).unwrap();
            let schedule = Schedule::new(&settings, 1, None);
            assert!((0..).zip(rates).all(|(done, rate)| (schedule.learning_rate(done) - rate).abs() < 1e-4), "{name}");
        }
    }

    #[test]
    fn each_schedule_has_its_shape() {
        for (keys, rates) in [
            ("lr_scheduler_type: linear, warmup_steps: 2", [0.0, 0.5, 1.0, 0.75, 0.5, 0.25]),
            ("lr_scheduler_type: constant, warmup_steps: 2", [1.0; 6]),
            (
                "lr_scheduler_type: constant_with_warmup, warmup_ratio: 0.6, warmup_steps: 1",
                [0.0, 0.25, 0.5, 0.75, 1.0, 1.0],
            ),
        ] {
            let settings = settings(&format!("max_steps: 6, {keys}"));
            assert_eq!(
                [0, 1, 2, 3, 4, 5].map(|done| Schedule::new(&settings, 1, None).learning_rate(done)),
                rates,
                "{keys}"
            );
        }
    }
}
