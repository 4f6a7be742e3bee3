// Each loss adds its gradient to the trainer's pending one; the caller then calls `optimStep`.
// They pass -∂loss/∂logProb as the weights of `forwardBackward`.

import { badArgument } from "./errors.ts";
import type { Example } from "./example.ts";
import { toBatch, toFinite, toList, unexpected } from "./lower.ts";
import { checkOptions, type Policy } from "./options.ts";
import type { Trainer } from "./trainer.ts";

export type Pair = readonly [chosen: Example, rejected: Example];

export interface DpoOptions {
  /** By default, the {@link margins} under policy `initial`. Pass them to score the reference only once. */
  referenceMargins?: readonly number[];
  /** 0.1 by default. */
  beta?: number;
}

const sum = (values: readonly number[]) => values.reduce((total, value) => total + value, 0);
const sigmoid = (x: number) => 1 / (1 + Math.exp(-x));
/** log(1 + eˣ), without overflow. */
const softplus = (x: number) => Math.max(x, 0) + Math.log1p(Math.exp(-Math.abs(x)));

function scaled({ tokens, weights }: Example, factor: number): Example {
  return { tokens, weights: Array.from(weights, (weight) => weight * factor) };
}

/** Σ weight · logProb of each example. */
function weightedSums(batch: readonly Example[], logProbs: number[][]): number[] {
  return batch.map(({ weights }, i) => sum(logProbs[i]!.map((logProb, at) => weights[at]! * logProb)));
}

function totalWeight(batch: readonly Example[]): number {
  // Before any arithmetic, which would spread one bad weight over the whole batch.
  toBatch(batch);
  const total = sum(batch.map(({ weights }) => sum(weights)));
  if (total === 0) throw badArgument("the batch's weights add up to 0, so it has no mean; give a token some weight");
  return total;
}

function oneEach<T>(place: string, given: ArrayLike<T> | undefined, count: number, per: string, index?: number) {
  const list = toList(place, given, index);
  if (list.length === count) return list;
  throw badArgument(`${place} has ${list.length} values; expected ${count}, one for each ${per}`, index);
}

/** -Σ weight · logProb / Σ weight, over the batch. */
export function crossEntropy(trainer: Trainer, batch: readonly Example[]): number {
  const total = totalWeight(batch);
  const logProbs = trainer.forwardBackward(batch.map((example) => scaled(example, 1 / total)));
  return -sum(weightedSums(batch, logProbs)) / total;
}

/** For each pair, Σ weight · logProb of the chosen example minus that of the rejected. It adds no gradient. */
export function margins(trainer: Trainer, pairs: readonly Pair[], policy: Policy = "current"): number[] {
  const checked = toList("pairs", pairs).map((pair, i) => oneEach(`pairs[${i}]`, pair, 2, "of chosen and rejected", i));
  // One call for each side, so that the index of an error is that of its pair.
  const score = (side: 0 | 1) => {
    const batch = checked.map((pair) => pair[side]!);
    return weightedSums(batch, trainer.logProbs(batch, { policy }));
  };
  const [chosen, rejected] = [score(0), score(1)];
  return chosen.map((value, i) => value - rejected[i]!);
}

/** The mean of -log sigmoid(beta · (margin - reference)). `accuracy` is the share of margins above their reference. */
export function dpo(
  trainer: Trainer,
  pairs: readonly Pair[],
  options: DpoOptions = {},
): { loss: number; accuracy: number } {
  checkOptions(options, "referenceMargins", "beta");
  const { referenceMargins = margins(trainer, pairs, "initial"), beta = 0.1 } = options;
  if (toFinite("beta", beta) <= 0) throw unexpected("beta", beta, "a number above 0");
  const count = pairs.length;
  const references = oneEach("referenceMargins", referenceMargins, count, "pair");
  const reference = (i: number) => toFinite(`referenceMargins[${i}]`, references[i], i);
  const gains = margins(trainer, pairs).map((margin, i) => margin - reference(i));
  const batch = pairs.flatMap(([chosen, rejected], i) => {
    const slope = (beta * sigmoid(-beta * gains[i]!)) / count;
    return [scaled(chosen, slope), scaled(rejected, -slope)];
  });
  trainer.forwardBackward(batch);
  const loss = sum(gains.map((gain) => softplus(-beta * gain))) / count;
  return { loss, accuracy: gains.filter((gain) => gain > 0).length / count };
}

/**
 * PPO's loss: the weighted mean of -min(r · A, clamp(r, 1 - clip, 1 + clip) · A), where r = exp(logProb - old).
 * `oldLogProbs[i]` has a value for each token of `batch[i]` whose weight is not zero, as a completion's `logProbs` do.
 * `advantages` has one for each example. `clip` is 0.2 by default.
 */
export function clippedPolicyGradient(
  trainer: Trainer,
  batch: readonly Example[],
  oldLogProbs: readonly (readonly number[])[],
  advantages: readonly number[],
  options: { clip?: number } = {},
): number {
  const { clip = 0.2 } = checkOptions(options, "clip");
  if (toFinite("clip", clip) < 0) throw unexpected("clip", clip, "a number that is at least 0");
  const total = totalWeight(batch);
  oneEach("oldLogProbs", oldLogProbs, batch.length, "example");
  oneEach("advantages", advantages, batch.length, "example");

  const logProbs = trainer.logProbs(batch);
  let loss = 0;
  const slopes = batch.map(({ tokens, weights }, i) => {
    const advantage = toFinite(`advantages[${i}]`, advantages[i], i);
    const [place, trained] = [`oldLogProbs[${i}]`, weights.filter((weight) => weight !== 0).length];
    const old = oneEach(place, oldLogProbs[i], trained, "token with a weight", i).values();
    const slope = (weight: number, at: number) => {
      if (weight === 0) return 0;
      const ratio = Math.exp(logProbs[i]![at]! - toFinite(`a value of ${place}`, old.next().value, i));
      const [plain, clipped] = [ratio * advantage, Math.min(Math.max(ratio, 1 - clip), 1 + clip) * advantage];
      loss -= (weight * Math.min(plain, clipped)) / total;
      // ∂r/∂logProb = r, and the clipped term is flat.
      return plain <= clipped ? (weight * plain) / total : 0;
    };
    return { tokens, weights: Array.from(weights, slope) };
  });
  trainer.forwardBackward(slopes);
  return loss;
}
