// Signing in, the theme, and which view is kept up to date.

import { call, hasKey, setKey, signOut, takeRefusal } from "./api.js";
import { byId, notify, repeat, setText } from "./dom.js";
import { showQuotas } from "./quotas.js";
import { showSandboxes } from "./sandboxes.js";
import { showMemory, showStarts } from "./summary.js";
import { showTemplates } from "./templates.js";

const REFRESH_MILLIS = 2000;
const THEME = "sandboxd.theme";
const root = document.documentElement;
let latest = 0, hasFailed = false;

async function load(view, turn) {
  if (view === "templates") return showTemplates();
  const overview = await call("GET", "/sandboxd/v1/overview");
  const quotas = await call("GET", "/sandboxd/v1/quotas");
  if (turn !== latest) return;
  const { name, emulated, isolation } = overview.runtime;
  const cpu = emulated ? "emulated CPU" : "KVM";
  setText(byId("runtime"), `${name}, ${isolation === "vm" ? cpu : "on the host's kernel"}`);
  showMemory(overview.sandboxes, overview.memoryPressure);
  showStarts(overview.starts);
  showQuotas(quotas);
  showSandboxes(overview.sandboxes, overview.olderPaused, refresh);
}

async function refresh() {
  const view = location.hash === "#templates" ? "templates" : "sandboxes";
  try {
    if (hasKey()) await load(view, ++latest);
    if (hasKey() && hasFailed) notify(null);
    hasFailed &&= !hasKey();
  } catch (error) {
    hasFailed = true;
    notify(error);
  }
  byId("sign-in").hidden = hasKey();
  for (const node of document.querySelectorAll(".private")) node.hidden = !hasKey();
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
    byId(link.hash.slice(1)).hidden = !link.ariaCurrent;
  }
}

root.style.colorScheme = localStorage.getItem(THEME) ?? "";
byId("theme").onclick = () => {
  const isDark = (root.style.colorScheme || (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  localStorage.setItem(THEME, (root.style.colorScheme = isDark ? "light" : "dark"));
};
byId("sign-out").onclick = () => signOut();
byId("notice").lastChild.onclick = () => notify(null);
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  byId("key").value = "";
  refresh();
};
addEventListener("hashchange", refresh);
const refusal = takeRefusal();
if (refusal) notify(new Error(refusal));
hasFailed = Boolean(refusal);
await refresh();
if (!hasKey()) byId("key").focus();
repeat(new AbortController().signal, REFRESH_MILLIS, refresh);
