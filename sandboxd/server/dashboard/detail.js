// One sandbox: its facts, and below them its log, a terminal, its timeline, its steps, its browser or its desktop.

import { call, path } from "./api.js";
import { watchBrowser } from "./browser.js";
import { watchDesktop } from "./desktop.js";
import { button, byId, h, labelsOf, repeat, setText, when } from "./dom.js";
import { changeLog, logLine, newLog } from "./log.js";
import { showSteps } from "./steps.js";
import { endTerminal, hasTerminal, openTerminal } from "./terminal.js";
import { showTimeline } from "./timeline.js";

const PANES = { Events: showEvents, Terminal: openTerminal, Timeline: showTimeline, Steps: showSteps, Browser: watchBrowser, Desktop: watchDesktop };
const EVENTS_MILLIS = 3000;
let shown = null;

export const chosen = () => shown?.id;

async function showEvents(id, pane, signal) {
  const log = newLog("Events");
  let before;
  pane.append(log);
  repeat(signal, EVENTS_MILLIS, async () => {
    const { logs } = await call("GET", path`/v2/sandboxes/${id}/logs?direction=backward&limit=200`)
      .catch((error) => ({ logs: [{ timestamp: Date.now(), level: "error", message: error.message }] }));
    if (before !== (before = JSON.stringify(logs))) changeLog(log, () => log.replaceChildren(...logs.toReversed().map(logLine)));
  });
}

function close() {
  shown?.stop.abort();
  shown = null;
  byId("detail").hidden = true;
}

export function openDetail(sandbox) {
  if (sandbox.sandboxID === chosen()) return byId("detail").focus();
  close();
  const id = sandbox.sandboxID, detail = byId("detail"), own = { id, stop: new AbortController(), facts: h("dd"), list: h("dl") };
  const tabs = Object.entries(PANES).map(([name, open]) => {
    const tab = button(name, () => {
      own.stop.abort();
      own.stop = new AbortController();
      for (const other of tabs) other.ariaPressed = other === tab;
      detail.lastChild.replaceWith(h("div"));
      const { signal } = own.stop, { state } = own;
      const isOver = () => signal.aborted || own.state !== state;
      return open(id, detail.lastChild, signal).catch((error) => Promise.reject(Object.assign(error, { isOver })));
    });
    return tab;
  });
  const leave = button("Close", () => (endTerminal(id), close(), byId("filter").focus()));
  detail.replaceChildren(
    h("div", { className: "bar" }, h("h2", { className: "id" }, id), ...tabs, leave),
    own.list,
    h("div"),
  );
  shown = own;
  updateDetail(sandbox);
  detail.hidden = false;
  tabs[hasTerminal(id) ? 1 : 0].click();
  detail.focus();
}

export function updateDetail(sandbox) {
  if (!shown) return;
  shown.state = sandbox?.state;
  if (!sandbox) return setText(shown.facts, "ended");
  if (shown.labels !== (shown.labels = labelsOf(sandbox).join("\n"))) {
    const mounts = sandbox.volumeMounts.map((it) => ["Volume", `${it.name} at ${it.path}${it.readOnly ? ", read-only" : ""}`]);
    const pairs = [...(sandbox.parentID ? [["Forked from", sandbox.parentID]] : []), ...mounts, ...Object.entries(sandbox.metadata)];
    const entries = pairs.flatMap(([key, value]) => [h("dt", {}, key.slice(0, 80)), h("dd", {}, value)]);
    shown.list.replaceChildren(h("dt", {}, "State"), shown.facts, ...entries);
  }
  const { state, endAt, expiresAt, pausedReason, cpuCount, memoryMB, usesBrowser } = sandbox;
  const life = `${state} ${state === "paused" ? "since" : "until"} ${when(endAt)}`
    + (expiresAt ? `, kept until ${when(expiresAt)}` : "") + (pausedReason ? `, because ${pausedReason}` : "");
  setText(shown.facts, `${life}; ${cpuCount} vCPU, ${memoryMB} MiB${usesBrowser ? "; uses its browser" : ""}`);
}
