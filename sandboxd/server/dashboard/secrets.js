// The team's secrets, and the latest changes to them and to its keys. No value can be read.

import { call } from "./api.js";
import { byId, h, setText, when } from "./dom.js";
import { eventLine } from "./timeline.js";

let before;

export async function showSecrets() {
  const secrets = await call("GET", "/secrets");
  const changes = await call("GET", "/sandboxd/v1/events?types=secret,key&order=desc&limit=20");
  if (before === (before = JSON.stringify([secrets, changes]))) return;
  byId("secret-rows").replaceChildren(...secrets.map(({ name, currentVersion, createdAt, updatedAt }) => h("tr", {},
    h("td", {}, h("code", {}, name)),
    h("td", { className: "number" }, String(currentVersion)),
    h("td", {}, when(createdAt)),
    h("td", {}, when(updatedAt)))));
  setText(byId("no-secrets"), !secrets.length ? "There is no secret. Store one with: sandboxd secret set NAME"
    : secrets.length < 100 ? "" : "These are the newest 100. List all with: sandboxd secret ls");
  byId("secret-changes").replaceChildren(...changes.map(eventLine));
}
