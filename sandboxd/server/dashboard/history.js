// The sandboxes that have ended, and the timeline of one.

import { call } from "./api.js";
import { button, byId, h, labelsOf, setChildren, setText, when } from "./dom.js";
import { showTimeline } from "./timeline.js";

let rows = new Map();
let stop = new AbortController();

export async function showHistory() {
  const ended = await call("GET", "/sandboxd/v1/ended-sandboxes");
  rows = new Map(ended.map((it) => [it.sandboxID, rows.get(it.sandboxID) ?? newRow(it)]));
  setChildren(byId("ended-rows"), [...rows.values()]);
  setText(byId("more-ended"), !ended.length ? "No sandbox has ended lately."
    : ended.length < 100 ? "" : "These are the last 100. List all with: sandboxd ls --ended");
}

function newRow(sandbox) {
  const { sandboxID, templateID, startedAt, stoppedAt, reason } = sandbox;
  return h("tr", {},
    h("td", {}, button(sandboxID, () => open(sandboxID), { className: "id" })),
    h("td", {}, templateID),
    h("td", {}, when(startedAt)),
    h("td", {}, when(stoppedAt)),
    h("td", {}, reason.slice(0, 200)),
    h("td", {}, labelsOf(sandbox).join(", ").slice(0, 200)));
}

function open(id) {
  stop.abort();
  stop = new AbortController();
  const panel = byId("ended-detail"), pane = h("div");
  const close = button("Close", () => (stop.abort(), (panel.hidden = true)));
  panel.replaceChildren(h("div", { className: "bar" }, h("h2", { className: "id" }, id), close), pane);
  panel.hidden = false;
  panel.focus();
  return showTimeline(id, pane, stop.signal);
}
