import type * as host from "fthost:train/training@0.1.0";

import { type Details, parseDetails } from "./details.ts";

/**
 * `weights[i]` weighs the log-probability of `tokens[i]` given the tokens before it.
 * The arrays are equally long, and `weights[0]` is zero.
 */
export interface Example {
  tokens: readonly number[];
  weights: readonly number[];
}

export const Example = {
  /** The prompt weighs zero, and the completion one. */
  fromCompletion(prompt: Iterable<number>, completion: Iterable<number>): Example {
    const [given, trained] = [[...prompt], [...completion]];
    return { tokens: [...given, ...trained], weights: [...given.map(() => 0), ...trained.map(() => 1)] };
  },
};

/** An example that the host encoded: trained tokens weigh one, the others zero. */
export interface Row extends Example {
  truncated: boolean;
  /** A dataset row's own. A chat has none. */
  columns: Details;
  /** In a `ranking` dataset, the row is the chosen reply and this is the other. */
  rejected: Example | undefined;
  /** In a dataset for KTO, this says whether the reply is desirable. Other rows lack it. */
  label?: boolean;
}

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

export function fromRow({ example, details }: host.Row): Row {
  const { truncated, columns = {}, rejected, label } = parseDetails<Partial<Row> & Pick<Row, "truncated">>(details);
  const lists = { tokens: Array.from(example.tokens), weights: Array.from(example.weights) };
  return { ...lists, truncated, columns, rejected, ...(typeof label === "boolean" && { label }) };
}
