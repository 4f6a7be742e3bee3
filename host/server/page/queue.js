// The tenant's jobs: all that run or wait, and then one page of those that have ended.

/** @import { Api, Counts, Job, Status } from "./api.js" */
import { JOBS_PAGE, isActive } from "./api.js";
import { byId, element, list, setText } from "./dom.js";
import { count, duration, figure, moment, size } from "./text.js";

const PAGE = 20;

/** @param {Job} job */
export const title = (job) => job.name || `Job ${job.id}`;

/** @param {HTMLElement} node @param {Job} job */
export function setState(node, job) {
  node.dataset.state = job.state;
  setText(node, job.state);
}

/** @param {Job} job */
export function steps({ activity: { step, total_steps } }) {
  return step === null ? "" : count(step) + (total_steps === null ? "" : ` of ${count(total_steps)}`);
}

/** @param {Job} job */
function summary(job) {
  if (job.state === "queued") return job.waiting ?? "";
  if (job.state === "failed") return job.error?.message.slice(0, 300) ?? `exit code ${job.exit_code}`;
  const { started_at, finished_at, activity } = job;
  const parts =
    finished_at === null
      ? [`${size(job.memory_bytes)} on ${job.devices.join(", ")}`, steps(job) && `step ${steps(job)}`]
      : [moment(finished_at), started_at !== null && `ran ${duration(finished_at - started_at)}`];
  return [...parts, activity.loss !== null && `loss ${figure(activity.loss)}`].filter(Boolean).join(" · ");
}

/** @param {Counts} counts */
const totals = ({ running, queued }) => `${count(running)} running, ${count(queued)} queued`;

export class Queue {
  #api;
  #rows;
  /** The `before` of each page up to the shown one, and that of the next. @type {number[]} */
  #pages = [];
  /** @type {number | undefined} */
  #older;
  /** @type {Job[]} */
  jobs = [];
  /** @type {number | undefined} */
  #selected;

  /** @param {Api} api @param {() => void} refresh @param {(id: number) => void} select */
  constructor(api, refresh, select) {
    this.#api = api;
    this.#rows = list(byId("jobs"), (/** @type {Job} */ job) => job.id, ({ id }) => this.#row(id, select));
    byId("newer").addEventListener("click", () => {
      this.#pages.pop();
      refresh();
    });
    byId("older").addEventListener("click", () => {
      if (this.#older !== undefined) this.#pages.push(this.#older);
      this.#older = undefined;
      refresh();
    });
  }

  /** @param {number} id @param {(id: number) => void} select @returns {import("./dom.js").Row<Job>} */
  #row(id, select) {
    const [name, state] = [element("button", { className: "link clipped" }), element("span", { className: "state" })];
    const about = element("span", { className: "hint about" });
    const node = element("li", {}, element("span", { className: "hint amount" }, String(id)), name, state, about);
    node.addEventListener("click", () => select(id));
    return {
      node,
      show: (job) => {
        name.ariaCurrent = String(id === this.#selected);
        setText(name, title(job));
        setState(state, job);
        setText(about, summary(job));
      },
    };
  }

  /** @param {number | undefined} id */
  mark(id) {
    this.#selected = id;
    this.#rows(this.jobs);
  }

  /** @param {Status} status */
  async refresh(status) {
    const before = this.#pages.at(-1);
    const active = await this.#api.jobs({ active: true, limit: JOBS_PAGE });
    const limit = Math.min(JOBS_PAGE, active.length + PAGE + 1);
    const page = await this.#api.jobs({ before, limit });
    if (before !== this.#pages.at(-1)) return;

    // Where both answers hold a job, the later one counts.
    const known = [...new Map([...active, ...page].map((job) => [job.id, job])).values()];
    const oldestFirst = known.toSorted((a, b) => a.id - b.id);
    const ended = page.filter((job) => !isActive(job));
    this.#older = ended.length > PAGE ? ended[PAGE - 1].id : page[limit - 1]?.id;
    this.jobs = [
      ...oldestFirst.filter((job) => job.state === "running"),
      ...oldestFirst.filter((job) => job.state === "queued"),
      ...ended.slice(0, PAGE),
    ];

    this.#rows(this.jobs);
    setText(byId("own-totals"), `Yours: ${totals(status.own_jobs)}`);
    setText(byId("others-totals"), `Others: ${totals(status.others_jobs)}`);
    byId("no-jobs").hidden = this.jobs.length > 0;
    byId("pages").hidden = before === undefined && this.#older === undefined;
    byId("newer").ariaDisabled = String(before === undefined);
    byId("older").ariaDisabled = String(this.#older === undefined);
  }
}
