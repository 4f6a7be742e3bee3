//! The keys of the stages that train on preferences: `dpo`, `kto` and `rm`.

use std::path::PathBuf;

use fthost_types::{DpoConfig, Error, PreferenceLoss, Reason, Result};

use super::Settings;
use super::data::Stage;
use super::model::{ModelSettings, QuantizationBits};
use crate::fields::Fields;
use crate::keys::is_noop;

/// The keys that DPO and KTO both read, each with its default.
const SHARED_KEYS: &[(&str, Option<&str>)] = &[("pref_beta", Some("0.1")), ("pref_ftx", Some("0"))];
const DPO_KEYS: &[(&str, Option<&str>)] = &[
    ("pref_loss", Some("sigmoid")),
    ("dpo_label_smoothing", Some("0")),
    ("simpo_gamma", Some("0.5")),
    ("pref_bco_weight", Some("0")),
    ("ld_alpha", Some("1")),
];
const KTO_KEYS: &[(&str, Option<&str>)] = &[("kto_chosen_weight", Some("1")), ("kto_rejected_weight", Some("1"))];
const REFERENCE_KEYS: &[(&str, Option<&str>)] =
    &[("ref_model", None), ("ref_model_adapters", None), ("ref_model_quantization_bit", Some("none"))];

/// A key that the stage or its loss does not read has its default here.
#[derive(Clone, Debug, PartialEq)]
pub struct PreferenceSettings {
    /// The loss of the stage `dpo`. KTO shares its `beta` and its `sft_weight`.
    pub dpo: DpoConfig,
    /// The weight of a desirable reply's loss in KTO (`kto_chosen_weight`, default 1).
    pub kto_chosen_weight: f64,
    /// The weight of an undesirable reply's loss in KTO (`kto_rejected_weight`, default 1).
    pub kto_rejected_weight: f64,
    /// Whether the loss compares the policy with a reference. No key sets this; it follows from the stage and the loss.
    pub uses_reference: bool,
    /// The reference, if it is not the policy's own model with the adapter switched off.
    pub ref_model: Option<RefModelSettings>,
}

/// A reference model that is apart from the policy.
#[derive(Clone, Debug, PartialEq)]
pub struct RefModelSettings {
    /// The model's folder, or its `owner/name` on the hub (`ref_model`).
    pub name_or_path: String,
    /// The adapters to apply to it, in order (`ref_model_adapters`).
    pub adapters: Vec<PathBuf>,
    /// The quantization of its weights (`ref_model_quantization_bit`). It does not follow `quantization_bit`.
    pub bits: Option<QuantizationBits>,
}

/// Refuses `stage: ppo`, with advice that the list of supported stages cannot give.
pub(super) fn refuse_ppo(fields: &Fields) -> Result<()> {
    if fields.0.get("stage").is_none_or(|stage| stage != "ppo") {
        return Ok(());
    }
    Err(Error::unsupported(
        "stage: \"ppo\" is not supported; for reinforcement learning, start from the experiment in examples/grpo, \
         which can take its rewards from a model trained with `stage: rm`",
    ))
}

/// Removes `keys` unread, whatever their values are, and adds a notice that names those which are not at their
/// defaults.
fn ignore(fields: &mut Fields, keys: &[(&str, Option<&str>)], why: &str, notices: &mut Vec<String>) {
    let mut ignored = Vec::new();
    for (key, default) in keys {
        if fields.0.remove(*key).is_some_and(|value| !is_noop(&value, *default)) {
            ignored.push(*key);
        }
    }
    if !ignored.is_empty() {
        notices.push(format!("{} ignored: {why}", ignored.join(", ")));
    }
}

impl PreferenceSettings {
    pub(super) fn read(fields: &mut Fields, stage: Stage, notices: &mut Vec<String>) -> Result<Self> {
        let unread_keys = match stage {
            Stage::Dpo => KTO_KEYS.to_vec(),
            Stage::Kto => DPO_KEYS.to_vec(),
            Stage::Sft | Stage::Pt | Stage::Rm => [SHARED_KEYS, DPO_KEYS, KTO_KEYS, REFERENCE_KEYS].concat(),
        };
        ignore(fields, &unread_keys, &format!("the loss of stage {} has no such setting", stage.name()), notices);

        let dpo = read_dpo(fields, notices)?;
        Ok(Self {
            dpo,
            kto_chosen_weight: fields.non_negative("kto_chosen_weight")?.unwrap_or(1.0),
            kto_rejected_weight: fields.non_negative("kto_rejected_weight")?.unwrap_or(1.0),
            uses_reference: stage == Stage::Kto || (stage == Stage::Dpo && dpo.loss.uses_reference()),
            ref_model: RefModelSettings::read(fields)?,
        })
    }
}

