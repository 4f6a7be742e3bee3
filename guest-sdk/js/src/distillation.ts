// The two halves of distillation: a teacher's likeliest tokens, and a student's weighted targets.

import type * as host from "fthost:train/training@0.1.0";

import { type Details, parseDetails } from "./details.ts";
import { badArgument } from "./errors.ts";
import type { Example } from "./example.ts";
import { oneEach, toIds, toList, toWeights, unexpected } from "./lower.ts";

/** What a model predicted for each token of a sequence. Nothing predicts the first token, so its entries are zero. */
export interface TokenScores {
  /** The log-probability of each token, given the tokens before it. */
  logProbs: number[];
  /** `topTokens[i]` lists the likeliest ids in the place of token `i`, with the likeliest first. */
  topTokens: number[][];
  /** The log-probability of each of `topTokens`. */
  topLogProbs: number[][];
  details: Details;
}

/**
 * `weights[i][j]` weighs the log-probability of `targets[i][j]` given the tokens before `tokens[i]`.
 * Every token has the same number of targets, and the first token's weights are zero.
 */
export interface SoftExample {
  tokens: readonly number[];
  targets: readonly (readonly number[])[];
  weights: readonly (readonly number[])[];
}

export const SoftExample = {
  /**
   * Makes a teacher's top k into a student's targets. `teacher` holds the scores of `example.tokens`.
   * Each token's weight is shared among its k targets in proportion to the teacher's probabilities. So the teacher's
   * distribution is renormalized over its top k, and a prompt's tokens stay untrained.
   */
  fromTeacher(example: Example, teacher: TokenScores): SoftExample {
    const tokenWeights = toList("example.weights", example?.weights);
    const top = oneEach("teacher.topLogProbs", teacher?.topLogProbs, tokenWeights.length, "token of the example");
    if (top[0]?.length === 0) {
      throw badArgument("the teacher's scores have no top tokens; give scoreTokens a topK of at least 1");
    }
    const weights = top.map((logProbs, at) => {
      const probabilities = logProbs.map(Math.exp);
      const mass = probabilities.reduce((total, probability) => total + probability, 0);
      return probabilities.map((probability) => (tokenWeights[at]! * probability) / mass);
    });
    return { tokens: example.tokens, targets: teacher.topTokens, weights };
  },
};

/** The host takes the targets of all tokens in one list, and their weights in another. */
export function toSoftBatch(batch: readonly SoftExample[]): host.SoftExample[] {
  return toList("batch", batch).map((example, index) => {
    const place = `batch[${index}]`;
    if (!example) throw unexpected(place, example, "a soft example", index);
    const tokens = toIds(`${place}.tokens`, example.tokens, index);
    const targetRows = oneEach(`${place}.targets`, example.targets, tokens.length, "token", index);
    const weightRows = oneEach(`${place}.weights`, example.weights, tokens.length, "token", index);

    const targetsPerToken = tokens.length === 0 ? 0 : toList(`${place}.targets[0]`, targetRows[0], index).length;
    const targets = new Uint32Array(tokens.length * targetsPerToken);
    const weights = new Float32Array(targets.length);
    for (let at = 0; at < tokens.length; at++) {
      const ids = oneEach(`${place}.targets[${at}]`, targetRows[at], targetsPerToken, "target of token 0", index);
      const numbers = oneEach(`${place}.weights[${at}]`, weightRows[at], targetsPerToken, "target", index);
      targets.set(toIds(`${place}.targets[${at}]`, ids, index), at * targetsPerToken);
      weights.set(toWeights(`${place}.weights[${at}]`, numbers, index), at * targetsPerToken);
    }
    return { tokens, targetsPerToken, targets, weights };
  });
}

/** Splits a flat list into one equal part for each token. */
function byToken(flat: Uint32Array | Float32Array, tokenCount: number): number[][] {
  const width = flat.length / tokenCount;
  return Array.from({ length: tokenCount }, (_, at) => Array.from(flat.subarray(at * width, (at + 1) * width)));
}

export function fromTokenScores({ logProbs, topTokens, topLogProbs, details }: host.TokenScores): TokenScores {
  return {
    logProbs: Array.from(logProbs),
    topTokens: byToken(topTokens, logProbs.length),
    topLogProbs: byToken(topLogProbs, logProbs.length),
    details: parseDetails(details),
  };
}

export function fromTargetScores(batch: host.SoftExample[], scores: host.Scores[]): number[][][] {
  return batch.map(({ tokens }, index) => byToken(scores[index]!.logProbs, tokens.length));
}
