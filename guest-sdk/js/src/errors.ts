import type { Error as HostError, Shortfall } from "fthost:train/types@0.1.0";

import { type Details, parseDetails } from "./details.ts";

/** Why a call failed. None ends the experiment: the next call starts clean. */
export class FthostError extends Error {
  override name = "FthostError";
  /** A stable word, such as `diverged`, `disk-full` or `worker-lost`. */
  readonly reason: string;
  /** Which item of a batch is wrong. */
  readonly index: number | undefined;
  readonly details: Details;

  constructor(message: string, details: Details) {
    super(message);
    this.reason = typeof details.reason === "string" ? details.reason : "";
    this.index = typeof details.index === "number" ? details.index : undefined;
    this.details = details;
  }
}

/** A config, dataset, model or argument is wrong. */
export class InvalidError extends FthostError {
  override name = "InvalidError";
}

/** The work does not fit in what is left of the budget. The details are the leanest plan. */
export class OverBudgetError extends FthostError {
  override name = "OverBudgetError";
  readonly neededBytes: number;
  readonly availableBytes: number;
  /** Changes to the config that would make it fit. */
  readonly advice: string;

  constructor({ neededBytes, availableBytes, advice, details }: Shortfall) {
    const [needed, available] = [Math.ceil(Number(neededBytes) / 2 ** 20), availableBytes >> 20n];
    super(`the leanest plan needs ${needed} MiB, and ${available} MiB is available. ${advice}`, parseDetails(details));
    this.neededBytes = Number(neededBytes);
    this.availableBytes = Number(availableBytes);
    this.advice = advice;
  }
}

/** The experiment was not granted this path, model or device. */
export class DeniedError extends FthostError {
  override name = "DeniedError";
}

/** Ended from outside. The details name the last `checkpoint`, if there is one. */
export class CancelledError extends FthostError {
  override name = "CancelledError";
}

/** Anything else. */
export class FailedError extends FthostError {
  override name = "FailedError";
}

const PROBLEMS = { invalid: InvalidError, denied: DeniedError, cancelled: CancelledError, failed: FailedError };

export function badArgument(message: string, index?: number): InvalidError {
  return new InvalidError(message, { reason: "bad-argument", index });
}

/** The bindings throw the error of a WIT `result` as the `payload` of an `Error`. Anything else is thrown on. */
export function payloadOf<T>(thrown: unknown): T {
  // They live in another realm, so `instanceof Error` would be false.
  if (typeof thrown === "object" && thrown !== null && "payload" in thrown) return thrown.payload as T;
  throw thrown;
}

/** Makes a host call, and throws its error as one of the classes above. */
export function attempt<T>(call: () => T): T {
  try {
    return call();
  } catch (thrown) {
    const { tag, val } = payloadOf<HostError>(thrown);
    throw tag === "over-budget" ? new OverBudgetError(val) : new PROBLEMS[tag](val.message, parseDetails(val.details));
  }
}
