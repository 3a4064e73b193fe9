// Templates, their builds, each build's log, and the images that are being pulled.

import { call, path } from "./api.js";
import { button, byId, h, repeat, setChildren, setText, when } from "./dom.js";
import { changeLog, logLine, newLog } from "./log.js";

const LOG_MILLIS = 1000;
const REBUILDS = { error: ", but its last build failed", building: ", and a new build runs", waiting: ", and a new build waits" };
let rows = new Map(), following = new AbortController(), panel = null;

export async function showTemplates() {
  const [pulls, ...lists] = await Promise.all(["/sandboxd/v1/pulls", "/default-templates", "/templates"].map((url) => call("GET", url)));
  const all = lists.flat();
  rows = new Map(all.map((template) => {
    const key = JSON.stringify(template);
    return [key, rows.get(key) ?? newRow(template)];
  }));
  setChildren(byId("template-rows"), [...rows.values(), ...pulls.map(pullRow)]);
  if (panel && !all.some((it) => it.templateID === panel.name)) closePanel();
  if (panel) await updatePanel(panel);
}

function newRow({ templateID: name, tags, buildStatus, lastBuildStatus, cpuCount, memoryMB, buildCount, isDefault }) {
  const status = isDefault && buildStatus === "waiting" ? "built at its first use" : buildStatus;
  const rebuild = lastBuildStatus === buildStatus ? "" : REBUILDS[lastBuildStatus] ?? "";
  return h("tr", {},
    h("td", {}, isDefault ? h("code", {}, name) : button(name, () => showBuilds(name), { className: "id" })),
    h("td", { className: "labels" }, tags.join(", ")),
    h("td", { className: buildStatus }, status, h("span", { className: lastBuildStatus }, rebuild)),
    h("td", { className: "number" }, cpuCount),
    h("td", { className: "number" }, `${memoryMB} MiB`),
    h("td", {}, isDefault ? "stock" : buildCount));
}

function pullRow({ image, doneBytes, totalBytes }) {
  const [done, total] = [doneBytes, totalBytes].map((bytes) => Math.floor(bytes / 2 ** 20));
  return h("tr", {},
    h("td", {}, h("code", {}, image)),
    h("td"),
    h("td", { className: "building", colSpan: 3 }, `being pulled: ${done} of ${total} MiB`),
    h("td", {}, "image"));
}

function closePanel() {
  following.abort();
  panel = null;
  byId("builds").hidden = true;
}

async function showBuilds(name) {
  closePanel();
  const section = byId("builds"), choice = h("select", { ariaLabel: "Build" }), status = h("span");
  section.replaceChildren(h("div", { className: "bar" }, h("h2", {}, name), status, choice), h("pre"));
  choice.onchange = () => {
    section.lastChild.replaceWith(newLog("Build log"));
    follow(path`/templates/${name}/builds/${choice.value}/status`, section.lastChild, status);
  };
  section.hidden = false;
  await updatePanel((panel = { name, choice }));
  section.focus();
}

/** It goes on to each new build, unless the reader has chosen an older one. */
async function updatePanel(own) {
  const { name, choice } = own, builds = await call("GET", path`/templates/${name}/builds`);
  if (panel !== own) return;
  const shown = choice.value, isOnNewest = choice.selectedIndex <= 0;
  setChildren(choice, builds.map(({ buildID: value, createdAt, status, tags }) => {
    const option = [...choice.options].find((it) => it.value === value) ?? h("option", { value });
    setText(option, [when(createdAt), status, ...tags].join(", "));
    return option;
  }));
  if (isOnNewest || !builds.some((it) => it.buildID === shown)) choice.selectedIndex = 0;
  else choice.value = shown;
  if (choice.value && choice.value !== shown) choice.onchange();
}

function follow(url, log, status) {
  following.abort();
  const stop = (following = new AbortController());
  repeat(stop.signal, LOG_MILLIS, async () => {
    // A log that isn't shown has no end to scroll to. The list's own refresh reports any failure.
    for (let page; log.checkVisibility() && (page = await call("GET", `${url}?logsOffset=${log.childElementCount}`).catch(() => null)); ) {
      if (stop.signal.aborted) return;
      changeLog(log, () => log.append(...page.logEntries.map(logLine)));
      status.className = status.textContent = page.status;
      if (!page.logEntries.length) return ["ready", "error"].includes(page.status) && stop.abort();
    }
  });
}
