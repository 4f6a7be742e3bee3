// A chat in OpenAI's format, whose keys are therefore kept.

export interface Message {
  role: "system" | "developer" | "user" | "assistant" | "tool";
  content?: string | readonly { type: "text"; text: string }[] | null;
  tool_calls?: readonly ToolCall[];
  tool_call_id?: string;
}

export interface ToolCall {
  id?: string;
  type?: "function";
  function: { name: string; arguments: string | object };
}

export interface Tool {
  type: "function";
  function: { name: string; description?: string; parameters?: object };
}
