// Templates, their builds and each build's log.

import { call, path } from "./api.js";
import { button, byId, h, logLine, notify, repeat, setChildren, when } from "./dom.js";

const LOG_MILLIS = 1000;
let rows = new Map(), following = new AbortController();

export async function showTemplates() {
  const all = (await Promise.all(["/default-templates", "/templates"].map((url) => call("GET", url)))).flat();
  rows = new Map(all.map((template) => {
    const key = JSON.stringify(template);
    return [key, rows.get(key) ?? newRow(template)];
  }));
  setChildren(byId("template-rows"), [...rows.values()]);
}

function newRow({ templateID: name, tags, buildStatus, cpuCount, memoryMB, buildCount, isDefault }) {
  const status = isDefault && buildStatus === "waiting" ? "built at its first use" : buildStatus;
  return h("tr", {},
    h("td", {}, isDefault ? h("code", {}, name) : button(name, () => showBuilds(name), { className: "id" })),
    h("td", { className: "labels" }, tags.join(", ")),
    h("td", { className: buildStatus }, status),
    h("td", { className: "number" }, cpuCount),
    h("td", { className: "number" }, `${memoryMB} MiB`),
    h("td", {}, isDefault ? "stock" : buildCount));
}

async function showBuilds(name) {
  const builds = await call("GET", path`/templates/${name}/builds`), section = byId("builds");
  const option = (it) => h("option", { value: it.buildID }, `${when(it.createdAt)} ${it.tags.join(", ")}`);
  const choice = h("select", { ariaLabel: "Build" }, ...builds.map(option)), status = h("span");
  section.replaceChildren(h("div", { className: "bar" }, h("h2", {}, name), status, choice), h("pre"));
  choice.onchange = () => {
    section.lastChild.replaceWith(h("pre", { className: "log", tabIndex: 0, ariaLabel: "Build log" }));
    follow(path`/templates/${name}/builds/${choice.value}/status`, section.lastChild, status);
  };
  if (builds.length) choice.onchange();
  section.hidden = false;
  section.focus();
}

function follow(url, log, status) {
  following.abort();
  const stop = (following = new AbortController());
  repeat(stop.signal, LOG_MILLIS, async () => {
    try {
      for (;;) {
        const page = await call("GET", `${url}?logsOffset=${log.childElementCount}`);
        if (stop.signal.aborted) return;
        const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
        log.append(...page.logEntries.map(logLine));
        if (isAtEnd) log.scrollTop = log.scrollHeight;
        status.className = status.textContent = page.status;
        if (page.logEntries.length) continue;
        return ["ready", "error"].includes(page.status) && stop.abort();
      }
    } catch (error) {
      stop.abort();
      notify(error);
    }
  });
}
