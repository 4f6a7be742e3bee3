import type { Adamw } from "fthost:train/training@0.1.0";

import { badArgument } from "./errors.ts";
import { toFinite, toJson, unexpected } from "./lower.ts";

/** `initial` is the adapter as it was opened, and `base` is no adapter. */
export type Policy = "current" | "initial" | "base";

export interface ScoreOptions {
  temperature?: number;
  policy?: Policy;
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
  policy?: Policy;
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
