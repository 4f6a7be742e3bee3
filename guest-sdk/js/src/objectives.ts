// The arguments and the result of the losses that the host computes: DPO and the clipped policy gradient.

import type * as host from "fthost:train/training@0.1.0";

import { type Details, parseDetails } from "./details.ts";
import { type Completion, Example } from "./example.ts";
import { oneEach, toExample, toFinite, toList, toWeights } from "./lower.ts";

export type Pair = readonly [chosen: Example, rejected: Example];

/** Σ weight · logProb of each side of a pair. */
export type PairLogProbs = readonly [chosen: number, rejected: number];

/** A sampled sequence. Each array has one entry per token, which is ignored where the token's weight is zero. */
export interface Rollout extends Example {
  /** The log-probabilities under the policy that sampled the tokens. */
  oldLogProbs: readonly number[];
  advantages: readonly number[];
}

export const Rollout = {
  /** Joins a prompt and a completion that was sampled from it. Each of the completion's tokens gets `advantage`. */
  fromSample(prompt: Iterable<number>, completion: Completion, advantage: number): Rollout {
    const given = [...prompt];
    const { tokens, weights } = Example.fromCompletion(given, toList("completion.tokens", completion?.tokens));
    const oldLogProbs = [...given.map(() => 0), ...completion.logProbs];
    return { tokens, weights, oldLogProbs, advantages: tokens.map(() => advantage) };
  },
};

/** The result of a trainer's `dpo` or `policyGradient`. */
export interface LossReport {
  loss: number;
  /** The loss's own metrics, such as DPO's `rewards/accuracies`. A trainer's `log` accepts them. */
  metrics: Record<string, number>;
  /** One array for each example, as from `forwardBackward`. A pair has two, the chosen reply's first. */
  logProbs: number[][];
  details: Details;
}

export function toPairs(pairs: readonly Pair[]): host.PreferencePair[] {
  return toList("pairs", pairs).map((pair, index) => {
    const [chosen, rejected] = oneEach(`pairs[${index}]`, pair, 2, "of chosen and rejected", index);
    return {
      chosen: toExample(`pairs[${index}][0]`, chosen, index),
      rejected: toExample(`pairs[${index}][1]`, rejected, index),
    };
  });
}

export function toReferences(references: readonly PairLogProbs[] | undefined, pairCount: number): Float64Array {
  if (references === undefined) return new Float64Array();
  const flat = oneEach("referenceLogProbs", references, pairCount, "pair").flatMap((reference, index) => {
    const place = `referenceLogProbs[${index}]`;
    const both = oneEach(place, reference, 2, "of chosen and rejected", index);
    return both.map((logProb, side) => toFinite(`${place}[${side}]`, logProb, index));
  });
  return new Float64Array(flat);
}

export function toRollouts(batch: readonly Rollout[]): host.Rollout[] {
  return toList("batch", batch).map((rollout, index) => ({
    example: toExample(`batch[${index}]`, rollout, index),
    oldLogProbs: toWeights(`batch[${index}].oldLogProbs`, rollout.oldLogProbs, index),
    advantages: toWeights(`batch[${index}].advantages`, rollout.advantages, index),
  }));
}

export function fromLossReport({ loss, metrics, scores, details }: host.LossReport): LossReport {
  return {
    loss,
    metrics: parseDetails<Record<string, number>>(metrics),
    logProbs: Array.from(scores, ({ logProbs }) => Array.from(logProbs)),
    details: parseDetails(details),
  };
}
