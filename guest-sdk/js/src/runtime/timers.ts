const POLL_MILLISECONDS = 5;

/** Wraps the global timers, for which the engine does not wait. Their callbacks are called through `guard`. */
export function watchTimers(guard: (callback: () => void) => void) {
  const native = { setTimeout, setInterval, clearTimeout };
  const pending = new Set<number | undefined>();

  const watched =
    (schedule: typeof setTimeout, repeats: boolean) =>
    (callback: (...values: unknown[]) => void, delay = 0, ...values: unknown[]) => {
      const id = schedule(() => {
        if (!repeats) pending.delete(id);
        guard(() => callback(...values));
      }, delay);
      pending.add(id);
      return id;
    };
  const clear = (id?: number) => {
    if (pending.delete(id)) native.clearTimeout(id);
  };
  Object.assign(globalThis, {
    setTimeout: watched(native.setTimeout, false),
    setInterval: watched(native.setInterval, true),
    clearTimeout: clear,
    clearInterval: clear,
  });

  return {
    anyPending: () => pending.size > 0,
    /** Resolves in a later turn of the event loop, when every promise callback that was due has run. */
    turn: () => new Promise((resolve) => native.setTimeout(resolve, POLL_MILLISECONDS)),
  };
}
