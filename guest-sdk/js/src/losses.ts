// Each loss adds its gradient to the trainer's pending one; the caller then calls `optimStep`.
// Any other loss can pass -∂loss/∂logProb as the weights of `forwardBackward`.
// A trainer's `dpo` and `policyGradient` have more options than the functions here.

import { type SoftExample, toSoftBatch } from "./distillation.ts";
import { badArgument, InvalidError } from "./errors.ts";
import type { Example } from "./example.ts";
import { oneEach, toBatch, toFinite, toList, unexpected } from "./lower.ts";
import type { LossReport, Pair, PairLogProbs, Rollout } from "./objectives.ts";
import { checkOptions, type Policy, type ScoreOptions, type SnapshotName } from "./options.ts";
import type { Trainer } from "./trainer.ts";

export type { Pair };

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

/** Σ weight · logProb. */
function dot(weights: readonly number[], logProbs: readonly number[]): number {
  return sum(logProbs.map((logProb, at) => weights[at]! * logProb));
}

/** Σ weight · logProb of each example. */
function weightedSums(batch: readonly Example[], logProbs: number[][]): number[] {
  return batch.map(({ weights }, i) => dot(weights, logProbs[i]!));
}

function totalWeight(batch: readonly Example[]): number {
  // Before any arithmetic, which would spread one bad weight over the whole batch.
  toBatch(batch);
  return nonZeroTotal(sum(batch.map(({ weights }) => sum(weights))));
}

function nonZeroTotal(total: number): number {
  if (total === 0) throw badArgument("the batch's weights add up to 0, so it has no mean; give a token some weight");
  return total;
}

/**
 * Has the host compute a loss in one pass. Returns undefined, with nothing changed, if the loss needs two passes.
 * `dpo` and `clippedPolicyGradient` take their loss without dropout or NEFTune's noise, so a trainer with either needs
 * a separate pass for it. They also accept arguments that the host refuses, such as weights whose sum is negative.
 */
function tryOnePass(trainer: Trainer, loss: () => LossReport): LossReport | undefined {
  const { dropout, neftune_noise_alpha } = trainer.info().details;
  if (dropout !== 0 || neftune_noise_alpha !== null) return undefined;
  try {
    return loss();
  } catch (error) {
    if (error instanceof InvalidError) return undefined;
    throw error;
  }
}

/** -Σ weight · logProb / Σ weight, over the batch. */
export function crossEntropy(trainer: Trainer, batch: readonly Example[]): number {
  const total = totalWeight(batch);
  const logProbs = trainer.forwardBackward(batch.map((example) => scaled(example, 1 / total)));
  return -sum(weightedSums(batch, logProbs)) / total;
}

/** Works like {@link crossEntropy}, with several targets for each token. It is the loss of distillation. */
export function softCrossEntropy(trainer: Trainer, batch: readonly SoftExample[]): number {
  // The check comes before any arithmetic, which would spread one bad weight over the whole batch.
  toSoftBatch(batch);
  const total = nonZeroTotal(sum(batch.flatMap(({ weights }) => weights.map(sum))));
  const normalized = batch.map((example) => ({
    ...example,
    weights: example.weights.map((row) => Array.from(row, (weight) => weight / total)),
  }));
  const logProbs = trainer.forwardBackwardTargets(normalized);
  return -sum(normalized.flatMap(({ weights }, i) => weights.map((row, at) => dot(row, logProbs[i]![at]!))));
}

/** For each pair, Σ weight · logProb of the chosen example and of the rejected. It adds no gradient. */
export function pairLogProbs(trainer: Trainer, pairs: readonly Pair[], options: ScoreOptions = {}): PairLogProbs[] {
  const checked = toList("pairs", pairs).map((pair, i) => oneEach(`pairs[${i}]`, pair, 2, "of chosen and rejected", i));
  // One call for each side, so that the index of an error is that of its pair.
  const score = (side: 0 | 1) => {
    const batch = checked.map((pair) => pair[side]!);
    return weightedSums(batch, trainer.logProbs(batch, options));
  };
  const [chosen, rejected] = [score(0), score(1)];
  return chosen.map((value, i) => [value, rejected[i]!]);
}

/** For each pair, Σ weight · logProb of the chosen example minus that of the rejected. It adds no gradient. */
export function margins(trainer: Trainer, pairs: readonly Pair[], policy: Policy | SnapshotName = "current"): number[] {
  return pairLogProbs(trainer, pairs, { policy }).map(([chosen, rejected]) => chosen - rejected);
}

/**
 * The mean of -log sigmoid(beta · (margin - reference)). `accuracy` is the share of margins above their reference.
 * The loss is taken without dropout, so a trainer with `lora_dropout` makes two passes.
 */
export function dpo(
  trainer: Trainer,
  pairs: readonly Pair[],
  options: DpoOptions = {},
): { loss: number; accuracy: number } {
  checkOptions(options, "referenceMargins", "beta");
  const { referenceMargins = margins(trainer, pairs, "initial"), beta = 0.1 } = options;
  if (toFinite("beta", beta) <= 0) throw unexpected("beta", beta, "a number above 0");
  const count = pairs.length;
  const given = oneEach("referenceMargins", referenceMargins, count, "pair");
  const references = Array.from(given, (margin, i) => toFinite(`referenceMargins[${i}]`, margin, i));

  // The loss depends only on the difference of a pair's two reference log-probabilities.
  const referenceLogProbs = references.map((margin): PairLogProbs => [margin, 0]);
  const report = tryOnePass(trainer, () => trainer.dpo(pairs, { referenceLogProbs, prefBeta: beta }));
  if (report === undefined) return dpoInTwoPasses(trainer, pairs, references, beta);
  const sums = weightedSums(pairs.flat(), report.logProbs);
  const wins = references.filter((reference, i) => sums[2 * i]! - sums[2 * i + 1]! > reference);
  return { loss: report.loss, accuracy: wins.length / count };
}

function dpoInTwoPasses(trainer: Trainer, pairs: readonly Pair[], references: number[], beta: number) {
  const count = pairs.length;
  const gains = margins(trainer, pairs).map((margin, i) => margin - references[i]!);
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
 * The loss is taken without dropout, so a trainer with `lora_dropout` makes two passes.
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

  const rollouts = batch.map(({ tokens, weights }, i): Rollout => {
    const advantage = toFinite(`advantages[${i}]`, advantages[i], i);
    const [place, trained] = [`oldLogProbs[${i}]`, weights.filter((weight) => weight !== 0).length];
    const old = oneEach(place, oldLogProbs[i], trained, "token with a weight", i).values();
    const nextOld = (weight: number) => (weight === 0 ? 0 : toFinite(`a value of ${place}`, old.next().value, i));
    const spread = Array.from(weights, nextOld);
    return { tokens, weights, oldLogProbs: spread, advantages: spread.map(() => advantage) };
  });
  const report = tryOnePass(trainer, () => trainer.policyGradient(rollouts, { clip }));
  return report?.loss ?? policyGradientInTwoPasses(trainer, rollouts, clip, total);
}

function policyGradientInTwoPasses(trainer: Trainer, batch: Rollout[], clip: number, total: number): number {
  const logProbs = trainer.logProbs(batch);
  let loss = 0;
  const slopes = batch.map(({ tokens, weights, oldLogProbs, advantages }, i) => {
    const slope = (weight: number, at: number) => {
      if (weight === 0) return 0;
      const ratio = Math.exp(logProbs[i]![at]! - oldLogProbs[at]!);
      const advantage = advantages[at]!;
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
