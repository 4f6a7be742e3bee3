// What a tenant sees once signed in, and the one loop that keeps it fresh.

/** @import { Api } from "./api.js" */
import { isRefusal } from "./api.js";
import { Devices } from "./devices.js";
import { byId, setText } from "./dom.js";
import { Files } from "./files.js";
import { JobPanel } from "./job.js";
import { Queue } from "./queue.js";
import { Submission } from "./submit.js";

const POLL_MS = 1000;

/** Runs until the server refuses the token. @param {Api} api */
export async function runDesk(api) {
  let wake = () => {};
  const refresh = () => wake();
  /** @param {number} id */
  const select = (id) => {
    panel.select(id);
    queue.mark(id);
    history.replaceState(null, "", `#job-${id}`);
    refresh();
  };
  /** On a narrow screen, the job is below the list. @param {number} id */
  const reveal = (id) => {
    select(id);
    if (byId("detail").offsetTop > byId("queue").offsetTop) byId("detail").scrollIntoView();
  };
  const devices = new Devices();
  const queue = new Queue(api, refresh, reveal);
  const panel = new JobPanel(api, refresh);
  const files = new Files(api, refresh);
  const submission = new Submission(api, (job) => reveal(job.id));

  const selectLinked = () => {
    const [, id] = /^#job-(\d{1,15})$/.exec(location.hash) ?? [];
    if (id) select(Number(id));
  };
  selectLinked();
  addEventListener("hashchange", selectLinked);
  document.addEventListener("visibilitychange", refresh);

  async function update() {
    const status = await api.status();
    setText(byId("tenant"), status.account.name);
    devices.show(status);
    submission.show(status);
    await queue.refresh(status);
    if (panel.id === undefined && queue.jobs.length > 0) select(queue.jobs[0].id);
    if (await panel.refresh(queue.jobs, status.now)) refresh();
    await files.refresh(status.account);
  }

  for (;;) {
    // Made first, so that a wish for a refresh during this one is not lost.
    const woken = new Promise((resolve) => (wake = () => resolve(undefined)));
    try {
      if (!document.hidden) await update();
      setText(byId("connection"), "");
    } catch (error) {
      if (isRefusal(error, 401)) return;
      setText(byId("connection"), `Not up to date: ${error instanceof Error ? error.message : error}. Trying again…`);
    }
    setTimeout(wake, POLL_MS);
    await woken;
  }
}
