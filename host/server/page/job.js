// The selected job.

/** @import { Api, Job } from "./api.js" */
import { RESULTS, ifGone, isActive } from "./api.js";
import { action, bars, confirmed } from "./controls.js";
import { Curves } from "./curves.js";
import { byId, element, list, setText } from "./dom.js";
import { Figures } from "./figures.js";
import { Log } from "./log.js";
import { setState, steps, title } from "./queue.js";
import { duration, moment, size, visibleLines } from "./text.js";

/**
 * @typedef {object} Watch
 * @property {number} id
 * @property {Job} [job]
 * @property {Figures} figures
 * @property {Log[]} logs
 * @property {boolean} settled Whether its streams were read to their ends after it had ended.
 */

/** @param {Job} job @param {number} now */
function facts(job, now) {
  const { started_at, finished_at } = job;
  const all = {
    Job: `${job.id}, a ${job.kind}`,
    Device: job.devices.join(", "),
    Submitted: moment(job.submitted_at),
    Time: started_at === null || job.state === "queued" ? "" : duration((finished_at ?? now) - started_at),
    Step: steps(job),
    Disk: size(job.disk_bytes),
    Starts: job.starts > 1 ? String(job.starts) : "",
    "Exit code": String(job.exit_code ?? ""),
  };
  return Object.entries(all).filter(([, value]) => value);
}

/** The activity counts all of a job's devices together. @param {Job} job */
function memory({ activity, memory_bytes, devices }) {
  const budget = memory_bytes * Math.max(1, devices.length);
  const all = { Planned: activity.planned_bytes, Measured: activity.peak_bytes, Budget: budget };
  const most = Math.max(...Object.values(all));
  return Object.entries(all).map(([label, bytes]) => ({
    label,
    fraction: bytes / most,
    value: bytes ? size(bytes) : "–",
  }));
}

export class JobPanel {
  #api;
  #curves = new Curves();
  #memory = bars(byId("job-memory"));
  #facts = list(byId("job-facts"), (/** @type {[string, string]} */ [term]) => term, ([term]) => {
    const text = element("dd");
    return { node: element("div", {}, element("dt", {}, term), text), show: ([, value]) => setText(text, value) };
  });
  /** @type {Watch | undefined} */
  #watch;

  /** @param {Api} api @param {() => void} refresh */
  constructor(api, refresh) {
    this.#api = api;
    const [end, download, problem] = [byId("end-job"), byId("download-job"), byId("job-problem")];
    end.addEventListener("click", action(end, problem, () => this.#end().finally(refresh)));
    download.addEventListener("click", action(download, problem, () => api.download(`${RESULTS}/${this.id}`)));
  }

  get id() {
    return this.#watch?.id;
  }

  /** @param {number} id */
  select(id) {
    if (id === this.id) return;
    const logs = [new Log(this.#api, id, "stdout"), new Log(this.#api, id, "stderr")];
    this.#watch = { id, figures: new Figures(this.#api, id), logs, settled: false };
    // Until it is shown, the buttons would stand beside another job's name.
    byId("job").inert = true;
  }

  async #end() {
    const job = this.#watch?.job;
    if (!job) return;
    const named = `job ${job.id}, “${title(job)}”`;
    if (isActive(job)) {
      if (await confirmed(`Cancel ${named}?`, "Cancel job")) await this.#api.cancel(job.id);
    } else if (await confirmed(`Remove ${named}, with its logs and results?`, "Remove")) {
      await this.#api.remove(`${RESULTS}/${job.id}`);
      if (job.id === this.id) this.#watch = undefined;
    }
  }

  /** Tells whether more of the curves can be read at once. @param {Job[]} listed @param {number} now */
  async refresh(listed, now) {
    const watch = this.#watch;
    const job = watch && (listed.find(({ id }) => id === watch.id) ?? (await this.#api.job(watch.id).catch(ifGone)));
    if (watch !== this.#watch) return false;
    byId("job").hidden = !job;
    byId("no-job").hidden = Boolean(job);
    if (!job) {
      this.#watch = undefined;
      return false;
    }

    const { figures, logs } = watch;
    if (!watch.job) {
      byId("job").inert = false;
      byId("logs").replaceChildren(...logs.map((log) => log.node));
      setText(byId("job-problem"), "");
      this.#curves.show(figures);
    }
    watch.job = job;
    this.#show(job, now);
    if (watch.settled) return false;

    const read = await Promise.all([figures.refresh(), ...logs.map((log) => log.refresh())]).catch(ifGone);
    if (!read || watch !== this.#watch) return false;
    if (read[0]) this.#curves.show(figures);
    watch.settled = !isActive(job) && [figures, ...logs].every((stream) => stream.complete);
    return !figures.complete;
  }

  /** @param {Job} job @param {number} now */
  #show(job, now) {
    setText(byId("job-name"), title(job));
    setState(byId("job-state"), job);
    setText(byId("end-job"), isActive(job) ? "Cancel job" : "Remove job");
    setText(byId("job-waiting"), job.waiting ? `Waiting: ${job.waiting}` : "");
    setText(byId("job-error"), job.error?.message ?? "", visibleLines);
    byId("job-error").className = job.state === "cancelled" ? "notice" : "problem";
    this.#facts(facts(job, now));
    this.#memory(memory(job));
  }
}
