//! A conversation, whatever it was read from.

#[derive(Debug, Default)]
pub struct Conversation {
    pub system: String,
    /// What follows the system text if there are tools.
    pub tools: String,
    /// Only the last may lack a reply.
    pub turns: Vec<Turn>,
}

#[derive(Debug, Default)]
pub struct Turn {
    pub prompt: Said,
    pub reply: Option<Said>,
}

#[derive(Debug, Default)]
pub struct Said {
    pub text: String,
    /// Whether a prompt is a tool's result, or a reply is a call of one.
    pub of_tool: bool,
}

impl From<String> for Said {
    fn from(text: String) -> Self {
        Self { text, of_tool: false }
    }
}

impl From<[String; 2]> for Turn {
    fn from([user, assistant]: [String; 2]) -> Self {
        Self { prompt: user.into(), reply: Some(assistant.into()) }
    }
}
