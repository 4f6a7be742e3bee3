// Each device's reserved memory over time, stacked by tenant.

/** @import { Device, Status } from "./api.js" */
import { COLOURS, Chart, labelsAcross, multiples } from "./chart.js";
import { legend } from "./controls.js";
import { byId, element, list, setText, typed } from "./dom.js";
import { duration, size, visible } from "./text.js";

const SHORTEST_SECONDS = 60;
const TICK_SECONDS = [10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400, 172800, 345600];

/** @param {number} seconds @param {number} labels @returns {import("./chart.js").Axis} seconds from now */
function timeAxis(seconds, labels) {
  const step = TICK_SECONDS.find((each) => each * labels >= seconds) ?? seconds;
  const label = (/** @type {number} */ at) => (at ? `−${duration(-at).replace(/ 0 \w+$/, "")}` : "now");
  return { from: -seconds, to: 0, ticks: multiples(-seconds, 0, step).map((at) => [at, label(at)]) };
}

export class Devices {
  #period = typed("period", HTMLSelectElement);
  /** A tenant keeps its colour on every device, and while others come and go. @type {Map<string, string>} */
  #looks = new Map();
  /** @type {Status | undefined} */
  #status;
  #rows = list(byId("devices"), (/** @type {Device} */ device) => device.name, (device) => this.#row(device));

  constructor() {
    const draw = () => this.#rows(this.#status?.devices ?? []);
    this.#period.addEventListener("change", draw);
    addEventListener("resize", draw);
  }

  /** @param {Status} status */
  show(status) {
    const { memory_bytes, devices, running } = status.account.caps;
    const where = devices === 1 ? "1 device" : `each of ${devices} devices`;
    const jobs = running === 1 ? "1 job" : `${running} jobs`;
    setText(byId("caps"), `You may use ${size(memory_bytes)} on ${where}, and run ${jobs} at once`);
    const first = !this.#status;
    this.#status = status;
    this.#rows(status.devices);
    // A chart has no size until all are in the document.
    if (first) this.#rows(status.devices);
  }

  /** @param {Device} device @returns {import("./dom.js").Row<Device>} */
  #row({ name, description }) {
    const [reserved, frame] = [element("span", { className: "amount" }), element("div", { className: "chart" })];
    const keys = element("ul", { className: "legend" });
    const showKeys = legend(keys);
    const about = element("span", { className: "hint clipped" }, visible(description));
    const caption = element("figcaption", {}, element("h3", {}, visible(name)), about, reserved);
    return {
      node: element("figure", {}, caption, frame, keys),
      show: (device) => {
        setText(reserved, `${size(device.reserved_bytes)} of ${size(device.capacity_bytes)}`);
        if (this.#status) showKeys(this.#draw(frame, device, this.#status));
      },
    };
  }

  /** @param {string | null} tenant @param {string} own */
  #look(tenant, own) {
    if (tenant === null) return "colour-rest";
    if (tenant === own) return "colour-0";
    const look = this.#looks.get(tenant) ?? `colour-${1 + (this.#looks.size % (COLOURS - 1))}`;
    this.#looks.set(tenant, look);
    return look;
  }

  /** @param {HTMLElement} frame @param {Device} device @param {Status} status */
  #draw(frame, { name, capacity_bytes: capacity, history }, { now, account }) {
    const known = now - (history[0]?.at ?? now);
    const seconds = Math.max(SHORTEST_SECONDS, Math.min(Number(this.#period.value), known));
    const spans = history
      .map(({ at, shares }, index) => ({
        from: Math.max(-seconds, Math.min(0, at - now)),
        to: Math.min(0, (history[index + 1]?.at ?? now) - now),
        held: new Map(shares.map(({ tenant, bytes }) => [tenant, bytes])),
        stacked: 0,
      }))
      .filter(({ to }) => to > -seconds);

    const chart = new Chart(frame, `Reserved memory of ${name} over time`, timeAxis(seconds, labelsAcross(frame)), {
      from: 0,
      to: capacity,
      ticks: [0, capacity / 2, capacity].map((at) => [at, at ? size(at) : "0"]),
    });
    const tenants = new Set([account.name, ...spans.flatMap(({ held }) => [...held.keys()]).toSorted()]);
    /** @returns {[number, number][]} */
    const edge = () => spans.flatMap(({ from, to, stacked }) => [[from, stacked], [to, stacked]]);
    const keys = [...tenants].map((tenant) => {
      const [below, look] = [edge(), this.#look(tenant, account.name)];
      for (const span of spans) span.stacked += span.held.get(tenant) ?? 0;
      chart.area([...edge(), ...below.toReversed()], look);
      const label = tenant === account.name ? `${tenant} (you)` : (tenant ?? "all others");
      return { label, look, value: size(spans.at(-1)?.held.get(tenant) ?? 0) };
    });
    chart.rule(capacity, "capacity");
    return keys;
  }
}
