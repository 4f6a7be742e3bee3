//! Translates a named template into Jinja, including its tools and reasoning, so that a server writes what was trained.
//!
//! The translation mirrors `named_template.rs`. It gathers the pieces that training tokenizes one at a time, and joins
//! them at the end. It keeps to the Jinja that both transformers and llama.cpp run.

use serde_json::json;

use super::Encoder;
use crate::message::THINK_TAGS;
use crate::templates::Runtime;
use crate::templates::named::{NamedTemplate, Piece};
use crate::templates::tools::{GLM_AFTER_TOOL, ToolFormat};

/// Returns a Jinja string literal. JSON's escapes mean the same there, so no text can end the literal early.
fn literal(text: &str) -> String {
    json!(text).to_string()
}

/// Returns the statements that add the description of `tool` to `ns.tools`. `function` is the tool without its wrapper.
fn describe_tool(format: ToolFormat) -> Vec<String> {
    let add = |expression: &str| format!("set ns.tools = ns.tools + {expression}");
    match format {
        ToolFormat::Plain => vec![
            add(r"'> Tool Name: ' + function['name'] + '\nTool Description: ' + function.get('description', '')"),
            add(r"'\nTool Args:\n'"),
            "set parameters = function.get('parameters', {})".to_owned(),
            "for name, schema in parameters.get('properties', {}).items()".to_owned(),
            "set type = schema.get('type', '')".to_owned(),
            add("'  - ' + name + ' (' + (type if type is string else type | tojson)"),
            add(
                "(', required' if name in parameters.get('required', []) else '') + '): ' + schema.get('description', '')",
            ),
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
        ToolFormat::Mistral | ToolFormat::Qwen => {
            vec![add(&format!("('' if loop.first else {}) + (wrapped | tojson)", literal(format.tool_separator())))]
        }
    }
}

/// Returns the statements that add the tools to `ns.system`.
fn tool_statements(format: ToolFormat) -> Vec<String> {
    // The instructions are cut open at two placeholders, which JSON writes as these escapes.
    let instructions = literal(&format.wrap_in_instructions("\u{1}", "\u{2}"))
        .replace(r"\u0001", r#"" + (ns.names | join(', ')) + ""#)
        .replace(r"\u0002", r#"" + ns.tools + ""#);
    let before = [
        "if tools",
        "for tool in tools",
        "set function = tool['function'] if 'function' in tool else tool",
        "set wrapped = tool if 'function' in tool else {'type': 'function', 'function': tool}",
        "set ns.names = ns.names + [function['name']]",
    ];
    let after = ["endfor".to_owned(), format!("set ns.system = ns.system + {instructions}"), "endif".to_owned()];
    before.map(String::from).into_iter().chain(describe_tool(format)).chain(after).collect()
}

/// Returns the statements that add a reply's `calls` to `ns.text`.
fn call_statements(format: ToolFormat) -> Vec<String> {
    let object = |key| format!(r#"'{{"name": ' + (function['name'] | tojson) + ', "{key}": ' + arguments + '}}'"#);
    let (call, is_list) = match format {
        ToolFormat::Plain => (r"'Action: ' + function['name'] + '\nAction Input: ' + arguments".to_owned(), "false"),
        ToolFormat::Glm => (r"function['name'] + '\n' + arguments".to_owned(), "false"),
        ToolFormat::Llama3 => (object("parameters"), "calls | length > 1"),
        ToolFormat::Mistral => (object("arguments"), "true"),
        ToolFormat::Qwen => (format!(r"'<tool_call>\n' + {} + '\n</tool_call>'", object("arguments")), "false"),
    };
    vec![
        "for tool_call in calls".to_owned(),
        "set function = tool_call['function'] if 'function' in tool_call else tool_call".to_owned(),
        "set arguments = function.get('arguments', {})".to_owned(),
        "set arguments = arguments if arguments is string else arguments | tojson".to_owned(),
        format!("set is_list = {is_list}"),
        "if loop.first".to_owned(),
        r"set ns.text = ns.text + ('\n' if message['content'] else '') + ('[' if is_list else '')".to_owned(),
        "else".to_owned(),
        r"set ns.text = ns.text + (', ' if is_list else '\n')".to_owned(),
        "endif".to_owned(),
        format!("set ns.text = ns.text + {call} + (']' if is_list and loop.last else '')"),
        "endfor".to_owned(),
    ]
}

/// Collects the Jinja statements of a template, without their `{% %}` delimiters.
struct Translator<'a> {
    encoder: &'a Encoder,
    template: &'a NamedTemplate,
    statements: Vec<String>,
}

impl Translator<'_> {
    fn write(&mut self, statement: impl Into<String>) {
        self.statements.push(statement.into());
    }

    fn id_to_token(&self, id: Option<u32>) -> String {
        id.and_then(|id| self.encoder.tokenizer.id_to_token(id)).unwrap_or_default()
    }

    /// Returns an expression for each piece, with `content` as the message.
    fn expressions(&self, pieces: &[Piece], content: &str) -> Vec<String> {
        let expression = |piece: &Piece| match *piece {
            Piece::Text(text) | Piece::Token(text) => literal(text),
            Piece::Around(before, after) => format!("{} + {content} + {}", literal(before), literal(after)),
            // A server may know other tokens as BOS and EOS than training did, so they are spelled out.
            Piece::Bos => literal(&self.id_to_token(self.encoder.tokenizer.bos)),
            Piece::Eos => literal(&self.id_to_token(self.encoder.tokenizer.eos)),
        };
        pieces.iter().map(expression).collect()
    }

    fn add_pieces(&mut self, pieces: &[Piece], content: &str) {
        if !pieces.is_empty() {
            self.write(format!("set ns.pieces = ns.pieces + [{}]", self.expressions(pieces, content).join(", ")));
        }
    }

    /// Adds the message in `ns.text` with the `special` pieces if there are any and `condition` holds, or else with the
    /// `usual` ones.
    fn add_either(&mut self, condition: &str, special: Option<&[Piece]>, usual: &[Piece]) {
        let Some(special) = special else { return self.add_pieces(usual, "ns.text") };
        self.write(format!("if {condition}"));
        self.add_pieces(special, "ns.text");
        self.write("else");
        self.add_pieces(usual, "ns.text");
        self.write("endif");
    }

    fn add_empty_think_block(&mut self, condition: &str) {
        self.write(format!("if {condition}"));
        self.write(format!("set ns.pieces = ns.pieces + [{}]", literal(&THINK_TAGS.wrap(""))));
        self.write("endif");
    }

    fn write_system(&mut self) {
        let default = self.encoder.settings.default_system.as_deref().unwrap_or(self.template.default_system);
        self.write("set has_system = messages[0]['role'] == 'system'");
        self.write("set turns = messages[1:] if has_system else messages");
        self.write("set ns = namespace(pieces=[], system='', text='', tools='', names=[], is_spaced=true)");
        self.write(format!("set ns.system = (has_system and messages[0]['content']) or {}", literal(default)));
        self.statements.extend(tool_statements(self.template.tool_format));
        self.add_pieces(self.template.prefix, "''");
        self.write("if ns.system");
        if self.template.system_in_user {
            let system = self.expressions(self.template.system, "ns.system").join(" + ");
            self.write(format!("set ns.text = {system}"));
        } else {
            self.add_pieces(self.template.system, "ns.system");
        }
        self.write("endif");
    }

    fn write_reply(&mut self) {
        let settings = &self.encoder.settings;
        let open = literal(THINK_TAGS.open);
        let close = literal(THINK_TAGS.close);
        let keeps_reasoning = if !settings.thinking.keeps_reasoning() {
            "false"
        } else if settings.preserve_thinking {
            "true"
        } else {
            "not add_generation_prompt"
        };
        self.write("set ns.text = message['content'] or ''");
        self.write(format!("if message.get('reasoning_content') and {keeps_reasoning}"));
        self.write(format!(r"set ns.text = {open} + message['reasoning_content'].strip('\n') + {close} + ns.text"));
        if self.template.is_reasoning {
            self.write(format!("elif ns.text.startswith({open}) and not ({keeps_reasoning})"));
            self.write(format!(r"set ns.text = ns.text.split({close})[-1].lstrip('\n')"));
        }
        self.write("endif");
        if self.template.is_reasoning {
            self.add_empty_think_block(
                "not add_generation_prompt and '<think>' not in ns.text and '</think>' not in ns.text",
            );
        }
        self.write("set calls = message.get('tool_calls') or []");
        self.statements.extend(call_statements(self.template.tool_format));
        self.add_either("calls", self.template.tool_call, self.template.assistant);
        self.write("set ns.text = ''");
    }

    fn write_messages(&mut self) {
        self.write("for message in turns");
        self.write("if message['role'] == 'assistant'");
        self.write_reply();
        // The results of several tools make one prompt.
        self.write("elif message['role'] == 'tool' and not loop.last and turns[loop.index]['role'] == 'tool'");
        let between = literal(self.template.tool_format.result_separator());
        self.write(format!("set ns.text = ns.text + message['content'] + {between}"));
        self.write("else");
        self.write("set ns.text = ns.text + message['content']");
        self.add_either("message['role'] == 'tool'", self.template.tool_result, self.template.user);
        self.write("set ns.text = ''");
        self.write("endif");
        self.write("endfor");
        if self.template.is_reasoning {
            let enables_thinking = self.encoder.settings.thinking.trains_empty_reasoning();
            self.add_empty_think_block(&format!(
                "add_generation_prompt and not (enable_thinking if enable_thinking is defined else {enables_thinking})"
            ));
        }
    }

    /// Returns the added tokens that the template's own text holds.
    fn added_tokens_in_template(&self) -> Vec<String> {
        let NamedTemplate { prefix, system, user, assistant, tool_result, tool_call, .. } = *self.template;
        let tokenizer = &self.encoder.tokenizer;
        let mut ids: Vec<u32> = tokenizer.bos.into_iter().chain(tokenizer.eos).collect();
        for piece in [prefix, system, user, assistant].into_iter().chain(tool_result).chain(tool_call).flatten() {
            match *piece {
                Piece::Token(name) => ids.extend(tokenizer.id(name)),
                Piece::Text(text) => ids.extend(tokenizer.ids(text).unwrap_or_default()),
                Piece::Around(before, after) => {
                    ids.extend(tokenizer.ids(&[before, after].concat()).unwrap_or_default())
                }
                Piece::Bos | Piece::Eos => {}
            }
        }
        ids.extend(tokenizer.ids(&THINK_TAGS.wrap("")).unwrap_or_default());
        ids.sort_unstable();
        ids.dedup();
        ids.into_iter().filter(|id| tokenizer.is_added_token(*id)).filter_map(|id| tokenizer.id_to_token(id)).collect()
    }

    /// Joins the pieces. SentencePiece puts a space before each piece that training tokenizes, but a server tokenizes
    /// the whole text. So the template writes each such space that the server's tokenizer will not add.
    fn output(&self, runtime: Runtime) -> String {
        let tokenizer = &self.encoder.tokenizer;
        let ids = |text: &str| tokenizer.ids(text).unwrap_or_default();
        let decoded = |ids: &[u32]| tokenizer.decode_after(ids, ids).unwrap_or_default();
        if !decoded(&ids("a")).starts_with(' ') {
            return "{{- ns.pieces | join('') }}".to_owned();
        }
        let after_marker = ids(&(self.id_to_token(tokenizer.eos) + "a"));
        let spaces_markers = runtime == Runtime::LlamaCpp || after_marker.ends_with(&ids("a"));
        let markers = json!(self.added_tokens_in_template());
        [
            "{%- for piece in ns.pieces if piece %}".to_owned(),
            format!("{{%- for marker in {markers} if piece.startswith(marker) %}}{{%- set ns.is_spaced = true %}}{{%- endfor %}}"),
            "{{- piece if ns.is_spaced or piece.startswith(' ') else ' ' + piece }}".to_owned(),
            "{%- set ns.is_spaced = false %}".to_owned(),
            format!(
                "{{%- for marker in {markers} if piece.endswith(marker) %}}{{%- set ns.is_spaced = {spaces_markers} %}}{{%- endfor %}}"
            ),
            "{%- endfor %}".to_owned(),
        ]
        .join("\n")
    }
}

/// Returns the Jinja source of `template`, with the encoder's settings and special tokens built in.
pub fn translate(template: &NamedTemplate, encoder: &Encoder, runtime: Runtime) -> String {
    let mut translator = Translator { encoder, template, statements: Vec::new() };
    translator.write_system();
    translator.write_messages();

    let mut source = format!("{{#- This is the template {}, as the model was trained with it. -#}}\n", template.name);
    let mut depth = 0_usize;
    for statement in &translator.statements {
        let keyword = statement.split(' ').next().unwrap_or_default();
        if ["elif", "else", "endif", "endfor"].contains(&keyword) {
            depth = depth.saturating_sub(1);
        }
        source += &format!("{}{{%- {statement} %}}\n", "    ".repeat(depth));
        if ["if", "elif", "else", "for"].contains(&keyword) {
            depth += 1;
        }
    }
    source + &translator.output(runtime)
}
