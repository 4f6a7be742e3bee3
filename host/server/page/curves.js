// The chart of the selected job's figures.

/** @import { Axis } from "./chart.js" */
/** @import { Figures } from "./figures.js" */
import { COLOURS, Chart, labelsAcross, multiples, roundStep } from "./chart.js";
import { choices, legend } from "./controls.js";
import { byId, setText, typed } from "./dom.js";
import { MOST_KEYS } from "./figures.js";
import { count, figure } from "./text.js";

/** Of the runs, the last so many are drawn and offered, and the last `COLOURS` of those are coloured. */
const MOST_RUNS = 500;

/** The least and the most of the finite values. @param {number[][]} lists */
function range(lists) {
  let [least, most] = [Infinity, -Infinity];
  for (const values of lists) {
    for (const value of values) {
      if (Number.isFinite(value)) [least, most] = [Math.min(least, value), Math.max(most, value)];
    }
  }
  return least <= most ? [least, most] : [0, 1];
}

/** @param {number[][]} steps @param {number} labels @returns {Axis} */
function stepAxis(steps, labels) {
  const [first, last] = range(steps);
  const [from, to] = [Math.min(0, first), Math.max(1, last)];
  const ticks = multiples(from, to, roundStep(Math.max(1, (to - from) / labels)));
  return { from, to, ticks: ticks.map((at) => [at, count(at)]) };
}

/** @param {number[][]} heights @param {boolean} logarithmic @returns {Axis} */
function valueAxis(heights, logarithmic) {
  const [least, most] = range(heights);
  const room = (most - least || Math.abs(most) || 1) / 20;
  const [from, to] = [least - room, most + room];
  const even = (/** @type {number} */ low, /** @type {number} */ high) =>
    multiples(low, high, roundStep((high - low) / 6));
  let ticks = even(from, to);
  if (logarithmic) {
    ticks = to - from < 1 ? even(10 ** from, 10 ** to).map(Math.log10) : ticks;
    ticks = to - from >= 2 ? multiples(from, to, Math.ceil((to - from) / 6)) : ticks;
  }
  const digits = logarithmic && to - from >= 1 ? 2 : 5;
  const labelled = ticks.filter(Number.isFinite);
  return { from, to, ticks: labelled.map((at) => [at, figure(logarithmic ? 10 ** at : at, digits)]) };
}

export class Curves {
  #figure = typed("figure", HTMLSelectElement);
  #run = typed("run", HTMLSelectElement);
  #logarithmic = typed("logarithmic", HTMLInputElement);
  #frame = byId("curves-chart");
  #offerFigures = choices(this.#figure);
  #offerRuns = choices(this.#run);
  #legend = legend(byId("curves-legend"));
  /** @type {Figures | undefined} */
  #figures;
  /** Until someone picks one, it is the loss as soon as there is one. @type {string | undefined} */
  #picked;

  constructor() {
    this.#figure.addEventListener("change", () => (this.#picked = this.#figure.value));
    byId("curves").addEventListener("change", () => this.#draw());
    addEventListener("resize", () => this.#draw());
  }

  /** @param {Figures} figures */
  show(figures) {
    if (figures !== this.#figures) this.#run.value = "";
    this.#figures = figures;
    this.#draw();
  }

  #draw() {
    const all = this.#figures?.series;
    byId("curves").hidden = !all?.size;
    if (!all?.size) return;
    const keys = [...all.keys()];
    const key = [this.#picked, "loss"].find((each) => each !== undefined && all.has(each)) ?? keys[0];
    this.#offerFigures(keys.map((each) => [each, each]));
    if (this.#figure.value !== key) this.#figure.value = key;

    // `eval_loss` is drawn with `loss`, and so on.
    const drawnKeys = [key, `eval_${key}`].filter((each) => all.has(each));
    const everyRun = [...new Set(drawnKeys.flatMap((each) => [...(all.get(each)?.keys() ?? [])]))];
    const runs = everyRun.slice(-MOST_RUNS);
    /** @type {[string, string][]} */
    const offered = runs.map((run) => [`run ${run}`, `run ${run}`]);
    this.#offerRuns([["", "All runs"], ...offered]);
    this.#run.hidden = runs.length < 2;

    const logarithmic = this.#logarithmic.checked;
    const only = this.#run.value;
    const lines = runs.flatMap((run, index) => {
      if (only && only !== `run ${run}`) return [];
      const coloured = Boolean(only) || index >= runs.length - COLOURS;
      const colour = coloured ? `colour-${index % COLOURS}` : "colour-rest faint";
      return drawnKeys.flatMap((each) => {
        const { steps, values } = all.get(each)?.get(run) ?? {};
        if (!steps || !values) return [];
        const label = runs.length > 1 ? `run ${run} ${each}` : each;
        const look = each === key ? colour : `${colour} dashed`;
        const heights = logarithmic ? values.map(Math.log10) : values;
        return [{ steps, heights, coloured, label, look, value: figure(values[values.length - 1]) }];
      });
    });

    const across = stepAxis(lines.map((line) => line.steps), labelsAcross(this.#frame));
    const up = valueAxis(lines.map((line) => line.heights), logarithmic);
    const chart = new Chart(this.#frame, `${key} by step`, across, up);
    for (const { steps, heights, look } of lines) chart.line(steps, heights, look);
    this.#legend(lines.filter((line) => line.coloured));
    const notes = [
      everyRun.length > MOST_RUNS && `Of ${count(everyRun.length)} runs, the last ${MOST_RUNS} are shown.`,
      !only && runs.length > COLOURS && `Runs before the last ${COLOURS} are grey.`,
      keys.length >= MOST_KEYS && `Only the first ${MOST_KEYS} figures are offered.`,
    ];
    setText(byId("curves-note"), notes.filter(Boolean).join(" "));
  }
}
