import { InvalidError } from "./errors.ts";

/** Owns one of the host's resources. The host traps on a dropped one, so none is ever passed to it. */
export class Handle<T extends Disposable> {
  readonly #kind: string;
  #resource: T | undefined;

  constructor(kind: string, resource: T) {
    this.#kind = kind;
    this.#resource = resource;
  }

  get resource(): T {
    if (this.#resource === undefined) throw new InvalidError(`the ${this.#kind} is closed`, { reason: "closed" });
    return this.#resource;
  }

  close(): void {
    this.#resource?.[Symbol.dispose]();
    this.#resource = undefined;
  }
}
