import * as host from "fthost:train/training@0.1.0";

import type { Message, Tool } from "./chat.ts";
import { type Config, toConfig } from "./config.ts";
import { type Details, parseDetails } from "./details.ts";
import { attempt } from "./errors.ts";
import { type Example, fromRow, type Row } from "./example.ts";
import { Handle } from "./handle.ts";
import { MAX_U32, toBatch, toCount, toIds, toJson, toList, toText } from "./lower.ts";
import { type AdamWOptions, type SampleOptions, type ScoreOptions, toAdamW, toOptions } from "./options.ts";

export interface TrainerInfo {
  step: number;
  cutoffLen: number;
  vocabSize: number;
  bosTokenId: number | undefined;
  stopTokenIds: number[];
  rows: { train: number; eval: number };
  plannedBytes: number;
  /** All that the host says, with the `limits` of one call. */
  details: Details;
}

type HostInfo = {
  step: number;
  cutoff_len: number;
  vocab_size: number;
  bos_token_id: number | null;
  stop_token_ids: number[];
  rows: TrainerInfo["rows"];
  planned_bytes: number;
};

export interface Completion {
  /** With the stop token, if one ended it. */
  tokens: number[];
  /** Without the stop token or text. */
  text: string;
  /** The model's own, before `temperature`, `topK` and `topP`. */
  logProbs: number[];
  /** `stop` or `length`. Later releases may add reasons. */
  finishReason: string;
  details: Details;
}

function fromScores(scores: host.Scores[]): number[][] {
  return Array.from(scores, ({ logProbs }) => Array.from(logProbs));
}

function fromCompletion({ tokens, text, logProbs, finishReason, details }: host.Completion): Completion {
  const lists = { tokens: Array.from(tokens), logProbs: Array.from(logProbs) };
  return { ...lists, text, finishReason, details: parseDetails(details) };
}

/**
 * A model, its adapter and its optimizer state. Declare it with `using`, or call `close`.
 * Its memory is reserved when it opens, and a call that throws an `InvalidError` changes nothing.
 */
export class Trainer implements Disposable {
  readonly #handle: Handle<host.Trainer>;

  private constructor(config: Config) {
    const resource = attempt(() => host.Trainer.open(toConfig(config)));
    this.#handle = new Handle("trainer", resource);
  }

  /** The config needs no dataset. With `do_train: false`, nothing is reserved for gradients. */
  static open(config: Config): Trainer {
    return new Trainer(config);
  }

  #call<T>(call: (trainer: host.Trainer) => T): T {
    return attempt(() => call(this.#handle.resource));
  }

  info(): TrainerInfo {
    const details = parseDetails<HostInfo>(this.#handle.resource.info());
    return {
      step: details.step,
      cutoffLen: details.cutoff_len,
      vocabSize: details.vocab_size,
      bosTokenId: details.bos_token_id ?? undefined,
      stopTokenIds: details.stop_token_ids,
      rows: details.rows,
      plannedBytes: details.planned_bytes,
      details,
    };
  }

  /** Starts again with a new adapter, seed and dataset. The model must be the same, and the memory must suffice. */
  reset(config: Config): void {
    this.#call((trainer) => trainer.reset(toConfig(config)));
  }

  /** Adds no special token, and never truncates. */
  encode(text: string): number[] {
    return Array.from(this.#call((trainer) => trainer.encode(toText("text", text))));
  }

  /** Spells out special tokens. */
  decode(tokens: readonly number[]): string {
    return this.#call((trainer) => trainer.decode(toIds("tokens", tokens)));
  }

  /** Applies the template. A chat that ends with the user ends with the assistant's header, and is never truncated. */
  encodeChat(messages: readonly Message[], tools?: readonly Tool[]): Row {
    return fromRow(this.#call((trainer) => trainer.encodeChat(toJson("chat", { messages, tools }))));
  }

  /** Rows of the config's dataset in file order: by default, all from `start` on. */
  examples(split: "train" | "eval" = "train", start = 0, count = Infinity): Row[] {
    const first = BigInt(toCount("start", start));
    const most = count === Infinity ? MAX_U32 : Math.min(toCount("count", count), MAX_U32);
    const rows = this.#call((trainer) => trainer.examples(toText("split", split), first, most));
    return Array.from(rows, fromRow);
  }

  /** For each example, one log-probability per token: zero where the weight is zero. Dropout is off. */
  logProbs(batch: readonly Example[], options: ScoreOptions = {}): number[][] {
    const json = toOptions(options, "temperature", "policy");
    return fromScores(this.#call((trainer) => trainer.logProbs(toBatch(batch), json)));
  }

  /**
   * Scores like `logProbs`, and adds the gradient of -Σ weight · logProb to the pending gradient. Weights may be
   * negative, so any loss over log-probabilities can be trained by passing its negated derivative.
   */
  forwardBackward(batch: readonly Example[], options: Pick<ScoreOptions, "temperature"> = {}): number[][] {
    const json = toOptions(options, "temperature");
    return fromScores(this.#call((trainer) => trainer.forwardBackward(toBatch(batch), json)));
  }

  /** Applies and clears the pending gradient, by AdamW. Returns its norm before clipping. */
  optimStep(learningRate: number, options: AdamWOptions = {}): number {
    return this.#call((trainer) => trainer.optimStep(toAdamW(learningRate, options)));
  }

  discardGradient(): void {
    this.#handle.resource.discardGradient();
  }

  /** One completion per prompt. */
  sample(prompts: readonly (readonly number[])[], options: SampleOptions = {}): Completion[] {
    const ids = toList("prompts", prompts).map((prompt, index) => toIds(`prompts[${index}]`, prompt, index));
    const json = toOptions(options, "maxNewTokens", "temperature", "topK", "topP", "seed", "policy", "stop");
    const completions = this.#call((trainer) => trainer.sample(ids, json));
    return Array.from(completions, fromCompletion);
  }

  /** Adds figures to the log, progress display and plots of `output_dir`. */
  log(figures: Readonly<Record<string, number>>): void {
    this.#call((trainer) => trainer.log(toJson("figures", figures)));
  }

  /** Writes a PEFT adapter with its optimizer state, all or nothing. */
  save(dir: string): void {
    this.#call((trainer) => trainer.save(toText("dir", dir)));
  }

  load(dir: string): void {
    this.#call((trainer) => trainer.load(toText("dir", dir)));
  }

  /** Gives the trainer's memory back. Closing twice is harmless. */
  close(): void {
    this.#handle.close();
  }

  [Symbol.dispose](): void {
    this.close();
  }
}
