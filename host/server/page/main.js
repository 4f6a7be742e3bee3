// Signing in and out.

import { Api, isRefusal } from "./api.js";
import { runDesk } from "./desk.js";
import { byId, setProblem, setText, typed } from "./dom.js";

// Servers under different prefixes of one proxy share the storage.
const TOKEN = `fthost token ${location.pathname}`;
const FAREWELL = `fthost farewell ${location.pathname}`;
const WRONG = "The server does not know this token.";

/** Loading the page anew leaves nothing of the tenant's in it. @param {string} farewell */
function signOut(farewell) {
  sessionStorage.removeItem(TOKEN);
  sessionStorage.setItem(FAREWELL, farewell);
  history.replaceState(null, "", location.pathname);
  location.reload();
}

/** @param {string} token */
async function check(token) {
  // Any other character cannot be sent in a header.
  if (!/^[!-~]+$/.test(token)) throw new Error(WRONG);
  await new Api(token).status().catch((error) => {
    throw isRefusal(error, 401) ? new Error(WRONG) : error;
  });
}

/** @returns {Promise<string>} a token that the server has accepted */
function signIn() {
  const [field, problem] = [typed("token", HTMLInputElement), byId("sign-in-problem")];
  byId("gate").hidden = false;
  field.focus();
  setText(problem, sessionStorage.getItem(FAREWELL) ?? "");
  sessionStorage.removeItem(FAREWELL);
  return new Promise((resolve) => {
    byId("sign-in").addEventListener("submit", (event) => {
      event.preventDefault();
      setText(problem, "");
      const token = field.value.trim();
      check(token).then(() => resolve(token), (error) => setProblem(problem, error));
    });
  });
}

const token = sessionStorage.getItem(TOKEN) ?? (await signIn());
sessionStorage.setItem(TOKEN, token);
byId("gate").remove();
byId("desk").hidden = false;
byId("sign-out").addEventListener("click", () => signOut(""));
await runDesk(new Api(token));
signOut("Your token is no longer valid. Ask the server’s operator for a new one.");
