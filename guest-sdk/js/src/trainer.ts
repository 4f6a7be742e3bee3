import * as host from "fthost:train/training@0.1.0";

import type { Message, Tool } from "./chat.ts";
import { type Config, toConfig } from "./config.ts";
import { type Details, parseDetails } from "./details.ts";
import { fromTargetScores, fromTokenScores, type SoftExample, type TokenScores, toSoftBatch } from "./distillation.ts";
import { attempt } from "./errors.ts";
import { type Completion, type Example, fromRow, type Row } from "./example.ts";
import { Handle } from "./handle.ts";
import { MAX_U32, toBatch, toCount, toIds, toJson, toSequences, toText } from "./lower.ts";
import type { LossReport, Pair, Rollout } from "./objectives.ts";
import { fromLossReport, toPairs, toReferences, toRollouts } from "./objectives.ts";
import type { AdamWOptions, PolicyGradientOptions, PreferenceOptions, SampleOptions } from "./options.ts";
import type { ScoreOptions, ScoreTargetsOptions, ScoreTokensOptions } from "./options.ts";
import { checkOptions, toAdamW, toOptions } from "./options.ts";

const LOSS_OPTIONS = ["temperature", "reduction", "forwardOnly"] as const;
const DPO_OPTIONS = ["reference", "prefLoss", "prefBeta", "prefFtx", "dpoLabelSmoothing", "simpoGamma"] as const;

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

/** Marks each text, since the host would take a bare one such as "inf" for a number that is not finite. */
function toLogEntry(figures: object): string {
  const entries = Object.entries(JSON.parse(toJson("figures", figures)) as object);
  const marked = entries.map(([name, value]) => [name, typeof value === "string" ? { text: value } : value]);
  return JSON.stringify(Object.fromEntries(marked));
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

  /** Scores every token of each sequence, and finds the `topK` likeliest tokens at each position. */
  scoreTokens(sequences: readonly (readonly number[])[], options: ScoreTokensOptions = {}): TokenScores[] {
    const json = toOptions(options, "topK", "temperature", "policy");
    const scores = this.#call((trainer) => trainer.scoreTokens(toSequences("sequences", sequences), json));
    return Array.from(scores, fromTokenScores);
  }

  /** The log-probability of each target of each token of each example: zero at a token whose weights are all zero. */
  scoreTargets(batch: readonly SoftExample[], options: ScoreTargetsOptions = {}): number[][][] {
    const json = toOptions(options, "allPositions", "temperature", "policy");
    const examples = toSoftBatch(batch);
    const scores = this.#call((trainer) => trainer.scoreTargets(examples, json));
    return fromTargetScores(examples, scores);
  }

  /** A reward model's score of each sequence, taken at its last token. The config must say `stage: rm`. */
  rewards(sequences: readonly (readonly number[])[], options: Pick<ScoreOptions, "policy"> = {}): number[] {
    const json = toOptions(options, "policy");
    return Array.from(this.#call((trainer) => trainer.rewards(toSequences("sequences", sequences), json)));
  }

  /**
   * Scores like `logProbs`, and adds the gradient of -Σ weight · logProb to the pending gradient. Weights may be
   * negative, so any loss over log-probabilities can be trained by passing its negated derivative.
   */
  forwardBackward(batch: readonly Example[], options: Pick<ScoreOptions, "temperature"> = {}): number[][] {
    const json = toOptions(options, "temperature");
    return fromScores(this.#call((trainer) => trainer.forwardBackward(toBatch(batch), json)));
  }

  /** Works like `forwardBackward`, with several targets for each token. It returns what `scoreTargets` does. */
  forwardBackwardTargets(
    batch: readonly SoftExample[],
    options: Omit<ScoreTargetsOptions, "policy"> = {},
  ): number[][][] {
    const json = toOptions(options, "allPositions", "temperature");
    const examples = toSoftBatch(batch);
    const scores = this.#call((trainer) => trainer.forwardBackwardTargets(examples, json));
    return fromTargetScores(examples, scores);
  }

  /** Adds the gradient of the DPO loss of `[chosen, rejected]` pairs. `lora_dropout` applies. */
  dpo(pairs: readonly Pair[], options: PreferenceOptions = {}): LossReport {
    checkOptions(options, "referenceLogProbs", ...DPO_OPTIONS, ...LOSS_OPTIONS);
    const { referenceLogProbs, ...hostOptions } = options;
    const json = toOptions(hostOptions, ...DPO_OPTIONS, ...LOSS_OPTIONS);
    const hostPairs = toPairs(pairs);
    const references = toReferences(referenceLogProbs, hostPairs.length);
    return fromLossReport(this.#call((trainer) => trainer.dpo(hostPairs, references, json)));
  }

  /**
   * Adds the gradient of the clipped loss of PPO and GRPO: the weighted mean over tokens of
   * -min(r · A, clamp(r, 1 - clipLow, 1 + clipHigh) · A), where r = exp(logProb - old). `lora_dropout` applies.
   */
  policyGradient(batch: readonly Rollout[], options: PolicyGradientOptions = {}): LossReport {
    const json = toOptions(options, "clip", "clipLow", "clipHigh", ...LOSS_OPTIONS);
    return fromLossReport(this.#call((trainer) => trainer.policyGradient(toRollouts(batch), json)));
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
    const ids = toSequences("prompts", prompts);
    const json = toOptions(options, "maxNewTokens", "temperature", "topK", "topP", "seed", "policy", "stop");
    const completions = this.#call((trainer) => trainer.sample(ids, json));
    return Array.from(completions, fromCompletion);
  }

  /**
   * Keeps a frozen copy of the adapter as it is now, which `policy` can then name. It replaces a snapshot of that name.
   * Snapshots outlast `load` but not `reset`, and are not saved.
   */
  snapshot(name: string): void {
    this.#call((trainer) => trainer.snapshot(toText("name", name)));
  }

  dropSnapshot(name: string): void {
    this.#call((trainer) => trainer.dropSnapshot(toText("name", name)));
  }

  /** The names of the trainer's snapshots. */
  snapshots(): string[] {
    return parseDetails<{ snapshots: string[] }>(this.#handle.resource.info()).snapshots;
  }

  /** Adds numbers, texts and lists of texts to the log of `output_dir`. The numbers are also shown and plotted. */
  log(figures: Readonly<Record<string, number | string | readonly string[]>>): void {
    this.#call((trainer) => trainer.log(toLogEntry(figures)));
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
