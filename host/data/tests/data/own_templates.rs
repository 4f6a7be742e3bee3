//! Whatever a row holds is trained or reported, however the template treats it.

use std::fs;
use std::path::Path;

use fthost_types::Result;
use serde_json::{Value, json};

use crate::fixtures::{load_tokenizer, model_with_own_template, tokenize};

const PLAIN: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}\
                     {% if add_generation_prompt %}<assistant>{% endif %}";
/// This template never writes reasoning, and opens `<think>` in its generation prompt, as DeepSeek-R1's does.
const STRIPS_REASONING: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}</s>{% endfor %}\
                               {% if add_generation_prompt %}{{ '<assistant><think>\\n' }}{% endif %}";
/// This template writes the reasoning of the last message only, from a key of its own.
const LAST_REASONING_ONLY: &str = "{% for m in messages %}<{{ m.role }}>{% if m.thinking and loop.last %}({{ m.thinking }})\
                            {% endif %}{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}";
/// This template writes the system text only into a question that ends the chat, as Mistral's does.
const SYSTEM_IN_LAST: &str = "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]\
                              {% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}\
                              {{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}";

/// Reads messages from lines such as `user: Hi`.
fn messages_from_lines(lines: &[&str]) -> Vec<Value> {
    let message = |line: &&str| line.split_once(": ").map(|(role, text)| json!({ "role": role, "content": text }));
    lines.iter().map(|line| message(line).unwrap_or_else(|| serde_json::from_str(line).unwrap())).collect()
}

/// Returns the text of the first row that is kept, with its trained parts in ⟦ ⟧, and the notices.
pub fn trained_text_in(model: &Path, rows: &[Value], mut config: Value) -> Result<(String, Vec<String>)> {
    fs::write(model.join("rows.json"), json!(rows).to_string()).unwrap();
    config["dataset"] = json!(model.join("rows.json"));
    let (found, notices) = tokenize(model, config)?;
    let tokenizer = load_tokenizer(model, "llama")?;
    let ids = found[0]["input_ids"].as_array().unwrap().iter().map(|id| id.as_u64().unwrap() as u32);
    let tokens: Vec<_> = ids.zip(found[0]["labels"].as_array().unwrap().iter().map(|label| label != -100)).collect();
    let mut text = String::new();
    for run in tokens.chunk_by(|a, b| a.1 == b.1) {
        let part = tokenizer.decode(&Vec::from_iter(run.iter().map(|(id, _)| *id)))?;
        text += &if run[0].1 { format!("⟦{part}⟧") } else { part };
    }
    Ok((text, notices))
}

fn trained(template: &str, row: Value, config: Value) -> (String, Vec<String>) {
    trained_text_in(model_with_own_template(template).path(), &[row], config).unwrap()
}

/// Checks a chat's text, and that there is one notice for each of `causes`.
#[track_caller]
fn check(template: &str, messages: &[&str], config: Value, expected: &str, causes: &[&str]) {
    let (text, notices) = trained(template, json!({ "messages": messages_from_lines(messages) }), config);
    assert_eq!(text, expected);
    assert_eq!(notices.len(), causes.len(), "{notices:?}");
    assert!(notices.iter().zip(causes).all(|(notice, cause)| notice.contains(cause)), "{notices:?}");
}

#[test]
fn the_reasoning_of_the_trained_reply_is_trained_wherever_the_row_keeps_it() {
    for reply in [
        "assistant: <think>\nHm\n</think>\n\nNo",
        "assistant: Hm\n</think>\n\nNo",
        r#"{"role":"assistant","content":"No","reasoning_content":"Hm"}"#,
        r#"{"role":"assistant","content":"No","reasoning":"Hm"}"#,
        r#"{"role":"assistant","content":"No","thinking":"Hm"}"#,
    ] {
        let expected = "<user>Q</s><assistant><think>\n⟦Hm\n</think>\n\nNo</s>⟧";
        check(STRIPS_REASONING, &["user: Q", reply], json!({}), expected, &[]);
    }
    let reply = r#"{"role":"assistant","content":"No","reasoning_content":"Hm"}"#;
    check(LAST_REASONING_ONLY, &["user: Q", reply], json!({}), "<user>Q</s><assistant>⟦(Hm)No</s>⟧", &[]);
    let unanswered = "<user>Q</s><assistant>⟦(Hm)No</s>⟧<user>R</s>";
    check(LAST_REASONING_ONLY, &["user: Q", reply, "user: R"], json!({}), unanswered, &[]);
    let tagged = "<user>Q</s><assistant>⟦<think>\nHm\n</think>\n\nNo</s>⟧";
    check(PLAIN, &["user: Q", reply], json!({}), tagged, &["between <think> and </think>"]);
    let named = "<s>[INST]Q[/INST]⟦<think>\nHm\n</think>\n\nNo</s>⟧";
    check(PLAIN, &["user: Q", reply], json!({ "template": "ministral" }), named, &["between <think> and </think>"]);
}

