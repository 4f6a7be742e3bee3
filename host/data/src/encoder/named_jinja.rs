//! Translates a named template into Jinja, including its tools and reasoning, so that a server writes what was trained.
//!
//! The translation mirrors `named_template.rs`. It gathers the pieces that training tokenizes one at a time, and joins
//! them at the end. It keeps to the Jinja that both transformers and llama.cpp run.

use serde_json::json;

use super::Encoder;
use super::tool_jinja::{call_statements, literal, macros, tool_statements};
use crate::templates::Runtime;
use crate::templates::named::{NamedTemplate, Piece};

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
        self.write(format!("set ns.pieces = ns.pieces + [{}]", literal(&self.template.think_tags.wrap(""))));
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
        let open = literal(self.template.think_tags.open);
        let close = literal(self.template.think_tags.close);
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
            let bare_open = literal(self.template.think_tags.open.trim());
            let bare_close = literal(self.template.think_tags.close.trim());
            self.add_empty_think_block(&format!(
                "not add_generation_prompt and {bare_open} not in ns.text and {bare_close} not in ns.text"
            ));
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
        ids.extend(tokenizer.ids(&self.template.think_tags.wrap("")).unwrap_or_default());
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
    source += &macros(template.tool_format);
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
