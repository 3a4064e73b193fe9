// The recorded events of one sandbox, which stay after it has ended.

import { call, path } from "./api.js";
import { h, repeat, when } from "./dom.js";
import { changeLog, newLog } from "./log.js";

const REFRESH_MILLIS = 3000;
const CATEGORIES = { Everything: "", Life: "lifecycle", Commands: "command", Files: "file", Network: "network" };

export function eventLine({ timestamp, type, summary, key, eventData }) {
  const isFailure = /refused|unrecorded/.test(type) || eventData.exit_code || eventData.status;
  const by = key ? [h("span", { className: "dim" }, `  key ${key.name || key.id}`)] : [];
  return h("div", { className: isFailure ? "warn" : "" }, h("span", { className: "dim" }, `${when(timestamp)}  `), summary, ...by);
}

export async function showTimeline(id, pane, signal) {
  const log = newLog("Timeline"), more = h("p", { className: "dim" });
  const choice = h("select", { ariaLabel: "Category" }, ...Object.entries(CATEGORIES).map(([name, value]) => h("option", { value }, name)));
  let before;
  const update = async () => {
    const types = choice.value;
    const events = await call("GET", path`/sandboxd/v1/events?sandbox=${id}&types=${types}&order=desc`)
      .catch((error) => [{ id: error.message, timestamp: Date.now(), type: "refused", summary: error.message, eventData: {} }]);
    if (types !== choice.value || before === (before = events.map((it) => it.id).join())) return;
    changeLog(log, () => log.replaceChildren(...events.toReversed().map(eventLine)));
    more.textContent = events.length < 100 ? "" : `These are the last 100. See all with: sandboxd events ${id}`;
  };
  choice.onchange = update;
  pane.append(choice, log, more);
  repeat(signal, REFRESH_MILLIS, update);
}
