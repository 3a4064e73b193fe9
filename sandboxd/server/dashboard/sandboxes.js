// The table of sandboxes, with forks below their parents.

import { call, path } from "./api.js";
import { chosen, openDetail, updateDetail } from "./detail.js";
import { button, byId, bytes, h, isConfirmed, setChildren, setText, when } from "./dom.js";
import { parseFilter, passes, showLabels } from "./filter.js";
import { hasTerminal } from "./terminal.js";

const MAX_ROWS = 500;
const MAX_INDENT = 24;
const RESUME_SECONDS = 3600;
const ACTIVITIES = { asleep: ", asleep", waiting_for_memory: ", waits for memory", waiting_for_disk: ", waits for disk" };
const list = byId("list");
let rows = new Map(), latest = { all: [], olderPaused: 0, quotas: {} };

/** Pairs of a sandbox and the lines that lead to it. Of the roots, the newest is first. */
function tree(sandboxes) {
  const ids = new Set(sandboxes.map((it) => it.sandboxID));
  const children = Map.groupBy(sandboxes, (it) => it.ancestorIDs?.find((id) => ids.has(id)) ?? null);
  const waiting = (children.get(null) ?? []).map((root) => [root, "", ""]), order = [];
  while (waiting.length) {
    const [sandbox, branch, stem] = waiting.pop();
    order.push([sandbox, branch.slice(-MAX_INDENT)]);
    (children.get(sandbox.sandboxID) ?? []).toReversed().forEach((child, fromEnd) => {
      waiting.push([child, stem + (fromEnd ? "├ " : "└ "), stem + (fromEnd ? "│ " : "  ")]);
    });
  }
  return order;
}

/** A limit lifts when the quotas or their use change. Any other error is about the sandbox's state. */
function withCause(error, id) {
  const isLimit = [429, 503, 507].includes(error.status);
  const cause = () => JSON.stringify(isLimit
    ? [latest.quotas.sandboxes?.used, Object.values(latest.quotas).map((it) => it.limit)]
    : latest.all.find((it) => it.sandboxID === id)?.state ?? null);
  const before = cause();
  return Object.assign(error, { isOver: () => cause() !== before });
}

function newRow(id) {
  const { refresh } = latest, url = path`/sandboxes/${id}`;
  const row = { branch: h("span", { className: "branch", ariaHidden: true }) };
  const act = (label, work, properties) =>
    button(label, () => work().finally(refresh).catch((error) => Promise.reject(withCause(error, id))), properties);
  row.toggle = act("", () =>
    row.sandbox.state === "paused" ? call("POST", `${url}/connect`, { timeout: RESUME_SECONDS }) : call("POST", `${url}/pause`), { className: "toggle" });
  const fork = act("Fork", async () => {
    const [{ error }] = await call("POST", `${url}/fork`);
    if (error) throw Object.assign(new Error(error.message), { status: error.code });
  });
  const kill = act("Kill", async () => {
    if (!(await isConfirmed(`Kill ${id}? Its files and processes are lost for good.`, "Kill it"))) return;
    await call("DELETE", url);
    byId("filter").focus();
  }, { className: "danger" });
  const open = button(id, () => (openDetail(row.sandbox), refresh()), { className: "id" });
  row.cells = ["", "", "number", "number", "", "labels"].map((className) => h("td", { className }));
  row.node = h("tr", {}, h("td", {}, row.branch, open), ...row.cells, h("td", {}, row.toggle, fork, kill));
  return row;
}

function fill(row, sandbox, filter) {
  const { usage, state, sandboxID: id } = sandbox;
  const memory = ["privateBytes", "guestSharedBytes"].map((name) => (usage ? bytes(usage[name]) : ""));
  const doing = (ACTIVITIES[sandbox.activity] ?? "") + (hasTerminal(id) ? ", has a terminal" : "");
  [sandbox.templateID, state + doing, ...memory, when(sandbox.startedAt)].forEach((text, index) => {
    setText(row.cells[index], (row.cells[index].title = text));
  });
  const labels = JSON.stringify([sandbox.metadata, filter.terms]);
  if (row.labels !== labels) row.cells[5].replaceChildren(...showLabels(sandbox, filter));
  Object.assign(row, { sandbox, labels });
  row.cells[1].className = state;
  row.node.className = id === chosen() ? "chosen" : "";
  row.node.inert = state === "ended";
  setText(row.toggle, state === "paused" ? "Resume" : "Pause");
}

/** While the pointer is over the table, nothing may move, or a click would hit another sandbox. So a
 * row that has ended stays, new ones go to the end, and what is above the table keeps its height. */
export function holdLayout() {
  const above = byId("above");
  above.style.height = list.matches(":hover") ? `${above.getBoundingClientRect().height}px` : "";
}

function render(mayMove) {
  const { all, olderPaused } = latest, filter = parseFilter(byId("filter").value);
  const current = new Map(all.map((it) => [it.sandboxID, it]));
  const order = tree(all.filter((it) => passes(it, filter))).slice(0, MAX_ROWS), before = rows;
  rows = new Map(mayMove ? [] : before);
  for (const [{ sandboxID: id }, branch] of order) {
    if (rows.has(id) || rows.size >= 2 * MAX_ROWS) continue;
    rows.set(id, before.get(id) ?? newRow(id));
    setText(rows.get(id).branch, mayMove ? branch : "");
  }
  for (const [id, row] of rows) {
    fill(row, current.get(id) ?? { ...row.sandbox, state: "ended", usage: null, activity: null }, filter);
  }
  setChildren(byId("rows"), [...rows.values()].map((row) => row.node));
  const paused = all.filter((it) => it.state === "paused").length;
  setText(byId("counts"), `${all.length - paused} running, ${paused + olderPaused} paused`);
  const older = olderPaused ? ` The ${olderPaused} oldest paused ones are not shown; list them with: sandboxd ls -a` : "";
  setText(byId("rest"),
    !all.length ? "There is no sandbox. Start one with: sandboxd run -d base"
    : order.length < all.length ? `${all.length - order.length} more are left out by the filter, or past the first ${MAX_ROWS}.${older}` : older);
  updateDetail(current.get(chosen()));
}

export function showSandboxes({ sandboxes: all, olderPaused }, quotas, refresh) {
  latest = { all, olderPaused, quotas, refresh };
  render(!list.matches(":hover"));
}

byId("filter").oninput = () => render(true);
list.onpointerleave = () => {
  byId("above").style.height = "";
  render(true);
};
