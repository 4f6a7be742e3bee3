//! LLaMA-Factory's chat templates, as data.

use fthost_types::{Error, Reason, Result};

use Piece::{Around, Bos, Eos, Text, Token};

use super::tools::ToolFormat;
use crate::message::{GEMMA4_THINK_TAGS, GPT_OSS_THINK_TAGS, THINK_TAGS};
use crate::tag_pair::TagPair;

/// A part of a template's format for a message, which LLaMA-Factory calls a slot. Each piece is tokenized by itself.
#[derive(Clone, Copy)]
pub enum Piece {
    Text(&'static str),
    /// The message's text, between these two texts.
    Around(&'static str, &'static str),
    /// A token that is looked up by its name.
    Token(&'static str),
    /// The tokenizer's BOS, or nothing if it has none.
    Bos,
    Eos,
}

/// A template that a config can name with `template`.
#[derive(Clone, Copy)]
pub struct NamedTemplate {
    pub name: &'static str,
    /// The pieces that begin a chat.
    pub prefix: &'static [Piece],
    pub system: &'static [Piece],
    /// The format of a user's message, which ends with the assistant's header.
    pub user: &'static [Piece],
    pub assistant: &'static [Piece],
    /// The format of a tool's result, if it differs from `user`.
    pub tool_result: Option<&'static [Piece]>,
    /// The format of a reply that calls a tool, if it differs from `assistant`.
    pub tool_call: Option<&'static [Piece]>,
    pub tool_format: ToolFormat,
    /// The tokens besides EOS that end a reply when sampling.
    pub stop_tokens: &'static [&'static str],
    pub default_system: &'static str,
    /// Whether the system text goes inside the first user message, and is tokenized with it.
    pub system_in_user: bool,
    /// Whether replies have no EOS of their own. One EOS then ends the row, and is the first label of each later
    /// prompt.
    pub efficient_eos: bool,
    /// The token that ends a reply. A tokenizer without it was not made for this template. It becomes the saved
    /// model's EOS, unless the template has `efficient_eos` and so trains the tokenizer's EOS too.
    pub end_of_turn: Option<&'static str>,
    /// The token that ends a document, if it is not the tokenizer's EOS.
    pub document_end: Option<&'static str>,
    /// Whether each reply begins with a block of reasoning, which may be empty.
    pub is_reasoning: bool,
    /// The tags around a reply's reasoning, which LLaMA-Factory calls thought words.
    pub think_tags: TagPair,
    /// Whether `<image>`, `<video>` and `<audio>` in a message stand for media, and not for text.
    pub is_multimodal: bool,
}

/// The message's text, with nothing around it.
const CONTENT: Piece = Around("", "");

pub const EMPTY: NamedTemplate = NamedTemplate {
    name: "empty",
    prefix: &[],
    system: &[CONTENT],
    user: &[CONTENT],
    assistant: &[CONTENT],
    tool_result: None,
    tool_call: None,
    tool_format: ToolFormat::Plain,
    stop_tokens: &[],
    default_system: "",
    system_in_user: false,
    efficient_eos: false,
    end_of_turn: None,
    document_end: None,
    is_reasoning: false,
    think_tags: THINK_TAGS,
    is_multimodal: false,
};

const CHATML: NamedTemplate = NamedTemplate {
    name: "chatml",
    system: &[Around("<|im_start|>system\n", "<|im_end|>\n")],
    user: &[Around("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n")],
    assistant: &[Around("", "<|im_end|>\n")],
    stop_tokens: &["<|im_end|>"],
    end_of_turn: Some("<|im_end|>"),
    document_end: Some("<|im_end|>"),
    ..EMPTY
};

const QWEN: NamedTemplate = NamedTemplate {
    tool_result: Some(&[Around(
        "<|im_start|>user\n<tool_response>\n",
        "\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
    )]),
    tool_format: ToolFormat::Qwen,
    ..CHATML
};

const QWEN_VL: NamedTemplate = NamedTemplate { is_multimodal: true, ..QWEN };

const QWEN3_5: NamedTemplate =
    NamedTemplate { name: "qwen3_5", tool_format: ToolFormat::Qwen35, is_reasoning: true, ..QWEN_VL };

const GEMMA: NamedTemplate = NamedTemplate {
    name: "gemma",
    prefix: &[Bos],
    system: &[Around("", "\n\n")],
    user: &[Around("<start_of_turn>user\n", "<end_of_turn>\n<start_of_turn>model\n")],
    assistant: &[Around("", "<end_of_turn>\n")],
    tool_result: Some(&[Around("<start_of_turn>tool\n", "<end_of_turn>\n<start_of_turn>model\n")]),
    stop_tokens: &["<end_of_turn>"],
    system_in_user: true,
    end_of_turn: Some("<end_of_turn>"),
    document_end: Some("<end_of_turn>"),
    ..EMPTY
};

const GEMMA4: NamedTemplate = NamedTemplate {
    name: "gemma4",
    prefix: &[Bos],
    system: &[Around("<|turn>system\n<|think|>", "<turn|>\n")],
    user: &[Around("<|turn>user\n", "<turn|>\n<|turn>model\n")],
    assistant: &[Around("", "<turn|>\n")],
    tool_result: Some(&[Around("<|turn>tool\n", "<turn|>\n<|turn>model\n")]),
    tool_call: Some(&[Around("<|tool>", "<tool|>")]),
    tool_format: ToolFormat::Gemma4,
    stop_tokens: &["<turn|>"],
    default_system: "You are a helpful assistant.",
    end_of_turn: Some("<turn|>"),
    document_end: Some("<turn|>"),
    is_reasoning: true,
    think_tags: GEMMA4_THINK_TAGS,
    is_multimodal: true,
    ..EMPTY
};

const PHI: NamedTemplate = NamedTemplate {
    name: "phi",
    system: &[Around("<|system|>\n", "<|end|>\n")],
    user: &[Around("<|user|>\n", "<|end|>\n<|assistant|>\n")],
    assistant: &[Around("", "<|end|>\n")],
    stop_tokens: &["<|end|>"],
    end_of_turn: Some("<|end|>"),
    document_end: Some("<|end|>"),
    ..EMPTY
};

const WITH_EOS: NamedTemplate = NamedTemplate { assistant: &[CONTENT, Eos], ..EMPTY };

const DEEPSEEK: NamedTemplate =
    NamedTemplate {
        name: "deepseek3", prefix: &[Bos], user: &[Around("<｜User｜>", "<｜Assistant｜>")], ..WITH_EOS
    };

const LLAMA2: NamedTemplate = NamedTemplate {
    name: "llama2",
    system: &[Around("<<SYS>>\n", "\n<</SYS>>\n\n")],
    user: &[Bos, Around("[INST] ", " [/INST]")],
    system_in_user: true,
    ..WITH_EOS
};

const MINISTRAL: NamedTemplate = NamedTemplate {
    name: "ministral",
    prefix: &[Bos],
    system: &[Around("", "\n\n")],
    user: &[Around("[INST]", "[/INST]")],
    tool_result: Some(&[Around("[TOOL_RESULTS]{\"content\": ", "}[/TOOL_RESULTS]")]),
    tool_call: Some(&[Around("[TOOL_CALLS]", ""), Eos]),
    tool_format: ToolFormat::Mistral,
    system_in_user: true,
    ..WITH_EOS
};

const WITH_TOOL_ROLE: NamedTemplate = NamedTemplate {
    tool_result: Some(&[Around("<|im_start|>tool\n", "<|im_end|>\n<|im_start|>assistant\n")]),
    stop_tokens: &["<|im_end|>", "<|im_start|>"],
    ..CHATML
};

const TEMPLATES: &[NamedTemplate] = &[
    NamedTemplate {
        name: "alpaca",
        user: &[Around("### Instruction:\n", "\n\n### Response:\n")],
        assistant: &[CONTENT, Eos, Text("\n\n")],
        default_system: "Below is an instruction that describes a task. \
                         Write a response that appropriately completes the request.\n\n",
        ..EMPTY
    },
    NamedTemplate {
        name: "chatglm3",
        prefix: &[Token("[gMASK]"), Token("sop")],
        system: &[Token("<|system|>"), Text("\n"), CONTENT],
        user: &[Token("<|user|>"), Text("\n"), CONTENT, Token("<|assistant|>")],
        assistant: &[Text("\n"), CONTENT],
        tool_result: Some(&[Token("<|observation|>"), Text("\n"), CONTENT, Token("<|assistant|>")]),
        tool_call: Some(&[CONTENT]),
        tool_format: ToolFormat::Glm,
        stop_tokens: &["<|user|>", "<|observation|>"],
        efficient_eos: true,
        ..EMPTY
    },
    WITH_TOOL_ROLE,
    NamedTemplate {
        name: "chatml_de",
        default_system: "Du bist ein freundlicher und hilfsbereiter KI-Assistent.",
        ..WITH_TOOL_ROLE
    },
    DEEPSEEK,
    NamedTemplate { name: "deepseekr1", is_reasoning: true, ..DEEPSEEK },
    NamedTemplate {
        name: "default",
        system: &[Around("System: ", ""), Eos, Text("\n")],
        user: &[Around("Human: ", ""), Eos, Text("\nAssistant:")],
        assistant: &[CONTENT, Eos, Text("\n")],
        ..EMPTY
    },
    EMPTY,
    NamedTemplate { name: "fewshot", assistant: &[Around("", "\n\n")], efficient_eos: true, ..EMPTY },
    GEMMA,
    NamedTemplate {
        name: "gemma2",
        stop_tokens: &["<end_of_turn>", "<eos>"],
        efficient_eos: true,
        document_end: None,
        ..GEMMA
    },
    NamedTemplate { name: "gemma3", is_multimodal: true, ..GEMMA },
    GEMMA4,
    NamedTemplate { name: "gemma4n", ..GEMMA4 },
    NamedTemplate {
        name: "gpt_oss",
        system: &[Around("<|start|>system<|message|>", "<|end|>")],
        user: &[Around("<|start|>user<|message|>", "<|end|><|start|>assistant")],
        default_system: "You are ChatGPT, a large language model trained by OpenAI.",
        efficient_eos: true,
        is_reasoning: true,
        think_tags: GPT_OSS_THINK_TAGS,
        ..EMPTY
    },
    NamedTemplate {
        name: "lfm2",
        tool_result: Some(&[Around(
            "<|im_start|>tool\n<|tool_response_start|>",
            "<|tool_response_end|><|im_end|>\n<|im_start|>assistant\n",
        )]),
        tool_format: ToolFormat::Lfm2,
        default_system: "You are a helpful AI assistant.",
        ..CHATML
    },
    LLAMA2,
    NamedTemplate {
        name: "llama2_zh",
        default_system: "You are a helpful assistant. 你是一个乐于助人的助手。",
        ..LLAMA2
    },
    NamedTemplate {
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
        stop_tokens: &["<|eot_id|>", "<|eom_id|>"],
        end_of_turn: Some("<|eot_id|>"),
        document_end: Some("<|end_of_text|>"),
        ..EMPTY
    },
    MINISTRAL,
    NamedTemplate { name: "ministral3", is_multimodal: true, ..MINISTRAL },
    NamedTemplate {
        name: "mistral",
        user: &[Around("[INST] ", "[/INST]")],
        assistant: &[Around(" ", ""), Eos],
        tool_result: Some(&[Around("[TOOL_RESULTS] {\"content\": ", "}[/TOOL_RESULTS]")]),
        tool_call: Some(&[Around("[TOOL_CALLS] ", ""), Eos]),
        ..MINISTRAL
    },
    NamedTemplate {
        name: "mistral_small",
        system: &[Around("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]")],
        system_in_user: false,
        is_multimodal: true,
        ..MINISTRAL
    },
    NamedTemplate {
        name: "openchat",
        prefix: &[Bos],
        user: &[Around("GPT4 Correct User: ", ""), Eos, Text("GPT4 Correct Assistant:")],
        ..WITH_EOS
    },
    PHI,
    NamedTemplate {
        name: "phi4",
        system: &[Around("<|im_start|>system<|im_sep|>", "<|im_end|>")],
        user: &[Around("<|im_start|>user<|im_sep|>", "<|im_end|><|im_start|>assistant<|im_sep|>")],
        assistant: &[Around("", "<|im_end|>")],
        ..CHATML
    },
    NamedTemplate {
        name: "phi4_mini",
        system: &[Around("<|system|>", "<|end|>")],
        user: &[Around("<|user|>", "<|end|><|assistant|>")],
        assistant: &[Around("", "<|end|>")],
        tool_format: ToolFormat::Phi4Mini,
        ..PHI
    },
    // LLaMA-Factory lists `<|endoftext|>` as this template's prefix, but in a form for which it writes nothing.
    NamedTemplate { name: "phi_small", ..PHI },
    NamedTemplate {
        name: "qwen",
        default_system: "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
        ..QWEN
    },
    NamedTemplate { name: "qwen2_vl", default_system: "You are a helpful assistant.", ..QWEN_VL },
    NamedTemplate { name: "qwen3", is_reasoning: true, ..QWEN },
    QWEN3_5,
    NamedTemplate { name: "qwen3_5_nothink", is_reasoning: false, ..QWEN3_5 },
    NamedTemplate { name: "qwen3_6", ..QWEN3_5 },
    NamedTemplate { name: "qwen3_nothink", ..QWEN },
    NamedTemplate { name: "qwen3_vl", is_reasoning: true, ..QWEN_VL },
    NamedTemplate { name: "qwen3_vl_nothink", ..QWEN_VL },
    NamedTemplate { name: "smollm", document_end: None, ..CHATML },
    NamedTemplate {
        name: "smollm2",
        default_system: "You are a helpful AI assistant named SmolLM, trained by Hugging Face.",
        document_end: None,
        ..CHATML
    },
    NamedTemplate {
        name: "vicuna",
        user: &[Around("USER: ", " ASSISTANT:")],
        default_system: "A chat between a curious user and an artificial intelligence assistant. \
                         The assistant gives helpful, detailed, and polite answers to the user's questions.",
        ..WITH_EOS
    },
    NamedTemplate { name: "yi", document_end: None, ..CHATML },
    NamedTemplate {
        name: "zephyr",
        system: &[Around("<|system|>\n", ""), Eos],
        user: &[Around("<|user|>\n", ""), Eos, Text("<|assistant|>\n")],
        default_system: "You are Zephyr, a helpful assistant.",
        ..WITH_EOS
    },
];

impl NamedTemplate {
    /// Returns the token that takes the place of the tokenizer's EOS.
    pub fn new_eos(&self) -> Option<&'static str> {
        self.end_of_turn.filter(|_| !self.efficient_eos)
    }

    pub fn find(name: &str) -> Result<&'static Self> {
        let unknown = || Error::invalid(Reason::BadValue, format!("template: {name:?} is not supported"));
        TEMPLATES.iter().find(|template| template.name == name).ok_or_else(unknown)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_config_accepts_exactly_the_templates_that_are_defined() {
        let defined: Vec<_> = super::TEMPLATES.iter().map(|template| template.name).collect();
        assert_eq!(defined, fthost_config::TEMPLATE_NAMES);
    }
}
