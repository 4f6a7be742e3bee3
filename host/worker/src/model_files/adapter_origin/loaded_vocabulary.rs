//! A guest's trainer loads its tokenizer and its frozen rows once. So `reset` and `load` must bring the same tokens.

use fthost_data::NewToken;
use fthost_files::Folder;
use fthost_model::GrowthStep;
use fthost_types::{Error, Reason, Result};

use super::vocabulary::JobVocabulary;
use crate::manifest::TrainedWith;

impl JobVocabulary {
    /// Whether a model and a tokenizer that were loaded with this vocabulary serve one with these tokens and growth.
    fn serves(&self, new_tokens: &[NewToken], growth: &[GrowthStep]) -> bool {
        let final_size = |growth: &[GrowthStep]| growth.last().map(|step| step.vocab_size);
        self.new_tokens == new_tokens && final_size(&self.growth) == final_size(growth)
    }

    /// A trainer's `reset` keeps the tokenizer and the frozen rows that are `loaded`, so it refuses other tokens.
    pub fn keep_rows_of(&mut self, loaded: &Self) -> Result<()> {
        if !loaded.serves(&self.new_tokens, &self.growth) {
            let message = "reset keeps the loaded model and tokenizer, so the tokens that the config and its adapters \
                           add must stay; open another trainer";
            return Err(Error::invalid(Reason::BadValue, message));
        }
        if self.describe_growth() != loaded.describe_growth() {
            let kept = loaded.describe_growth().unwrap_or_default();
            self.notices.push(format!("reset keeps the frozen rows that the vocabulary has grown by: {kept}"));
        }
        self.growth.clone_from(&loaded.growth);
        Ok(())
    }

    /// Refuses to let a trainer `load` an adapter that was trained with other added tokens. Returns a notice if only
    /// the seed of the frozen rows differs.
    pub fn check_loadable(&self, adapter: &Folder, trained: Option<&TrainedWith>) -> Result<Option<String>> {
        let Some(trained) = trained else { return Ok(None) };
        if !self.serves(&trained.new_tokens, &trained.vocabulary_growth) {
            let remedy = "open a trainer with it as adapter_name_or_path";
            let message = format!("{adapter}: was trained with other added tokens than this trainer has; {remedy}");
            return Err(Error::invalid(Reason::BadModel, message));
        }
        let differs = self.growth.iter().zip(&trained.vocabulary_growth).any(|(own, saved)| own.seed != saved.seed);
        Ok(differs
            .then(|| format!("{adapter}: its vocabulary grew from another seed; the trainer keeps its frozen rows")))
    }
}
