import { parse } from "yaml";

import { InvalidError } from "./errors.ts";
import { readTextFile } from "./files.ts";
import { toJson } from "./lower.ts";

/** LLaMA-Factory's keys, of which the common ones are listed. The host judges them; `undefined` means the default. */
export interface Config {
  model_name_or_path?: string;
  adapter_name_or_path?: string;
  do_train?: boolean;
  dataset?: string | readonly string[];
  dataset_dir?: string;
  template?: string;
  cutoff_len?: number;
  output_dir?: string;
  overwrite_output_dir?: boolean;
  lora_rank?: number;
  lora_target?: string | readonly string[];
  per_device_train_batch_size?: number;
  gradient_accumulation_steps?: number;
  learning_rate?: number;
  num_train_epochs?: number;
  max_steps?: number;
  logging_steps?: number;
  seed?: number;
  bf16?: boolean;
  /** Such as `"512MiB"`. */
  memory_budget?: string | number;
  [key: string]: unknown;
}

/** Reads a YAML or JSON file. Override keys by spreading: `{ ...readConfig("train.yaml"), lora_rank: 4 }`. */
export function readConfig(path: string): Config {
  const text = readTextFile(path);
  const refusal = (found: string) => new InvalidError(`${path}: ${found}`, { reason: "bad-config" });
  let config: unknown;
  try {
    config = parse(text, { merge: true });
  } catch (cause) {
    throw refusal(cause instanceof Error ? cause.message.trimEnd() : String(cause));
  }
  if (typeof config !== "object" || config === null || Array.isArray(config)) {
    throw refusal("is not a mapping; expected lines of `key: value`");
  }
  return config as Config;
}

export function toConfig(config: Config): string {
  return toJson("config", config, "bad-config");
}
