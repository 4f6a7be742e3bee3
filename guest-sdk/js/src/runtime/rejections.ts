/**
 * Returns a live map of the rejected promises that have no handler, with their reasons. The engine reports none, so an
 * async `main()` that is not awaited would fail silently, with exit code 0.
 */
export function watchRejections(): ReadonlyMap<unknown, unknown> {
  const Native = Promise;
  const [unhandled, handled] = [new Map<unknown, unknown>(), new WeakSet()];

  class Watched<T> extends Native<T> {
    constructor(executor: (resolve: (value: T | PromiseLike<T>) => void, reject: (reason?: unknown) => void) => void) {
      let adopt!: (outcome: Promise<T>) => void;
      super((resolve) => (adopt = resolve));
      // Watching a plain promise, and not this one, keeps `then` from constructing without end.
      const outcome = new Native(executor);
      outcome.catch((reason: unknown) => handled.has(this) || unhandled.set(this, reason));
      adopt(outcome);
    }

    // oxlint-disable-next-line unicorn/no-thenable -- it is a promise
    override then<A = T, B = never>(
      fulfilled?: ((value: T) => A | PromiseLike<A>) | null,
      rejected?: ((reason: unknown) => B | PromiseLike<B>) | null,
    ): Promise<A | B> {
      handled.add(this);
      unhandled.delete(this);
      return super.then(fulfilled, rejected);
    }
  }

  const queueMicrotask = (callback: () => void) => void Watched.resolve().then(() => callback());
  Object.assign(globalThis, { Promise: Watched, queueMicrotask });
  return unhandled;
}
