// A server with its state in a temporary folder, and its tenants' command lines.

import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { cp, mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

const MACHINE = ["--device", "cpu", "--memory", "1GiB", "--threads", "1"];
export const ENDLESS = "max_steps=1000000000";
/** Only a test that fails waits this long. */
export const PATIENCE_MS = 90_000;

/** Gives the first true value of `condition`. */
export async function until(what, condition) {
  for (const deadline = Date.now() + PATIENCE_MS; Date.now() < deadline; await sleep(50)) {
    const value = await condition();
    if (value) return value;
  }
  throw new Error(`waited in vain until ${what}`);
}

export class Lab {
  #flags;
  #server;
  /** A copy of the reference model, with its data and `train.yaml`. */
  work;
  folder;
  url;

  static async open(...flags) {
    const lab = new Lab();
    lab.folder = await mkdtemp(join(tmpdir(), "fthost-page-"));
    lab.work = join(lab.folder, "work");
    lab.#flags = [...MACHINE, ...flags];
    await cp(new URL("../reference/llama", import.meta.url), lab.work, { recursive: true });
    await lab.start();
    return lab;
  }

  get #state() {
    return ["--state", join(this.folder, "state")];
  }

  async #fthost(args, variables = {}) {
    const options = { cwd: this.work, env: { ...process.env, ...variables } };
    return (await promisify(execFile)(process.env.FTHOST, args, options)).stdout.trim();
  }

  /** A later start takes the same port. */
  async start() {
    const listen = this.url ? new URL(this.url).host : "127.0.0.1:0";
    this.#server = spawn(process.env.FTHOST, ["serve", ...this.#state, "--listen", listen, ...this.#flags]);
    let log = "";
    this.#server.stderr.on("data", (text) => (log += text));
    for await (const line of createInterface(this.#server.stdout)) {
      this.url = line.replace("listening on ", "");
      return;
    }
    throw new Error(`the server did not start: ${log}`);
  }

  async stop() {
    if (this.#server.kill()) await once(this.#server, "exit");
  }

  async close() {
    await this.stop();
    await rm(this.folder, { recursive: true });
  }

  operator(...args) {
    return this.#fthost(["tenant", ...args, ...this.#state]);
  }

  /** Adds a tenant whose lasting folder holds what `train.yaml` names. */
  async tenant(name, memory, ...caps) {
    const token = await this.operator("add", name, "--memory", memory, ...caps);
    const fthost = (...args) => this.#fthost(args, { FTHOST_SERVER: this.url, FTHOST_TOKEN: token });
    for (const folder of ["model", "data", "adapter"]) await fthost("push", folder);
    const train = (title, ...args) => fthost("submit", "train.yaml", ...args, "--name", title);
    const job = async (id) => {
      const response = await fetch(`${this.url}/v1/jobs/${id}`, { headers: { authorization: `Bearer ${token}` } });
      return response.json();
    };
    return { token, fthost, train, job };
  }
}