#[test]
fn reasoning_that_is_left_out_is_counted_and_can_be_kept() {
    let reply = r#"{"role":"assistant","content":"No","reasoning_content":"Hm"}"#;
    let chat = ["user: Q", reply, "user: R", reply];
    let served = "<user>Q</s><assistant>⟦No</s>⟧<user>R</s><assistant>⟦(Hm)No</s>⟧";
    check(
        LAST_REASONING_ONLY,
        &chat,
        json!({}),
        served,
        &["in 1 of 1 rows, the template leaves out the reasoning of earlier"],
    );
    let kept = "<user>Q</s><assistant>⟦(Hm)No</s>⟧<user>R</s><assistant>⟦(Hm)No</s>⟧";
    check(LAST_REASONING_ONLY, &chat, json!({ "preserve_thinking": true }), kept, &[]);
    let without = "<user>Q</s><assistant>⟦No</s>⟧";
    check(PLAIN, &chat[..2], json!({ "enable_thinking": false }), without, &["enable_thinking is false"]);
    check(STRIPS_REASONING, &["user: Q", "assistant: No"], json!({}), without, &["without the \"<think>\\n\""]);

    for (config, cause) in [
        (json!({ "template": "qwen3", "enable_thinking": false }), "enable_thinking is false"),
        (json!({ "template": "qwen3", "mask_history": true }), "reasoning of earlier replies"),
    ] {
        let (_, notices) = trained(PLAIN, json!({ "messages": messages_from_lines(&chat) }), config);
        assert!(notices.len() == 1 && notices[0].contains(cause), "{notices:?}");
    }
}

#[test]
fn system_text_that_only_the_generation_prompt_has_is_trained_with() {
    let chat = ["system: S", "user: Q", "assistant: A", "user: R", "assistant: B"];
    check(SYSTEM_IN_LAST, &chat[..3], json!({}), "[INST]S: Q[/INST]⟦A</s>⟧", &[]);
    check(SYSTEM_IN_LAST, &chat, json!({}), "[INST]Q[/INST]⟦A</s>⟧[INST]S: R[/INST]⟦B</s>⟧", &[]);
}

#[test]
fn what_a_template_has_no_place_for_is_counted() {
    let no_system = PLAIN.replace("in messages", "in messages if m.role != 'system'");
    let answered = "<user>Q</s><assistant>⟦A</s>⟧";
    // The system text is a word that the template writes anyway.
    check(&no_system, &["system: user", "user: Q", "assistant: A"], json!({}), answered, &["leaves out system text"]);
    let question = r#"{"role":"user","content":"Q","name":"user","mood":"calm","train":true}"#;
    check(PLAIN, &[question, "assistant: A"], json!({}), answered, &["\"name\"", "\"mood\"", "\"train\""]);
    let named = "<s>[INST]Q[/INST]⟦A</s>⟧";
    check(
        PLAIN,
        &[question, "assistant: A"],
        json!({ "template": "ministral" }),
        named,
        &["\"name\"", "\"mood\"", "\"train\""],
    );
    let with_mood = PLAIN.replace("{{ m.content }}", "{{ m.mood }}{{ m.name }}{{ m.content }}");
    check(&with_mood, &[question, "assistant: A"], json!({}), "<user>calmuserQ</s><assistant>⟦A</s>⟧", &["\"train\""]);

    let call = r#"{"role":"assistant","content":"Wait","tool_calls":[{"function":{"name":"look","arguments":{}}}]}"#;
    let messages = messages_from_lines(&["system: S", "user: Q", call, "tool: T", "assistant: A"]);
    let row = json!({ "messages": messages, "tools": [{ "name": "look" }], "system": "Other", "reasoning": "Hm" });
    let (text, notices) = trained(PLAIN, row, json!({}));
    assert_eq!(text, "<system>S</s><user>Q</s><assistant>Wait</s><tool>T</s><assistant>⟦A</s>⟧");
    let causes =
        ["the system column is left out", "leaves out the tools", "leaves out tool calls", "\"reasoning\" is not read"];
    assert!(
        notices.len() == 4 && notices.iter().zip(causes).all(|(notice, cause)| notice.contains(cause)),
        "{notices:?}"
    );
}

