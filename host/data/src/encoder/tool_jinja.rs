//! The part of a named template's Jinja that describes tools and writes calls. It mirrors `templates/tools.rs`.

use serde_json::json;

use crate::templates::gemma4_tools::QUOTE;
use crate::templates::tools::{GLM_AFTER_TOOL, LFM2_CALL_LIST, ToolFormat};

/// These macros mirror `templates/gemma4_tools.rs`.
const GEMMA4_MACROS: &str = include_str!("gemma4_tools.jinja");

/// Returns a Jinja string literal. JSON's escapes mean the same there, so no text can end the literal early.
pub fn literal(text: &str) -> String {
    json!(text).to_string()
}

/// Returns the statements that add the description of `tool` to `ns.tools`. `function` is the tool without its wrapper.
fn describe_tool(format: ToolFormat) -> Vec<String> {
    let add = |expression: &str| format!("set ns.tools = ns.tools + {expression}");
    let separator = literal(format.tool_separator());
    let add_after_separator = |text: &str| vec![add(&format!("('' if loop.first else {separator}) + {text}"))];
    match format {
        ToolFormat::Plain => vec![
            add(r"'> Tool Name: ' + function['name'] + '\nTool Description: ' + function.get('description', '')"),
            add(r"'\nTool Args:\n'"),
            "set parameters = function.get('parameters', {})".to_owned(),
            "for name, schema in parameters.get('properties', {}).items()".to_owned(),
            "set type = schema.get('type', '')".to_owned(),
            add(r#"'  - ' + name + ' (' + (type if type is string else "['" + (type | join("', '")) + "']")"#),
            add("(', required' if name in parameters.get('required', []) else '')"),
            add("'): ' + schema.get('description', '')"),
            "for value in schema.get('enum', [])".to_owned(),
            add("(', should be one of [' if loop.first else ', ') + (value if value is string else value | tojson)"),
            add("(']' if loop.last else '')"),
            "endfor".to_owned(),
            "if 'items' in schema".to_owned(),
            add("', where each item should be ' + (schema['items'].get('type', '') | string)"),
            "endif".to_owned(),
            add(r"'\n'"),
            "endfor".to_owned(),
            add(r"'\n'"),
        ],
        ToolFormat::Glm => vec![add(&format!(
            r"'\n\n## ' + function['name'] + '\n\n' + (function | tojson(indent=4)) + {}",
            literal(GLM_AFTER_TOOL)
        ))],
        ToolFormat::Llama3 => vec![add(r"(wrapped | tojson(indent=4)) + '\n\n'")],
        ToolFormat::Mistral | ToolFormat::Qwen => add_after_separator("(wrapped | tojson)"),
        ToolFormat::Gemma4 => add_after_separator("declaration_of(function)"),
        ToolFormat::Lfm2 | ToolFormat::Qwen35 => add_after_separator("(function | tojson)"),
        ToolFormat::Phi4Mini => add_after_separator("(tool | tojson)"),
    }
}

/// Returns the statements that add the tools to `ns.system`.
pub fn tool_statements(format: ToolFormat) -> Vec<String> {
    // The instructions are cut open at two placeholders, which JSON writes as these escapes.
    let instructions = literal(&format.wrap_in_instructions("\u{1}", "\u{2}"))
        .replace(r"\u0001", r#"" + (ns.names | join(', ')) + ""#)
        .replace(r"\u0002", r#"" + ns.tools + ""#);
    let before = [
        "if tools",
        "for tool in tools",
        "set function = tool['function'] if 'function' in tool else tool",
        "set is_wrapped = 'function' in tool or tool.get('type') == 'function'",
        "set wrapped = tool if is_wrapped else {'type': 'function', 'function': tool}",
        "set ns.names = ns.names + [function['name']]",
    ];
    let after = ["endfor".to_owned(), format!("set ns.system = ns.system + {instructions}"), "endif".to_owned()];
    before.map(String::from).into_iter().chain(describe_tool(format)).chain(after).collect()
}

/// Returns the macros that the statements for `format` call.
pub fn macros(format: ToolFormat) -> String {
    if format == ToolFormat::Gemma4 { GEMMA4_MACROS.replace("QUOTE", &literal(QUOTE)) } else { String::new() }
}

/// Returns the statements that add to `ns.text` the call of `function` with `arguments`.
fn write_call(format: ToolFormat) -> Vec<String> {
    let add = |expression: &str| format!("set ns.text = ns.text + {expression}");
    let object = |key| format!(r#"'{{"name": ' + (function['name'] | tojson) + ', "{key}": ' + arguments + '}}'"#);
    match format {
        ToolFormat::Plain | ToolFormat::Phi4Mini => {
            vec![add(r"'Action: ' + function['name'] + '\nAction Input: ' + arguments")]
        }
        // llama.cpp takes a template with this marker in single quotes for Google's, and then withholds tools' results.
        ToolFormat::Gemma4 => {
            vec![add(r#""<|tool_call>call:" + function['name'] + value_of(arguments) + '<tool_call|>'"#)]
        }
        ToolFormat::Glm => vec![add(r"function['name'] + '\n' + arguments")],
        ToolFormat::Lfm2 => vec![
            add("function['name'] + '('"),
            "for key, value in arguments.items()".to_owned(),
            add("('' if loop.first else ', ') + key + '='"),
            add(r#"('"' + value + '"' if value is string else value | tojson)"#),
            "endfor".to_owned(),
            add("')'"),
        ],
        ToolFormat::Llama3 => vec![add(&object("parameters"))],
        ToolFormat::Mistral => vec![add(&object("arguments"))],
        ToolFormat::Qwen => vec![add(&format!(r"'<tool_call>\n' + {} + '\n</tool_call>'", object("arguments")))],
        ToolFormat::Qwen35 => vec![
            add(r"'<tool_call>\n<function=' + function['name'] + '>\n'"),
            "for key, value in arguments.items()".to_owned(),
            add(r"'<parameter=' + key + '>\n' + (value if value is string else value | tojson) + '\n</parameter>\n'"),
            "endfor".to_owned(),
            add(r"'</function>\n</tool_call>'"),
        ],
    }
}

/// Returns the statements that add a reply's `calls` to `ns.text`.
pub fn call_statements(format: ToolFormat) -> Vec<String> {
    let is_list = match format {
        ToolFormat::Llama3 => "calls | length > 1",
        ToolFormat::Lfm2 | ToolFormat::Mistral => "true",
        _ => "false",
    };
    let open = literal(if format == ToolFormat::Lfm2 { LFM2_CALL_LIST.open } else { "[" });
    let close = literal(if format == ToolFormat::Lfm2 { LFM2_CALL_LIST.close } else { "]" });
    let between = literal(if format == ToolFormat::Gemma4 { "" } else { "\n" });
    let prepare_arguments = if format.lists_arguments() {
        "set arguments = arguments if arguments is mapping else raise_exception('A call needs an object of arguments.')"
    } else {
        "set arguments = arguments if arguments is string else arguments | tojson"
    };
    let mut statements = vec![
        "for tool_call in calls".to_owned(),
        "set function = tool_call['function'] if 'function' in tool_call else tool_call".to_owned(),
        "set arguments = function.get('arguments', {})".to_owned(),
        prepare_arguments.to_owned(),
        format!("set is_list = {is_list}"),
        "if loop.first".to_owned(),
        format!(r"set ns.text = ns.text + ('\n' if message['content'] else '') + ({open} if is_list else '')"),
        "else".to_owned(),
        format!("set ns.text = ns.text + (', ' if is_list else {between})"),
        "endif".to_owned(),
    ];
    statements.extend(write_call(format));
    statements.push(format!("set ns.text = ns.text + ({close} if is_list and loop.last else '')"));
    statements.push("endfor".to_owned());
    statements
}
