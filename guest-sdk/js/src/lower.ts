// Turns the user's values into the contract's, and refuses those that would change on the way.

import type * as host from "fthost:train/training@0.1.0";

import { badArgument, InvalidError } from "./errors.ts";
import type { Example } from "./example.ts";

export const MAX_U32 = 2 ** 32 - 1;

function shown(value: unknown): string {
  if (typeof value === "string") return JSON.stringify(value);
  if (typeof value === "bigint") return `${value}n`;
  if (typeof value === "function") return "a function";
  return typeof value === "object" && value !== null ? `an object (${value.constructor?.name})` : String(value);
}

export function unexpected(place: string, found: unknown, expected: string, index?: number): InvalidError {
  return badArgument(`${place} is ${shown(found)}; expected ${expected}`, index);
}

export function toText(place: string, value: string): string {
  if (typeof value !== "string") throw unexpected(place, value, "a string");
  return value;
}

export function toFinite(place: string, value: number | undefined, index?: number): number {
  if (value === undefined || !Number.isFinite(value)) throw unexpected(place, value, "a finite number", index);
  return value;
}

export function toCount(place: string, value: number): number {
  if (!Number.isSafeInteger(value) || value < 0) throw unexpected(place, value, "a whole number, at least 0");
  return value;
}

/** Typed arrays pass too. An array is not copied, as the engine is slow to collect large ones. */
export function toList<T>(place: string, list: ArrayLike<T> | undefined, index?: number): readonly T[] {
  if (Array.isArray(list)) return list;
  if (typeof list !== "object" || typeof list?.length !== "number") throw unexpected(place, list, "an array", index);
  return Array.from(list);
}

/** Checks that a list has `count` items, one for each `per`. */
export function oneEach<T>(place: string, given: ArrayLike<T> | undefined, count: number, per: string, index?: number) {
  const list = toList(place, given, index);
  if (list.length === count) return list;
  throw badArgument(`${place} has ${list.length} values; expected ${count}, one for each ${per}`, index);
}

export function toIds(place: string, given: ArrayLike<number>, index?: number): Uint32Array {
  const ids = toList(place, given, index);
  const at = ids.findIndex((id) => !Number.isInteger(id) || id < 0 || id > MAX_U32);
  if (at >= 0) throw unexpected(`${place}[${at}]`, ids[at], "a token id", index ?? at);
  return new Uint32Array(ids);
}

export function toSequences(place: string, sequences: readonly (readonly number[])[]): Uint32Array[] {
  return toList(place, sequences).map((sequence, index) => toIds(`${place}[${index}]`, sequence, index));
}

export function toWeights(place: string, given: ArrayLike<number>, index: number): Float32Array {
  const weights = toList(place, given, index);
  const at = weights.findIndex((weight) => typeof weight !== "number" || !Number.isFinite(Math.fround(weight)));
  if (at >= 0) throw unexpected(`${place}[${at}]`, weights[at], "a number that is finite in 32 bits", index);
  return new Float32Array(weights);
}

export function toExample(place: string, example: Example | undefined, index: number): host.Example {
  if (!example) throw unexpected(place, example, "an example", index);
  return {
    tokens: toIds(`${place}.tokens`, example.tokens, index),
    weights: toWeights(`${place}.weights`, example.weights, index),
  };
}

export function toBatch(batch: readonly Example[]): host.Example[] {
  return toList("batch", batch).map((example, index) => toExample(`batch[${index}]`, example, index));
}

/** Whether `JSON.stringify` keeps the value, rather than dropping it or writing `null` or `{}` for it. */
function survives(value: unknown, inArray: boolean): boolean {
  if (typeof value === "number") return Number.isFinite(value);
  if (typeof value === "object") return value === null || Array.isArray(value) || !(Symbol.iterator in value);
  return value === undefined ? !inArray : typeof value === "string" || typeof value === "boolean";
}

/** A key whose value is `undefined` is left out. */
export function toJson(place: string, object: object, reason = "bad-argument"): string {
  const refusal = (message: string) => new InvalidError(message, { reason });
  if (typeof object !== "object" || object === null || Symbol.iterator in object) {
    throw refusal(`${place} is ${shown(object)}; expected a plain object`);
  }
  const paths = new Map<unknown, string>();
  return JSON.stringify(object, function (this: unknown, key, value: unknown) {
    const [parent, inArray] = [paths.get(this), Array.isArray(this)];
    const path = parent === undefined ? place : parent + (inArray ? `[${key}]` : `.${key}`);
    if (!survives(value, inArray)) throw refusal(`${path} is ${shown(value)}, which JSON cannot carry`);
    if (typeof value === "object") paths.set(value, path);
    return value;
  });
}
