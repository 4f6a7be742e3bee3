/** A JSON object from the host, under its own snake_case keys. Later releases may add keys. */
export type Details = Record<string, unknown>;

/** `T` is what the contract promises of the text. */
export function parseDetails<T = Details>(json: string): T {
  return JSON.parse(json) as T;
}