fn read_dpo(fields: &mut Fields, notices: &mut Vec<String>) -> Result<DpoConfig> {
    let default = DpoConfig::default();
    if fields.0.get("pref_loss").is_some_and(|loss| loss == "kto_pair") {
        let message = "pref_loss: \"kto_pair\" is not supported; use `pref_loss: sigmoid`, which is what LLaMA-Factory \
                       trains under that name";
        return Err(Error::unsupported(message));
    }
    let losses = PreferenceLoss::ALL.map(|loss| (loss.name(), loss));
    let loss = fields.choice("pref_loss", &losses)?.unwrap_or(default.loss);
    if loss != PreferenceLoss::Simpo {
        ignore(fields, &[("simpo_gamma", Some("0.5"))], "it needs `pref_loss: simpo`", notices);
    }
    if !loss.uses_reference() {
        let keys = [REFERENCE_KEYS, &[("pref_bco_weight", Some("0"))]].concat();
        ignore(fields, &keys, &format!("`pref_loss: {}` has no reference model", loss.name()), notices);
    }

    if fields.non_negative("pref_bco_weight")?.is_some_and(|weight| weight > 0.0) {
        return Err(Error::unsupported("pref_bco_weight: adding BCO's loss is not supported; remove the key"));
    }
    if fields.non_negative("ld_alpha")?.is_some_and(|alpha| alpha != 1.0) {
        let remedy = "remove the key. To keep a reply's length from counting, set `pref_loss: simpo`";
        return Err(Error::unsupported(format!("ld_alpha: LD-DPO is not supported; {remedy}")));
    }
    let label_smoothing = fields.fraction("dpo_label_smoothing")?.unwrap_or(default.label_smoothing);
    if label_smoothing > 0.0 && loss != PreferenceLoss::Sigmoid {
        let found = format!("`pref_loss: {}` has no label smoothing", loss.name());
        let message = format!("dpo_label_smoothing: {found}; remove the key, or set `pref_loss: sigmoid`");
        return Err(Error::invalid(Reason::BadValue, message));
    }
    Ok(DpoConfig {
        loss,
        label_smoothing,
        beta: fields.positive("pref_beta")?.unwrap_or(default.beta),
        sft_weight: fields.non_negative("pref_ftx")?.unwrap_or(default.sft_weight),
        simpo_gamma: fields.number("simpo_gamma", "a number", |_| true)?.unwrap_or(default.simpo_gamma),
    })
}

impl RefModelSettings {
    fn read(fields: &mut Fields) -> Result<Option<Self>> {
        let adapters = fields.names("ref_model_adapters")?.unwrap_or_default();
        let choices = [("4", Some(QuantizationBits::Four)), ("8", Some(QuantizationBits::Eight)), ("none", None)];
        let bits = fields.choice("ref_model_quantization_bit", &choices)?.flatten();
        if let Some(name_or_path) = fields.name("ref_model")? {
            return Ok(Some(Self { name_or_path, adapters: adapters.into_iter().map(PathBuf::from).collect(), bits }));
        }
        let key = match (adapters.is_empty(), bits) {
            (true, None) => return Ok(None),
            (false, _) => "ref_model_adapters",
            (true, Some(_)) => "ref_model_quantization_bit",
        };
        let message = format!("{key}: needs ref_model; set that too, if only to the same model as model_name_or_path");
        Err(Error::invalid(Reason::MissingKey, message))
    }
}

