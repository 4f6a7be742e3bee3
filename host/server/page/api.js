// The server's routes. The types follow `src/api.rs`. URLs are relative, so the page works under a proxy's prefix.

import { element } from "./dom.js";

/**
 * @typedef {"queued" | "running" | "succeeded" | "failed" | "cancelled" | "interrupted"} State
 * @typedef {"stdout" | "stderr" | "curves"} Stream
 * @typedef {{ code: string, reason: string, message: string }} Problem
 * @typedef {{
 *   planned_bytes: number, peak_bytes: number, step: number | null, total_steps: number | null, loss: number | null,
 * }} Activity
 * @typedef {{
 *   id: number, name: string, kind: "guest" | "config", state: State, waiting: string | null, memory_bytes: number,
 *   devices: string[], submitted_at: number, started_at: number | null, finished_at: number | null, starts: number,
 *   exit_code: number | null, error: Problem | null, activity: Activity, disk_bytes: number,
 * }} Job
 * @typedef {{
 *   name: string, kind: Job["kind"], arguments: string[], devices: string[], memory_bytes: number | null,
 *   restart: boolean,
 * }} JobRequest
 * @typedef {{ name: string, bytes: number | null }} Entry
 * @typedef {{ entries: Entry[], truncated: boolean }} Listing
 * @typedef {{ memory_bytes: number, devices: number, running: number, disk_bytes: number }} Caps
 * @typedef {{ name: string, caps: Caps, disk_bytes: number }} Account
 * @typedef {{ queued: number, running: number }} Counts
 * @typedef {{ at: number, shares: { tenant: string | null, bytes: number }[] }} Sample
 * @typedef {{
 *   name: string, description: string, capacity_bytes: number, reserved_bytes: number, history: Sample[],
 * }} Device
 * @typedef {{
 *   now: number, account: Account, own_jobs: Counts, others_jobs: Counts, devices: Device[], models: string[],
 *   shared_folders: string[],
 * }} Status
 * @typedef {(fraction: number) => void} Progress
 */

/** The folder that holds each job's results. */
export const RESULTS = "jobs";
/** The most jobs that one answer holds. */
export const JOBS_PAGE = 1000;
const PATIENCE_MS = 30_000;
const UNREACHABLE = "the server does not answer";

/** @param {Job} job */
export const isActive = (job) => job.state === "queued" || job.state === "running";

/** An answer that is not a success. */
export class Refusal extends Error {
  /** @param {number} status @param {string} body */
  constructor(status, body) {
    let message = `the server answered with status ${status}`;
    try {
      message = JSON.parse(body).error.message ?? message;
    } catch {
      // A proxy's answer is not JSON.
    }
    super(message);
    this.status = status;
  }
}

/** @param {unknown} error @param {number} status */
export const isRefusal = (error, status) => error instanceof Refusal && error.status === status;

/** For `catch`: what is not found becomes undefined. @param {unknown} error */
export function ifGone(error) {
  if (!isRefusal(error, 404)) throw error;
  return undefined;
}

/** @param {string} route @param {Record<string, string | number | boolean | undefined>} query */
function url(route, query) {
  const given = Object.entries(query).flatMap(([key, value]) => (value === undefined ? [] : [[key, String(value)]]));
  return `${route}?${new URLSearchParams(given)}`;
}

export class Api {
  #token;

  /** @param {string} token */
  constructor(token) {
    this.#token = token;
  }

  /** @param {string} method @param {string} route */
  async #ask(method, route) {
    const headers = { authorization: `Bearer ${this.#token}` };
    const response = await fetch(route, { method, headers, signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => {
      throw new Error(UNREACHABLE);
    });
    if (!response.ok) throw new Refusal(response.status, await response.text());
    return response;
  }

  /**
   * `fetch` does not tell how far an upload has come.
   * @param {string} method @param {string} route @param {Blob | FormData} body @param {Progress} progress
   * @returns {Promise<string>}
   */
  #send(method, route, body, progress) {
    return new Promise((resolve, reject) => {
      const request = new XMLHttpRequest();
      request.open(method, route);
      request.setRequestHeader("authorization", `Bearer ${this.#token}`);
      request.upload.addEventListener("progress", ({ loaded, total }) => progress(total ? loaded / total : 1));
      request.addEventListener("error", () => reject(new Error("the connection broke during the upload")));
      request.addEventListener("load", () => {
        if (request.status < 300) resolve(request.responseText);
        else reject(new Refusal(request.status, request.responseText));
      });
      request.send(body);
    });
  }

  /** @returns {Promise<Status>} */
  async status() {
    return (await this.#ask("GET", "v1/status")).json();
  }

  /** @param {{ limit: number, before?: number, active?: boolean }} query @returns {Promise<Job[]>} */
  async jobs(query) {
    return (await (await this.#ask("GET", url("v1/jobs", query))).json()).jobs;
  }

  /** @param {number} id @returns {Promise<Job>} */
  async job(id) {
    return (await this.#ask("GET", `v1/jobs/${id}`)).json();
  }

  /** @param {number} id */
  async cancel(id) {
    await this.#ask("POST", `v1/jobs/${id}/cancel`);
  }

  /** @param {JobRequest} request @param {File} program @param {Progress} progress @returns {Promise<Job>} */
  async submit(request, program, progress) {
    const parts = new FormData();
    parts.append("request", JSON.stringify(request));
    parts.append("program", program);
    return JSON.parse(await this.#send("POST", "v1/jobs", parts, progress));
  }

  /** A negative offset counts from the end. @param {number} id @param {Stream} stream @param {number} offset */
  async log(id, stream, offset) {
    const response = await this.#ask("GET", url(`v1/jobs/${id}/logs/${stream}`, { offset }));
    return {
      bytes: new Uint8Array(await response.arrayBuffer()),
      next: Number(response.headers.get("fthost-offset")),
      size: Number(response.headers.get("fthost-size")),
    };
  }

  /** @param {string} path @returns {Promise<Listing>} */
  async listing(path) {
    return (await this.#ask("GET", url("v1/listing", { path }))).json();
  }

  /** @param {string} path @param {File} file @param {Progress} progress */
  async upload(path, file, progress) {
    // Under its own type, a tar file would be unpacked.
    await this.#send("PUT", url("v1/files", { path }), file.slice(0, file.size, "application/octet-stream"), progress);
  }

  /** @param {string} path */
  async remove(path) {
    await this.#ask("DELETE", url("v1/files", { path }));
  }

  /** Only a form's answer streams to the disk. @param {string} path */
  async download(path) {
    // The page never sees that answer. So it asks first, and a later refusal opens beside the page.
    await this.listing(path);
    const fields = Object.entries({ token: this.#token, path });
    const inputs = fields.map(([name, value]) => element("input", { type: "hidden", name, value }));
    const form = element("form", { method: "post", action: "v1/download", target: "_blank" }, ...inputs);
    document.body.appendChild(form).submit();
    form.remove();
  }
}
