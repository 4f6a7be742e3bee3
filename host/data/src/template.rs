//! LLaMA-Factory's chat templates, as data.

use fthost_config::nearest;
use fthost_protocol::{Error, Result};

use Piece::{Around, Bos, Eos, Text, Token};

use crate::tools::ToolFormat;

/// Each piece is tokenized by itself.
#[derive(Clone, Copy)]
pub enum Piece {
    Text(&'static str),
    /// The message, between these two texts.
    Around(&'static str, &'static str),
    /// A token that is looked up by its name.
    Token(&'static str),
    /// Nothing, if the tokenizer has none.
    Bos,
    Eos,
}

#[derive(Clone, Copy)]
pub struct Template {
    pub name: &'static str,
    pub prefix: &'static [Piece],
    pub system: &'static [Piece],
    pub user: &'static [Piece],
    pub assistant: &'static [Piece],
    /// A tool's result and a call of one, where they differ from `user` and `assistant`.
    pub tool_result: Option<&'static [Piece]>,
    pub tool_call: Option<&'static [Piece]>,
    pub tool_format: ToolFormat,
    /// The tokens besides EOS that end a reply when sampling.
    pub stops: &'static [&'static str],
    pub default_system: &'static str,
    /// The system text goes inside the first user message, and is tokenized with it.
    pub system_in_user: bool,
    /// Replies have no EOS of their own: one ends the row, and each later prompt starts by predicting one.
    pub single_eos: bool,
    /// The token that ends a reply. A tokenizer without it was not made for this template.
    pub marker: Option<&'static str>,
    /// What ends a document in stage `pt`, if it is not the tokenizer's EOS.
    pub document_end: Option<&'static str>,
}

const CONTENT: Piece = Around("", "");

const EMPTY: Template = Template {
    name: "empty",
    prefix: &[],
    system: &[CONTENT],
    user: &[CONTENT],
    assistant: &[CONTENT],
    tool_result: None,
    tool_call: None,
    tool_format: ToolFormat::Plain,
    stops: &[],
    default_system: "",
    system_in_user: false,
    single_eos: false,
    marker: None,
    document_end: None,
};

const CHATML: Template = Template {
    name: "chatml",
    system: &[Around("<|im_start|>system\n", "<|im_end|>\n")],
    user: &[Around("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n")],
    assistant: &[Around("", "<|im_end|>\n")],
    stops: &["<|im_end|>"],
    marker: Some("<|im_end|>"),
    document_end: Some("<|im_end|>"),
    ..EMPTY
};

const QWEN: Template = Template {
    tool_result: Some(&[Around(
        "<|im_start|>user\n<tool_response>\n",
        "\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
    )]),
    tool_format: ToolFormat::Qwen,
    ..CHATML
};

const TEMPLATES: &[Template] = &[
    Template {
        name: "alpaca",
        user: &[Around("### Instruction:\n", "\n\n### Response:\n")],
        assistant: &[CONTENT, Eos, Text("\n\n")],
        default_system: "Below is an instruction that describes a task. \
                         Write a response that appropriately completes the request.\n\n",
        ..EMPTY
    },
    Template {
        name: "chatglm3",
        prefix: &[Token("[gMASK]"), Token("sop")],
        system: &[Token("<|system|>"), Text("\n"), CONTENT],
        user: &[Token("<|user|>"), Text("\n"), CONTENT, Token("<|assistant|>")],
        assistant: &[Text("\n"), CONTENT],
        tool_result: Some(&[Token("<|observation|>"), Text("\n"), CONTENT, Token("<|assistant|>")]),
        tool_call: Some(&[CONTENT]),
        tool_format: ToolFormat::Glm,
        stops: &["<|user|>", "<|observation|>"],
        single_eos: true,
        ..EMPTY
    },
    Template {
        tool_result: Some(&[Around("<|im_start|>tool\n", "<|im_end|>\n<|im_start|>assistant\n")]),
        stops: &["<|im_end|>", "<|im_start|>"],
        ..CHATML
    },
    Template {
        name: "default",
        system: &[Around("System: ", ""), Eos, Text("\n")],
        user: &[Around("Human: ", ""), Eos, Text("\nAssistant:")],
        assistant: &[CONTENT, Eos, Text("\n")],
        ..EMPTY
    },
    EMPTY,
    Template {
        name: "llama2",
        system: &[Around("<<SYS>>\n", "\n<</SYS>>\n\n")],
        user: &[Bos, Around("[INST] ", " [/INST]")],
        assistant: &[CONTENT, Eos],
        system_in_user: true,
        ..EMPTY
    },
    Template {
        name: "llama3",
        prefix: &[Bos],
        system: &[Around("<|start_header_id|>system<|end_header_id|>\n\n", "<|eot_id|>")],
        user: &[Around(
            "<|start_header_id|>user<|end_header_id|>\n\n",
            "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        )],
        assistant: &[Around("", "<|eot_id|>")],
        tool_result: Some(&[Around(
            "<|start_header_id|>ipython<|end_header_id|>\n\n",
            "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        )]),
        tool_format: ToolFormat::Llama3,
        stops: &["<|eot_id|>", "<|eom_id|>"],
        marker: Some("<|eot_id|>"),
        document_end: Some("<|end_of_text|>"),
        ..EMPTY
    },
    Template {
        name: "mistral",
        prefix: &[Bos],
        system: &[Around("", "\n\n")],
        user: &[Around("[INST] ", "[/INST]")],
        assistant: &[Around(" ", ""), Eos],
        tool_result: Some(&[Around("[TOOL_RESULTS] {\"content\": ", "}[/TOOL_RESULTS]")]),
        tool_call: Some(&[Around("[TOOL_CALLS] ", ""), Eos]),
        tool_format: ToolFormat::Mistral,
        system_in_user: true,
        ..EMPTY
    },
    Template {
        name: "qwen",
        default_system: "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
        ..QWEN
    },
    Template { name: "qwen3_nothink", ..QWEN },
    Template {
        name: "smollm2",
        default_system: "You are a helpful AI assistant named SmolLM, trained by Hugging Face.",
        document_end: None,
        ..CHATML
    },
];

impl Template {
    /// The template called `name`. With no name it is `empty`, unless the model has a chat template.
    pub fn find(name: Option<&str>, model_has_chat_template: bool) -> Result<Self> {
        let names = || TEMPLATES.iter().map(|template| template.name);
        let listed = names().collect::<Vec<_>>().join(", ");
        let Some(name) = name else {
            let message =
                format!("template is missing, and a model's own chat template is not supported; set one of {listed}");
            return if model_has_chat_template { Err(Error::invalid("missing-key", message)) } else { Ok(EMPTY) };
        };
        TEMPLATES.iter().find(|template| template.name == name).copied().ok_or_else(|| {
            // `qwen` is spelled more like it, but adds a system text that Qwen3 does not use.
            let hint =
                if name.starts_with("qwen3") { "qwen3_nothink" } else { nearest(name, names()).unwrap_or_default() };
            Error::invalid("bad-value", format!("template: {name:?} is not one of {listed}; did you mean {hint:?}?"))
        })
    }
}

/// Refuses a template's name, if it is not known, without loading a tokenizer.
pub fn check_template(name: Option<&str>) -> Result<()> {
    Template::find(name, false).map(drop)
}
