// The figures that a job has logged, read from its `curves` stream.

/** @import { Api } from "./api.js" */
/** @typedef {{ steps: number[], values: number[] }} Series Its steps rise. */

/** A guest may make up a new key on every line. */
export const MOST_KEYS = 200;

export class Figures {
  #api;
  #id;
  #offset = 0;
  #decoder = new TextDecoder();
  #unfinished = "";
  /** By key, and then by run. @type {Map<string, Map<string, Series>>} */
  series = new Map();
  /** Whether the last read reached the end. */
  complete = false;

  /** @param {Api} api @param {number} id */
  constructor(api, id) {
    this.#api = api;
    this.#id = id;
  }

  /** Reads on, and tells whether anything has changed. */
  async refresh() {
    const { bytes, next, size } = await this.#api.log(this.#id, "curves", this.#offset);
    const shrank = size < this.#offset;
    if (shrank) [this.series, this.#unfinished] = [new Map(), ""];
    [this.#offset, this.complete] = shrank ? [0, false] : [next, next === size];
    const lines = (this.#unfinished + this.#decoder.decode(bytes, { stream: true })).split("\n");
    this.#unfinished = lines.pop() ?? "";
    for (const line of lines) this.#add(line);
    return shrank || lines.length > 0;
  }

  /** @param {string} line */
  #add(line) {
    let entry;
    try {
      entry = JSON.parse(line);
    } catch {
      // A job that was killed may have left half a line.
      return;
    }
    const { run, step, ...figures } = entry ?? {};
    if (!Number.isFinite(step)) return;
    for (const [key, value] of Object.entries(figures)) {
      if (!Number.isFinite(value) || (!this.series.has(key) && this.series.size >= MOST_KEYS)) continue;
      /** @type {Map<string, Series>} */
      const runs = this.series.get(key) ?? new Map();
      const series = runs.get(String(run)) ?? { steps: [], values: [] };
      this.series.set(key, runs.set(String(run), series));
      // A job that goes on from a checkpoint takes these steps again.
      while ((series.steps.at(-1) ?? -Infinity) >= step) series.steps.pop();
      series.values.length = series.steps.length;
      series.steps.push(step);
      series.values.push(value);
    }
  }
}
