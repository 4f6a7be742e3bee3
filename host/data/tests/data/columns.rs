//! `dataset_columns` names any columns, and the advice that suggests it works.

use serde_json::json;

use crate::fixtures::Project;

#[test]
fn the_advised_line_reads_the_right_columns() {
    let chat = "<u>Late again<a>⟦1<e>⟧";
    for (stage, file, expected) in [
        ("sft", "text,label\nLate again,1\n", chat),
        ("sft", "id,label,text\n7,1,Late again\n", chat),
        ("sft", "ticket,queue\nLate again,1\n", chat),
        ("sft", "review,rating\nLate again,1\n", chat),
        ("sft", "\"Ticket, as sent\",Class\nLate again,1\n", chat),
        ("dpo", "ask,bad,good\na,c,b\n", "<u>a<a>⟦b<e>⟧ | <u>a<a>⟦c<e>⟧"),
        ("kto", "ask,said,liked\na,b,FALSE\n", "false <u>a<a>⟦b<e>⟧ | <u>a<a>⟦b<e>⟧"),
        ("pt\npacking: false", "id,body\n7,Late again\n", "⟦Late again<|im_end|>⟧"),
    ] {
        let project = Project::with_file("rows.csv", file);
        let error = project.run(&format!("stage: {stage}")).unwrap_err().message;
        assert!(!error.contains("stage: pt"), "{error}");
        let line = error.rsplit('`').nth(1).unwrap();
        let keys = format!("stage: {stage}\n{line}");
        assert_eq!(project.run(&keys).unwrap().0, [expected], "{error}");
    }
}

#[test]
fn a_mapping_names_some_roles_and_leaves_the_others_to_familiar_names() {
    let project = Project::with_rows(&[json!({ "question": "a", "answer": "b", "spam": true, "rules": "Be brief" })]);
    let system = "<|im_start|>system\nBe brief<e>";
    for (columns, expected) in [
        ("{response: spam}", "<u>a<a>⟦true<e>⟧".to_owned()),
        ("{system: rules}", format!("{system}<u>a<a>⟦b<e>⟧")),
        ("{prompt: answer, completion: question}", "<u>b<a>⟦a<e>⟧".to_owned()),
        ("[rules, answer]", "<u>Be brief<a>⟦b<e>⟧".to_owned()),
    ] {
        let keys = format!("dataset_columns: {columns}");
        assert_eq!(project.run(&keys).unwrap().0, std::slice::from_ref(&expected));
        assert_eq!(project.guest(&keys).unwrap(), [expected]);
    }
}

#[test]
fn a_wrong_column_or_role_is_named() {
    let project = Project::with_rows(&[json!({ "question": "a", "answer": "b" })]);
    for (columns, cause) in [
        ("question,anser", "\"anser\" is missing or empty"),
        ("a,b,c", "stage sft expects the columns for prompt,response or for messages"),
        ("{question: prompt}", "\"question\" is not a role in stage sft"),
        ("{chosen: answer}", "\"chosen\" is not a role in stage sft"),
        ("{messages: a, prompt: b}", "messages and prompt cannot both be read"),
    ] {
        let error = project.run(&format!("dataset_columns: {columns}")).unwrap_err().message;
        assert!(error.contains(cause), "{error}");
    }
    assert!(project.run("dataset_columns: {system: rules}").unwrap().1.contains("no row has the column \"rules\""));
}

#[test]
fn among_several_datasets_one_with_familiar_columns_keeps_them() {
    let project = Project::with_rows(&[json!({ "question": "a", "answer": "b" })]);
    std::fs::write(project.path("tickets.csv"), "ticket,label\nc,2.5\n").unwrap();
    let (rows, notices) = project.run("dataset: rows.jsonl,tickets.csv\ndataset_columns: ticket,label").unwrap();
    assert_eq!(rows, ["<u>a<a>⟦b<e>⟧", "<u>c<a>⟦2.5<e>⟧"]);
    assert!(notices.starts_with("rows.jsonl: dataset_columns is not applied"), "{notices}");
}

#[test]
fn a_query_or_a_history_that_is_named_beside_messages_is_refused() {
    let messages = json!([{ "role": "user", "content": "a" }, { "role": "assistant", "content": "b" }]);
    let project = Project::with_rows(&[json!({ "messages": messages, "label": true, "notes": "c" })]);
    for stage in ["sft", "kto"] {
        for role in ["query", "history"] {
            let error =
                project.run(&format!("stage: {stage}\ndataset_columns: {{{role}: notes}}")).unwrap_err().message;
            assert!(error.contains("\"notes\" has no place beside a prompt of messages"), "{error}");
        }
    }
}
