// The table of sandboxes, with forks below their parents.

import { call, path } from "./api.js";
import { chosen, openDetail, updateDetail } from "./detail.js";
import { button, byId, bytes, h, setChildren, setText, when } from "./dom.js";

const MAX_ROWS = 500;
const MAX_INDENT = 24;
const RESUME_SECONDS = 3600;
const ACTIVITIES = { asleep: ", asleep", waiting_for_memory: ", waits for memory", waiting_for_disk: ", waits for disk" };
let rows = new Map();

const labels = (sandbox) => Object.entries(sandbox.metadata).map((pair) => pair.join("=")).join(", ");

/** Pairs of a sandbox and the lines that lead to it. Of the roots, the newest is first. */
function tree(sandboxes) {
  const ids = new Set(sandboxes.map((it) => it.sandboxID));
  const children = Map.groupBy(sandboxes, (it) => (ids.has(it.parentID) ? it.parentID : null));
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

function isConfirmed(question) {
  const dialog = byId("confirm");
  dialog.querySelector("p").textContent = question;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((answer) => (dialog.onclose = () => answer(dialog.returnValue === "yes")));
}

function newRow(id, refresh) {
  const url = path`/sandboxes/${id}`, row = { branch: h("span", { className: "branch", ariaHidden: true }) };
  const act = (label, work, properties) => button(label, () => work().finally(refresh), properties);
  row.toggle = act("", () =>
    row.sandbox.state === "paused" ? call("POST", `${url}/connect`, { timeout: RESUME_SECONDS }) : call("POST", `${url}/pause`));
  const fork = act("Fork", async () => {
    const [{ error }] = await call("POST", `${url}/fork`);
    if (error) throw new Error(error.message);
  });
  const kill = act("Kill", async () => {
    if (!(await isConfirmed(`Kill ${id}? Its files and processes are lost for good.`))) return;
    await call("DELETE", url);
    byId("filter").focus();
  }, { className: "danger" });
  const open = button(id, () => (openDetail(row.sandbox), refresh()), { className: "id" });
  row.cells = ["", "", "number", "number", "", "labels"].map((className) => h("td", { className }));
  row.node = h("tr", {}, h("td", {}, row.branch, open), ...row.cells, h("td", {}, row.toggle, fork, kill));
  return row;
}

function fill(row, sandbox, branch) {
  const { usage, state } = sandbox;
  const memory = ["privateBytes", "guestSharedBytes"].map((name) => (usage ? bytes(usage[name]) : ""));
  const texts = [sandbox.templateID, state + (ACTIVITIES[sandbox.activity] ?? ""), ...memory, when(sandbox.startedAt), labels(sandbox).slice(0, 200)];
  texts.forEach((text, index) => setText(row.cells[index], text));
  row.sandbox = sandbox;
  row.cells[1].className = state;
  row.node.className = sandbox.sandboxID === chosen() ? "chosen" : "";
  setText(row.branch, branch);
  setText(row.toggle, state === "paused" ? "Resume" : "Pause");
  return row;
}

export function showSandboxes(all, olderPaused, refresh) {
  const filter = byId("filter"), wanted = filter.value.trim().toLowerCase();
  filter.oninput = () => showSandboxes(all, olderPaused, refresh);
  const found = all.filter((it) => `${it.sandboxID} ${it.templateID} ${labels(it)}`.toLowerCase().includes(wanted));
  rows = new Map(tree(found).slice(0, MAX_ROWS).map(([sandbox, branch]) => {
    const id = sandbox.sandboxID;
    return [id, fill(rows.get(id) ?? newRow(id, refresh), sandbox, branch)];
  }));
  setChildren(byId("rows"), [...rows.values()].map((row) => row.node));
  const paused = all.filter((it) => it.state === "paused").length;
  setText(byId("counts"), `${all.length - paused} running, ${paused + olderPaused} paused`);
  const older = olderPaused ? ` The ${olderPaused} oldest paused ones are not shown; list them with: sandboxd ls -a` : "";
  setText(byId("rest"),
    !all.length ? "There is no sandbox. Start one with: sandboxd run -d base"
    : rows.size < all.length ? `${all.length - rows.size} more are left out by the filter, or past the first ${MAX_ROWS}.${older}` : older);
  updateDetail(all.find((it) => it.sandboxID === chosen()));
}
