// The component's entry point. This module runs when the component is built. The user's is imported only once `run`
// is called, and the SDK with it, so that their top-level code sees the real arguments, files and random numbers.

import { exitWithCode } from "wasi:cli/exit@0.2.12";

import { watchRejections } from "./rejections.ts";
import { describe } from "./stack.ts";
import { watchTimers } from "./timers.ts";

function fail(thrown: unknown): void {
  try {
    console.error(`Uncaught ${describe(thrown)}`);
  } finally {
    exitWithCode(1);
  }
}

const unhandled = watchRejections();
const timers = watchTimers((callback) => {
  unhandled.forEach(fail);
  try {
    callback();
  } catch (thrown) {
    fail(thrown);
  }
});

export const run = {
  /** Like Node, it ends when nothing is left to wait for, or at the first failure that nothing catches. */
  async run(): Promise<void> {
    let finished = false;
    import("fthost-main").then(() => (finished = true), fail);
    do {
      await timers.turn();
      unhandled.forEach(fail);
    } while (timers.anyPending());
    if (!finished) console.error("A top-level await waits for a promise that nothing can settle.");
    exitWithCode(finished ? 0 : 1);
  },
};
