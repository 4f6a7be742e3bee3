// The form for a new job.

/** @import { Api, Job, Status } from "./api.js" */
import { action, choices } from "./controls.js";
import { byId, setText, typed } from "./dom.js";
import { checkRoom } from "./files.js";
import { parseArguments, parseSize, size } from "./text.js";

/** @param {string} id */
const input = (id) => typed(id, HTMLInputElement);

/** @param {File | undefined} program */
const isConfig = (program) => /\.(ya?ml|json)$/i.test(program?.name ?? "");

export class Submission {
  #api;
  #dialog = typed("submission", HTMLDialogElement);
  #device = typed("device", HTMLSelectElement);
  #offerDevices = choices(this.#device);
  /** @type {Status | undefined} */
  #status;

  /** @param {Api} api @param {(job: Job) => void} accepted */
  constructor(api, accepted) {
    this.#api = api;
    byId("new-job").addEventListener("click", () => this.#dialog.showModal());
    byId("close-submission").addEventListener("click", () => this.#dialog.close());
    input("program").addEventListener("change", () => this.#adapt());
    const send = action(byId("send"), byId("submit-problem"), async () => {
      try {
        accepted(await this.#send());
      } catch (error) {
        // It may have been closed during the upload.
        if (!this.#dialog.open) this.#dialog.showModal();
        throw error;
      } finally {
        setText(byId("submit-progress"), "");
      }
    });
    byId("submit").addEventListener("submit", (event) => {
      event.preventDefault();
      void send();
    });
  }

  /** @param {Status} status */
  show(status) {
    this.#status = status;
    const devices = status.devices.map(({ name }) => name).filter((name) => name !== "host");
    this.#offerDevices(["auto", ...devices].map((name) => [name, name]));
    input("budget").placeholder = `up to ${size(status.account.caps.memory_bytes)}`;
    const readable = [
      "The job reads your files as its current folder.",
      status.shared_folders.length > 0 && `Shared folders: ${status.shared_folders.join(", ")}.`,
      status.models.length > 0 && `Hub models: ${status.models.join(", ")}.`,
    ];
    setText(byId("readable"), readable.filter(Boolean).join(" "));
  }

  /** A config takes no arguments, and always goes on after a restart. */
  #adapt() {
    const program = input("program").files?.[0];
    input("name").placeholder = program?.name ?? "";
    input("arguments").disabled = input("restart").disabled = isConfig(program);
  }

  async #send() {
    const program = input("program").files?.[0];
    if (!program || !this.#status) throw new Error("choose a program");
    checkRoom(this.#status.account, program.size);
    const [guest, budget] = [!isConfig(program), input("budget").value.trim()];
    const job = await this.#api.submit(
      {
        name: input("name").value || program.name,
        kind: guest ? "guest" : "config",
        arguments: guest ? parseArguments(input("arguments").value) : [],
        devices: [this.#device.value],
        memory_bytes: budget ? parseSize(budget) : null,
        restart: guest && input("restart").checked,
      },
      program,
      (done) => setText(byId("submit-progress"), done < 1 ? `Uploading: ${Math.floor(done * 100)}%` : "Checking…"),
    );
    // The settings stay for the next job. The file does not, since a browser refuses one that has changed since.
    input("program").value = input("name").value = "";
    this.#adapt();
    this.#dialog.close();
    return job;
  }
}