impl Settings {
    /// Returns the settings of a job that evaluates `ref_model`, if the run needs one. That model shares the policy's
    /// precision, offloading, RoPE scaling and new tokens.
    pub fn of_ref_model(&self) -> Result<Option<Self>> {
        if !self.trains() && !self.evaluation.at_end {
            return Ok(None);
        }
        let Some(RefModelSettings { name_or_path, mut adapters, bits }) = self.preference.ref_model.clone() else {
            return Ok(None);
        };
        let mut settings = Self::parse("{model_name_or_path: replaced, do_eval: true}")?;
        settings.model = ModelSettings {
            // A revision belongs to one repository.
            revision: self.model.revision.clone().filter(|_| name_or_path == self.model.name_or_path),
            name_or_path,
            adapter: adapters.pop(),
            creates_adapter: false,
            merged: adapters,
            bits,
            ..self.model.clone()
        };
        settings.vocabulary = self.vocabulary.clone();
        settings.data.cutoff_len = self.data.cutoff_len;
        settings.train.seed = self.train.seed;
        Ok(Some(settings))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(keys: &str) -> Result<Settings> {
        Settings::parse(&format!("{{model_name_or_path: m, {keys}}}"))
    }

    #[test]
    fn each_key_changes_the_settings_or_is_refused_or_gets_a_notice() {
        let changes = [
            "pref_beta: 0.3",
            "pref_ftx: 0.3",
            "pref_bco_weight: 0.3",
            "dpo_label_smoothing: 0.3",
            "simpo_gamma: 0.3",
            "ld_alpha: 0.3",
            "kto_chosen_weight: 0.3",
            "kto_rejected_weight: 0.3",
            "ref_model: other",
            "ref_model_adapters: other",
            "ref_model_quantization_bit: 4",
        ];
        // Each letter is the fate of one change: it is Honoured, is Refused, or gets a Notice.
        for (stage, fates) in [
            ("stage: sft", "NNNNNNNNNNN"),
            ("stage: pt", "NNNNNNNNNNN"),
            ("stage: rm", "NNNNNNNNNNN"),
            ("stage: kto", "HHNNNNHHHRR"),
            ("stage: dpo", "HHRHNRNNHRR"),
            ("stage: dpo, pref_loss: hinge", "HHRRNRNNHRR"),
            ("stage: dpo, pref_loss: ipo", "HHRRNRNNHRR"),
            ("stage: dpo, pref_loss: orpo", "HHNRNRNNNNN"),
            ("stage: dpo, pref_loss: simpo", "HHNRHRNNNNN"),
        ] {
            let usual = parse(stage).unwrap().preference;
            let fate_of = |change: &str| {
                let (key, _) = change.split_once(':').unwrap();
                match parse(&format!("{stage}, {change}")) {
                    Err(error) if error.message.starts_with(key) => 'R',
                    Ok(found) if found.preference != usual && found.notices.is_empty() => 'H',
                    Ok(found) if found.preference == usual && found.notices.concat().starts_with(key) => 'N',
                    other => panic!("{stage}, {change}: {other:?}"),
                }
            };
            assert_eq!(String::from_iter(changes.map(fate_of)), fates, "{stage}");
        }
    }

    #[test]
    fn a_loss_that_dpo_refuses_is_only_ignored_in_another_stage() {
        assert!(parse("stage: dpo, pref_loss: kto_pair").unwrap_err().message.contains("pref_loss: sigmoid"));
        assert!(parse("stage: kto, pref_loss: kto_pair").unwrap().notices[0].starts_with("pref_loss ignored"));
    }

    #[test]
    fn ppo_points_to_the_grpo_example() {
        assert!(parse("stage: ppo, reward_model: r").unwrap_err().message.contains("examples/grpo"));
    }

    #[test]
    fn a_ref_model_has_its_own_adapters_and_quantization() {
        let policy = "stage: dpo, do_train: true, bf16: true, quantization_bit: 4, model_revision: v1";
        let settings = parse(&format!("{policy}, ref_model: r, ref_model_adapters: [a, b]")).unwrap();
        let reference = settings.of_ref_model().unwrap().unwrap();
        assert!(!reference.trains());
        let expected = Settings::parse("{model_name_or_path: r, adapter_name_or_path: [a, b], bf16: true}").unwrap();
        assert_eq!(reference.model, expected.model);
    }

    #[test]
    fn double_quantization_applies_to_a_ref_model_of_4_bits_beside_an_unquantized_policy() {
        let keys = "stage: dpo, ref_model: r, ref_model_quantization_bit: 4, double_quantization: false";
        let settings = parse(keys).unwrap();
        assert!(!settings.of_ref_model().unwrap().unwrap().model.double_quantization);
        assert_eq!(settings.notices, Vec::<String>::new());
    }
}