#[test]
fn a_models_own_template_takes_messages_in_any_order_that_it_allows() {
    for (messages, expected) in [
        (&["assistant: A", "user: Q", "assistant: B"][..], "<assistant>⟦A</s>⟧<user>Q</s><assistant>⟦B</s>⟧"),
        (&["user: Q", "user: R", "assistant: A"], "<user>Q</s><user>R</s><assistant>⟦A</s>⟧"),
        (&["user: Q", "system: S", "assistant: A"], "<user>Q</s><system>S</s><assistant>⟦A</s>⟧"),
        (&["user: Q", "assistant: A", "assistant: B"], "<user>Q</s><assistant>⟦A</s>⟧<assistant>⟦B</s>⟧"),
        (&["user: Q", "assistant: A", "user: R"], "<user>Q</s><assistant>⟦A</s>⟧<user>R</s>"),
    ] {
        check(PLAIN, messages, json!({}), expected, &[]);
    }
    let unanswered = ["user: Q", "assistant: A", "user: R"];
    let last_only = "<user>Q</s><assistant>⟦A</s>⟧";
    check(PLAIN, &unanswered, json!({ "mask_history": true }), last_only, &["after the last reply are left out"]);

    let strict =
        format!("{{% if messages[0].role != 'user' %}}{{{{ raise_exception('User first.') }}}}{{% endif %}}{PLAIN}");
    let rows = [&["assistant: A"][..], &["user: Q", "assistant: A"]]
        .map(|chat| json!({ "messages": messages_from_lines(chat) }));
    for (config, cause) in [(json!({}), "User first."), (json!({ "template": "chatml" }), "out of turn")] {
        let (_, notices) = trained_text_in(model_with_own_template(&strict).path(), &rows, config).unwrap();
        assert!(
            notices.len() == 1 && notices[0].contains("dropped 1 of 2") && notices[0].contains(cause),
            "{notices:?}"
        );
    }
}

