// Axes, lines and areas in SVG, drawn at the size that they are shown.

/** How many `colour-N` classes the style sheet has. */
export const COLOURS = 8;
const MARGIN = { top: 10, right: 10, bottom: 22, left: 58 };

/** @typedef {{ from: number, to: number, ticks: [at: number, label: string][] }} Axis */

/** @param {string} tag @param {Record<string, string | number>} attributes @param {string} text */
function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.textContent = text;
  return made;
}

/** The multiples of `step` in a range. @param {number} from @param {number} to @param {number} step */
export function multiples(from, to, step) {
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.min(20, Math.floor(to / step) - first + 1) }, (_, index) => (first + index) * step);
}

/** The least of 1, 2 or 5 times a power of ten that is at least this. @param {number} least */
export function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
}

/** How many labels fit side by side. @param {HTMLElement} frame */
export const labelsAcross = (frame) => Math.max(2, Math.floor((frame.clientWidth - MARGIN.left) / 80));

/** Replaces what `frame` shows. */
export class Chart {
  #svg;
  #x;
  #y;

  /** @param {HTMLElement} frame @param {string} description @param {Axis} across @param {Axis} up */
  constructor(frame, description, across, up) {
    const { clientWidth: width, clientHeight: height } = frame;
    const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
    /** @type {(axis: Axis, start: number, end: number) => (value: number) => number} */
    const scale = ({ from, to }, start, end) => (value) =>
      Math.round((start + ((value - from) / (to - from) || 0) * (end - start)) * 10) / 10;
    this.#x = scale(across, left, right);
    this.#y = scale(up, bottom, top);

    this.#svg = shape("svg", { width, height, role: "img", "aria-label": description });
    for (const [at, label] of up.ticks) {
      this.rule(at, "grid");
      this.#svg.append(shape("text", { x: left - 8, y: this.#y(at) + 4, "text-anchor": "end" }, label));
    }
    this.rule(up.from, "base");
    for (const [at, label] of across.ticks) {
      const x = this.#x(at);
      this.#svg.append(shape("text", { x, y: height - 4, "text-anchor": x > right - 16 ? "end" : "middle" }, label));
    }
    frame.replaceChildren(this.#svg);
  }

  /** A line across the chart. @param {number} at @param {string} look */
  rule(at, look) {
    const [y, x2] = [Math.round(this.#y(at)) + 0.5, Number(this.#svg.getAttribute("width")) - MARGIN.right];
    this.#svg.append(shape("line", { x1: MARGIN.left, x2, y1: y, y2: y, class: look }));
  }

  /** @param {[x: number, y: number][]} outline @param {string} look */
  area(outline, look) {
    const points = outline.map(([x, y]) => `${this.#x(x)},${this.#y(y)}`).join(" ");
    this.#svg.append(shape("polygon", { points, class: `area ${look}` }));
  }

  /**
   * Of the points in one column of pixels it keeps the highest and the lowest, so no spike is lost.
   * @param {number[]} xs rising @param {number[]} ys @param {string} look
   */
  line(xs, ys, look) {
    /** @type {Map<number, { first: number, least: number, most: number }>} */
    const columns = new Map();
    for (const [index, value] of ys.entries()) {
      if (!Number.isFinite(value)) continue;
      const [x, y] = [Math.round(this.#x(xs[index])), this.#y(value)];
      const { first, least, most } = columns.get(x) ?? { first: y, least: y, most: y };
      columns.set(x, { first, least: Math.min(least, y), most: Math.max(most, y) });
    }
    const points = [...columns].map(([x, { first, least, most }]) =>
      first - least < most - first ? `${x},${least} ${x},${most}` : `${x},${most} ${x},${least}`,
    );
    const dot = points.length === 1 ? " dot" : "";
    this.#svg.append(shape("polyline", { points: points.join(" "), class: `line ${look}${dot}` }));
  }
}
