//! A reference model and a reward model from the hub.

use super::Lab;
use crate::preference::with_preferences;
use crate::train::losses;

#[test]
fn a_ref_model_and_its_adapter_come_from_the_hub() {
    let lab = Lab::of(with_preferences("llama"));
    lab.hub.publish("lab/reference", lab.work.listing("qwen2/model"));
    lab.hub.publish("lab/adapter", lab.work.listing("qwen2/adapter"));
    let train = |keys: &str| losses(&lab.ask(&format!("train train.yaml max_steps=1 {keys}")).ok());
    assert_eq!(
        train("ref_model=lab/reference ref_model_adapters=lab/adapter"),
        train("ref_model=qwen2/model ref_model_adapters=qwen2/adapter")
    );
}

#[test]
fn a_value_head_comes_from_the_hub_with_its_adapter_or_its_model() {
    let lab = Lab::of(with_preferences("llama"));
    lab.hub.publish("lab/adapter", lab.work.listing("adapter"));
    lab.ask("export train.yaml export_dir=merged").ok();
    lab.hub.publish("lab/merged", lab.work.listing("merged"));
    let eval_loss =
        |keys: &str| lab.ask(&format!("train train.yaml stage=rm do_train=false {keys}")).ok()["eval_loss"].clone();
    assert_eq!(eval_loss("adapter_name_or_path=lab/adapter"), eval_loss(""));
    let of_model = |name: &str| eval_loss(&format!("adapter_name_or_path=null model_name_or_path={name}"));
    assert_eq!(of_model("lab/merged"), of_model("merged"));
}
