import type { Adamw } from "fthost:train/training@0.1.0";

import { badArgument } from "./errors.ts";
import { toFinite, toJson, unexpected } from "./lower.ts";
import type { PairLogProbs } from "./objectives.ts";

/** `initial` is the adapter as it was opened, and `base` is no adapter. */
export type Policy = "current" | "initial" | "base";

/** The name that a trainer's `snapshot` was given. This form of `string` lets editors still offer each `Policy`. */
export type SnapshotName = string & Record<never, never>;

export interface ScoreOptions {
  temperature?: number;
  policy?: Policy | SnapshotName;
}

export interface ScoreTokensOptions extends ScoreOptions {
  /** The number of likeliest tokens to find at each position: none by default. */
  topK?: number;
}

export interface ScoreTargetsOptions extends ScoreOptions {
  /** Scores the targets of every token, including those of a token whose weights are all zero. */
  allPositions?: boolean;
}

/** The options of every loss that the host computes. */
export interface LossOptions {
  temperature?: number;
  /** `mean` by default. */
  reduction?: "mean" | "sum";
  /** Reports the loss without adding a gradient. Dropout is then off. */
  forwardOnly?: boolean;
}

/** The options from `prefLoss` to `simpoGamma` have the meanings and the defaults of a config's keys. */
export interface PreferenceOptions extends LossOptions {
  /** The policy under which the host scores the pairs: `initial` by default. */
  reference?: Policy | SnapshotName;
  /** The reference's own scores, as from `losses.pairLogProbs`. They may come from another model. */
  referenceLogProbs?: readonly PairLogProbs[];
  prefLoss?: "sigmoid" | "hinge" | "ipo" | "orpo" | "simpo";
  prefBeta?: number;
  prefFtx?: number;
  dpoLabelSmoothing?: number;
  simpoGamma?: number;
}

/** The ratio is clipped to the range from 1 - `clipLow` to 1 + `clipHigh`. */
export interface PolicyGradientOptions extends LossOptions {
  /** The default of both bounds, which is 0.2 by default. */
  clip?: number;
  clipLow?: number;
  clipHigh?: number;
}

/** The defaults sample the model's own distribution. */
export interface SampleOptions {
  maxNewTokens?: number;
  /** Zero is greedy. */
  temperature?: number;
  topK?: number;
  topP?: number;
  /** Each prompt has its own random stream, and a call without a seed advances them. */
  seed?: number;
  policy?: Policy | SnapshotName;
  /** Texts or token ids. They replace the template's. */
  stop?: readonly (string | number)[];
}

export interface AdamWOptions {
  /** 0.9 by default. */
  beta1?: number;
  /** 0.999 by default. */
  beta2?: number;
  /** 1e-8 by default. */
  epsilon?: number;
  /** 0 by default. */
  weightDecay?: number;
  /** The gradient is scaled down to this L2 norm: 1 by default, and `null` for no limit. */
  maxGradNorm?: number | null;
}

/** Catches a misspelt option, and a value that stands where the options should. */
export function checkOptions<T extends object>(options: T, ...known: (keyof T & string)[]): T {
  const expected = known.join(", ");
  if (typeof options !== "object" || options === null || Array.isArray(options)) {
    throw unexpected("options", options, `an object with any of ${expected}`);
  }
  const unknown = Object.keys(options).find((key) => !known.some((name) => name === key));
  if (unknown !== undefined) throw badArgument(`options: ${unknown} is unknown; expected any of ${expected}`);
  return options;
}

/** The host spells its options in snake_case. */
export function toOptions<T extends object>(options: T, ...known: (keyof T & string)[]): string {
  const entries = Object.entries(checkOptions(options, ...known));
  const respelled = entries.map(([key, value]) => [key.replaceAll(/[A-Z]/g, "_$&").toLowerCase(), value]);
  return toJson("options", Object.fromEntries(respelled));
}

export function toAdamW(learningRate: number, options: AdamWOptions): Adamw {
  checkOptions(options, "beta1", "beta2", "epsilon", "weightDecay", "maxGradNorm");
  const { beta1 = 0.9, beta2 = 0.999, epsilon = 1e-8, weightDecay = 0, maxGradNorm = 1 } = options;
  return {
    learningRate: toFinite("learningRate", learningRate),
    beta1: toFinite("beta1", beta1),
    beta2: toFinite("beta2", beta2),
    epsilon: toFinite("epsilon", epsilon),
    weightDecay: toFinite("weightDecay", weightDecay),
    maxGradNorm: maxGradNorm === null ? undefined : toFinite("maxGradNorm", maxGradNorm),
  };
}