#[test]
fn nothing_inside_a_call_a_part_or_the_system_message_is_lost_in_silence() {
    let with_calls = PLAIN
        .replace("{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}");
    let expected = r#"<user>Q</s><assistant>⟦{"name": "f", "arguments": {"x": 1}}</s>⟧"#;
    for key in ["arguments", "args", "parameters", "input"] {
        let call = format!(r#"{{"role":"assistant","tool_calls":[{{"name":"f","{key}":{{"x":1}},"why":"Hm"}}]}}"#);
        check(&with_calls, &["user: Q", &call], json!({}), expected, &["\"why\""]);
    }
    let system = r#"{"role":"system","content":"","tools":[{"name":"f"}]}"#;
    let parts = r#"{"role":"assistant","content":[{"type":"text","text":"A","weight":0}]}"#;
    let causes = ["\"tools\"", "\"weight\""];
    check(PLAIN, &[system, "user: Q", parts], json!({}), "<system></s><user>Q</s><assistant>⟦A</s>⟧", &causes);
    check(PLAIN, &[system, "user: Q", parts], json!({ "template": "ministral" }), "<s>[INST]Q[/INST]⟦A</s>⟧", &causes);
}

#[test]
fn a_generation_prompt_that_closes_the_think_block_is_reported_with_a_remedy() {
    let closes = STRIPS_REASONING.to_owned() + "{{ '</think>' if add_generation_prompt and not enable_thinking }}";
    let chat = ["user: Q", "assistant: <think>\nHm\n</think>\n\nNo"];
    let trained = "<user>Q</s><assistant>⟦<think>\nHm\n</think>\n\nNo</s>⟧";
    check(&closes, &chat, json!({}), trained, &["between <think>", "set `enable_thinking: true`"]);
    let opened = "<user>Q</s><assistant><think>\n⟦Hm\n</think>\n\nNo</s>⟧";
    check(&closes, &chat, json!({ "enable_thinking": true }), opened, &[]);
}

#[test]
fn a_header_that_ends_every_chat_is_not_trained() {
    let always_prompts = PLAIN.replace("if add_generation_prompt", "if true");
    let expected = "<user>Q</s><assistant>⟦A</s>⟧<user>R</s><assistant>⟦B</s>⟧<assistant>";
    check(&always_prompts, &["user: Q", "assistant: A", "user: R", "assistant: B"], json!({}), expected, &[]);
}

#[test]
fn every_usual_key_masks_a_reply() {
    for flag in
        [r#""weight":0"#, r#""loss":false"#, r#""train":false"#, r#""trainable":false"#, r#""training":"False""#]
    {
        let masked = format!(r#"{{"role":"assistant","content":"A",{flag}}}"#);
        let expected = "<user>Q</s><assistant>A</s><user>R</s><assistant>⟦B</s>⟧";
        check(PLAIN, &["user: Q", &masked, "user: R", "assistant: B"], json!({}), expected, &[]);
    }
}

#[test]
fn a_prompt_and_a_completion_of_messages_are_one_chat_in_which_the_completion_is_trained() {
    let prompt = json!(messages_from_lines(&["system: S", "user: Q", "assistant: A", "user: R"]));
    let completion = json!(messages_from_lines(&["assistant: B"]));
    for row in [
        json!({ "prompt": prompt, "completion": completion }),
        json!({ "prompt": prompt, "completion": "B" }),
        json!({ "prompt": prompt.to_string(), "completion": completion.to_string() }),
    ] {
        let expected = "<system>S</s><user>Q</s><assistant>A</s><user>R</s><assistant>⟦B</s>⟧";
        assert_eq!(trained(PLAIN, row, json!({})), (expected.to_owned(), Vec::new()));
    }
}

#[test]
fn a_chat_with_tools_gets_the_tool_use_template_and_pythons_json() {
    let tool_use = format!(
        "{{% for t in tools %}}{{{{ t | tojson(sort_keys=true, separators=(',', ':'), ensure_ascii=true) }}}}\
         {{{{ t.step }}}}{{% endfor %}}{PLAIN}"
    );
    let listed = model_with_own_template(PLAIN);
    let templates = json!([{ "name": "default", "template": PLAIN }, { "name": "tool_use", "template": tool_use }]);
    fs::write(listed.path().join("tokenizer_config.json"), json!({ "chat_template": templates }).to_string()).unwrap();
    let in_files = model_with_own_template("{{ raise_exception('The files come first.') }}");
    fs::write(in_files.path().join("chat_template.jinja"), PLAIN).unwrap();
    fs::create_dir(in_files.path().join("additional_chat_templates")).unwrap();
    fs::write(in_files.path().join("additional_chat_templates/tool_use.jinja"), &tool_use).unwrap();

    let messages = messages_from_lines(&["user: Q", "assistant: A"]);
    for model in [listed, in_files] {
        let text = |row: Value| trained_text_in(model.path(), &[row], json!({})).unwrap().0;
        assert_eq!(text(json!({ "messages": messages })), "<user>Q</s><assistant>⟦A</s>⟧");
        let with_tools = json!({ "messages": messages, "tools": r#"[{"step": 0.00001, "name": "é"}]"# });
        assert_eq!(text(with_tools), r#"{"name":"\u00e9","step":1e-05}1e-05<user>Q</s><assistant>⟦A</s>⟧"#);
    }
}

#[test]
fn falling_back_to_the_empty_template_is_reported() {
    let model = model_with_own_template(PLAIN);
    fs::write(model.path().join("tokenizer_config.json"), "{}").unwrap();
    let rows = [json!({ "prompt": "Q", "completion": "A" })];
    let (text, notices) = trained_text_in(model.path(), &rows, json!({})).unwrap();
    assert!(text == "Q⟦A⟧" && notices.len() == 1 && notices[0].contains("`template: empty`"), "{text} {notices:?}");
    assert_eq!(trained_text_in(model.path(), &rows, json!({ "template": "empty" })).unwrap().1, [""; 0]);
}

/// This template writes reasoning only before tool calls, in tags of its own, and ends calls with a token of their own.
/// Gemma 4's does both.
const REASONS_BEFORE_CALLS: &str = "{% for m in messages %}<{{ m.role }}>{% if m.tool_calls %}\
    {% if m.reasoning %}<thought>{{ m.reasoning }}<done>{% endif %}\
    {% for call in m.tool_calls %}<call>{{ call.function.name }}<|eot_id|>{% endfor %}<|eom_id|>\
    {% else %}{{ m.content }}</s>{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}";

#[test]
fn reasoning_gets_the_tags_that_the_template_writes_before_calls() {
    let reply = r#"{"role":"assistant","content":"No","reasoning_content":"Hm"}"#;
    let expected = "<user>Q</s><assistant>⟦<thought>Hm<done>No</s>⟧";
    check(REASONS_BEFORE_CALLS, &["user: Q", reply], json!({}), expected, &[]);
}

#[test]
fn think_tags_in_a_reply_are_reported_if_the_template_marks_reasoning_otherwise() {
    let messages = ["user: Q", "assistant: <think>Hm</think>No"];
    let expected = "<user>Q</s><assistant>⟦<think>Hm</think>No</s>⟧";
    for template in [REASONS_BEFORE_CALLS, LAST_REASONING_ONLY] {
        check(template, &messages, json!({}), expected, &["trained as part of the answer"]);
    }
    check(PLAIN, &messages, json!({}), expected, &[]);
}

#[test]
fn sampling_stops_at_the_token_that_ends_all_calls_but_not_at_one_that_ends_each() {
    let stop_tokens = |template: &str| {
        let encoder = crate::serving::encoder(model_with_own_template(template).path(), json!({}));
        assert_eq!(encoder.eos_override(), None);
        encoder.tokenizer().decode(&encoder.stop_ids()).unwrap()
    };
    assert_eq!(stop_tokens(REASONS_BEFORE_CALLS), "</s><|eom_id|>");
    assert_eq!(stop_tokens(&REASONS_BEFORE_CALLS.replace("<|eom_id|>", "")), "</s>");
}
