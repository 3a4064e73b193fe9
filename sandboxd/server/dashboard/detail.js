// One sandbox: its facts, and below them its events, a terminal or its browser.

import { call, path } from "./api.js";
import { watchBrowser } from "./browser.js";
import { button, byId, h, logLine, repeat, setText, when } from "./dom.js";
import { openTerminal } from "./terminal.js";

const PANES = { Events: showEvents, Terminal: openTerminal, Browser: watchBrowser };
const EVENTS_MILLIS = 3000;
let shown = null;

export const chosen = () => shown?.id;

async function showEvents(id, pane, signal) {
  const log = h("pre", { className: "log", tabIndex: 0, ariaLabel: "Events" });
  let before;
  pane.append(log);
  repeat(signal, EVENTS_MILLIS, async () => {
    const { logs } = await call("GET", path`/v2/sandboxes/${id}/logs?direction=backward&limit=200`)
      .catch((error) => ({ logs: [{ timestamp: Date.now(), level: "error", message: error.message }] }));
    if (before !== (before = JSON.stringify(logs))) log.replaceChildren(...logs.map(logLine));
  });
}

function close() {
  shown?.stop.abort();
  shown = null;
  byId("detail").hidden = true;
}

export function openDetail(sandbox) {
  close();
  const id = sandbox.sandboxID, detail = byId("detail"), own = { id, stop: new AbortController(), facts: h("dd") };
  const tabs = Object.entries(PANES).map(([name, open]) => {
    const tab = button(name, () => {
      own.stop.abort();
      own.stop = new AbortController();
      for (const other of tabs) other.ariaPressed = other === tab;
      detail.lastChild.replaceWith(h("div"));
      return open(id, detail.lastChild, own.stop.signal);
    });
    return tab;
  });
  const leave = button("Close", () => (close(), byId("filter").focus()));
  const pairs = [...(sandbox.parentID ? [["Forked from", sandbox.parentID]] : []), ...Object.entries(sandbox.metadata)];
  detail.replaceChildren(
    h("div", { className: "bar" }, h("h2", { className: "id" }, id), ...tabs, leave),
    h("dl", {}, h("dt", {}, "State"), own.facts, ...pairs.flatMap(([key, value]) => [h("dt", {}, key.slice(0, 80)), h("dd", {}, value)])),
    h("div"),
  );
  shown = own;
  updateDetail(sandbox);
  tabs[0].click();
  detail.hidden = false;
  detail.focus();
}

export function updateDetail(sandbox) {
  if (!shown) return;
  if (!sandbox) return setText(shown.facts, "ended");
  const { state, endAt, expiresAt, pausedReason, cpuCount, memoryMB, usesBrowser } = sandbox;
  const life = `${state} ${state === "paused" ? "since" : "until"} ${when(endAt)}`
    + (expiresAt ? `, kept until ${when(expiresAt)}` : "") + (pausedReason ? `, because ${pausedReason}` : "");
  setText(shown.facts, `${life}; ${cpuCount} vCPU, ${memoryMB} MiB${usesBrowser ? "; uses its browser" : ""}`);
}
