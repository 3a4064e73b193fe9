// Signing in, the theme, and which view is kept up to date.

import { call, hasKey, request, signIn, signOut, takeRefusal } from "./api.js";
import { byId, repeat, setText } from "./dom.js";
import { showHistory } from "./history.js";
import { hasNotice, notify, reviewNotice } from "./notice.js";
import { showQuotas } from "./quotas.js";
import { holdLayout, showSandboxes } from "./sandboxes.js";
import { showSecrets } from "./secrets.js";
import { showSnapshots } from "./snapshots.js";
import { showMemory, showStarts } from "./summary.js";
import { showTemplates } from "./templates.js";
import { showVolumes } from "./volumes.js";

const REFRESH_MILLIS = 2000;
const THEME = "sandboxd.theme";
const VIEWS = { history: showHistory, templates: showTemplates, snapshots: showSnapshots, volumes: showVolumes, secrets: showSecrets };
const root = document.documentElement;
let latest = 0;

async function load(view, turn) {
  if (view in VIEWS) return VIEWS[view]();
  const overview = await call("GET", "/sandboxd/v1/overview");
  const quotas = await call("GET", "/sandboxd/v1/quotas");
  if (turn !== latest) return;
  const { name, emulated, isolation } = overview.runtime;
  const cpu = emulated ? "emulated CPU" : "KVM";
  setText(byId("runtime"), `${name}, ${isolation === "vm" ? cpu : "on the host's kernel"}`);
  holdLayout();
  showMemory(overview.sandboxes, overview.memoryPressure);
  showStarts(overview.starts);
  showQuotas(quotas);
  showSandboxes(overview, quotas, refresh);
}

async function refresh() {
  const view = Object.keys(VIEWS).find((it) => location.hash === `#${it}`) ?? "sandboxes";
  try {
    if (hasKey()) await load(view, ++latest);
    else if (hasNotice()) await request("/health");
    reviewNotice();
  } catch (error) {
    notify(Object.assign(error, { isOver: () => true }));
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
byId("sign-in").onsubmit = async (event) => {
  event.preventDefault();
  const field = byId("key"), key = field.value;
  field.value = "";
  try {
    await signIn(key);
  } catch (error) {
    if (error.status !== 401) field.value = key;
    return notify(error);
  }
  notify(null);
  refresh();
};
addEventListener("hashchange", refresh);
const refusal = takeRefusal();
if (refusal) notify(new Error(refusal));
await refresh();
if (!hasKey()) byId("key").focus();
repeat(new AbortController().signal, REFRESH_MILLIS, refresh);
