// The tenant's lasting folder, with its jobs' results.

/** @import { Account, Api, Entry } from "./api.js" */
import { RESULTS, ifGone } from "./api.js";
import { action, bars, confirmed } from "./controls.js";
import { byId, element, list, setText, typed } from "./dom.js";
import { count, size, visible } from "./text.js";

const MOST_ROWS = 1000;
/** A large folder costs the server more than a job does, and seldom changes by itself. */
const STALE_MS = 5000;
const ORDER = new Intl.Collator(undefined, { numeric: true });

/**
 * The server refuses such an upload too, but only once the quota is full, which may take long.
 * @param {Account} account @param {number} bytes
 */
export function checkRoom({ caps, disk_bytes }, bytes) {
  const free = Math.max(0, caps.disk_bytes - disk_bytes);
  if (bytes > free) throw new Error(`the upload takes ${size(bytes)}, and your disk quota has ${size(free)} left`);
}

export class Files {
  #api;
  #refresh;
  /** @type {string[]} */
  #path = [];
  #listedAt = -Infinity;
  /** @type {Account | undefined} */
  #account;
  #problem = byId("folder-problem");
  #disk = bars(byId("disk"));
  #trail = list(byId("trail"), (/** @type {string[]} */ path) => path.join("/"), (path) => ({
    node: this.#opener(path, path.at(-1) ?? "Your folder"),
  }));
  #rows = list(
    byId("entries"),
    (/** @type {Entry} */ { name, bytes }) => [bytes === null, ...this.#path, name].join("/"),
    (entry) => this.#row(entry),
  );

  /** @param {Api} api @param {() => void} refresh */
  constructor(api, refresh) {
    this.#api = api;
    this.#refresh = () => {
      this.#listedAt = -Infinity;
      refresh();
    };
    for (const kind of ["files", "folder"]) {
      const [button, chooser] = [byId(`upload-${kind}`), typed(`chosen-${kind}`, HTMLInputElement)];
      button.addEventListener("click", () => button.ariaDisabled === "true" || chooser.click());
      chooser.addEventListener("change", action(button, this.#problem, () => this.#upload(chooser)));
    }
  }

  /** @param {string[]} path @param {string} label */
  #opener(path, label) {
    const button = element("button", { className: "link clipped" }, visible(label));
    button.addEventListener("click", () => {
      this.#path = path;
      setText(this.#problem, "");
      // This button is about to go.
      byId("trail").focus({ preventScroll: true });
      this.#refresh();
    });
    return button;
  }

  /** @param {Entry} entry @returns {import("./dom.js").Row<Entry>} */
  #row({ name, bytes }) {
    const parts = [...this.#path, name];
    const path = parts.join("/");
    /** @type {(verb: string, work: () => Promise<void>) => HTMLElement} */
    const button = (verb, work) => {
      const made = element("button", { className: "link", ariaLabel: `${verb} ${visible(name)}` }, verb);
      made.addEventListener("click", action(made, this.#problem, work));
      return made;
    };
    const download = button("Download", () => this.#api.download(path));
    const remove = button("Remove", () => this.#remove(parts));
    remove.classList.toggle("absent", path === RESULTS);
    const label =
      bytes === null ? this.#opener(parts, `${name}/`) : element("span", { className: "clipped" }, visible(name));
    const amount = element("span", { className: "hint amount" });
    return {
      node: element("li", {}, label, amount, download, remove),
      show: (entry) => setText(amount, entry.bytes === null ? "" : size(entry.bytes)),
    };
  }

  /** @param {string[]} parts */
  async #remove(parts) {
    const isJob = parts.length === 2 && parts[0] === RESULTS;
    const what = isJob ? `job ${parts[1]}, with its logs and results` : `“${parts.join("/")}”`;
    if (!(await confirmed(`Remove ${what}?`, "Remove"))) return;
    await this.#api.remove(parts.join("/"));
    byId("trail").focus({ preventScroll: true });
    this.#refresh();
  }

  /** @param {HTMLInputElement} chooser */
  async #upload(chooser) {
    const [files, folder, progress] = [[...(chooser.files ?? [])], this.#path, byId("upload-progress")];
    chooser.value = "";
    if (this.#account) checkRoom(this.#account, files.reduce((sum, file) => sum + file.size, 0));
    try {
      for (const [index, file] of files.entries()) {
        const name = file.webkitRelativePath || file.name;
        await this.#api.upload([...folder, name].join("/"), file, (done) =>
          setText(progress, `Uploading ${name} (${index + 1} of ${files.length}): ${Math.floor(done * 100)}%`),
        );
      }
    } finally {
      setText(progress, "");
      this.#refresh();
    }
  }

  /** @param {Account} account */
  async refresh(account) {
    const [used, quota, path] = [account.disk_bytes, account.caps.disk_bytes, this.#path];
    this.#account = account;
    this.#disk([{ label: "Disk", fraction: used / quota, value: `${size(used)} of ${size(quota)}` }]);
    if (performance.now() - this.#listedAt < STALE_MS) return;

    this.#listedAt = performance.now();
    const listing = await this.#api.listing(path.join("/")).catch(ifGone);
    if (path !== this.#path) return;
    const { entries, truncated } = listing ?? { entries: [], truncated: false };
    const sorted = entries.toSorted(
      (a, b) => Number(b.bytes === null) - Number(a.bytes === null) || ORDER.compare(a.name, b.name),
    );
    this.#rows(sorted.slice(0, MOST_ROWS));
    this.#trail([[], ...path.map((_, index) => path.slice(0, index + 1))]);
    byId("upload-files").hidden = byId("upload-folder").hidden = path[0] === RESULTS;

    let note = "";
    if (!listing) note = "This folder is gone.";
    else if (entries.length === 0) note = "This folder is empty.";
    else if (truncated || entries.length > MOST_ROWS) note = `Only ${count(MOST_ROWS)} entries are shown.`;
    setText(byId("folder-note"), note);
  }
}
