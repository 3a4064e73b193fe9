// The history of one sandbox: its steps, what each has changed, and the way back to each.

import { call, path } from "./api.js";
import { button, bytes, h, isConfirmed, repeat, setChildren, setText, when } from "./dom.js";

const REFRESH_MILLIS = 3000;
const MAX_ROWS = 200;
const MAX_LINES = 5000;
const LETTERS = { added: "A", modified: "M", removed: "D" };
const TONES = { "+": "running", "-": "error", "@": "dim" };

export async function showSteps(id, pane, signal) {
  const url = path`/sandboxd/v1/sandboxes/${id}`;
  const body = h("tbody"), note = h("p", { className: "dim" }), changes = h("pre", { className: "log", ariaLabel: "Changed files", tabIndex: 0, hidden: true });
  const head = h("tr", {}, ...["Step", "Time", "Kind", "What", "Notes", "Actions"].map((name) => h("th", {}, name)));
  const table = h("table", { ariaLabel: "Steps", hidden: true }, h("thead", {}, head), body);
  const start = button("Keep a history", () => call("PUT", `${url}/history`).then(update), { hidden: true });
  let rows = new Map();

  async function showChanges(from, to) {
    const diff = await call("POST", `${url}/diff`, { from, to });
    const lines = diff.changes.flatMap((it) => (it.patch ?? `${LETTERS[it.change]} ${it.path}`).replace(/\n$/, "").split("\n"));
    const isCut = diff.truncated || lines.length > MAX_LINES;
    changes.replaceChildren(
      h("div", { className: "dim" }, `${lines.length ? "Changes" : "No file changed"} from ${from === null ? "the template" : `step ${from}`} to step ${to}`),
      ...lines.slice(0, MAX_LINES).map((line) => h("div", { className: TONES[line[0]] ?? "" }, line)),
      isCut ? `There is more. See it with: sandboxd diff -p ${id}${from === null ? "" : ` ${from} ${to}`}` : "");
    changes.hidden = false;
    changes.focus();
  }

  function newRow(step, before) {
    const { number, kind, description, exitCode, undone, hasCheckpoint, memory, error } = step;
    const notes = [exitCode && `exit code ${exitCode}`, undone && "undone", !hasCheckpoint && "no checkpoint", hasCheckpoint && !memory && "files only", error];
    const act = (name, work) => button(name, work, { ariaLabel: `${name}: step ${number}` });
    const actions = [
      act("Changes", () => showChanges(before, number)),
      act("Roll back", async () => {
        const question = `Roll back to step ${number}? What has happened since the last step, such as over SSH or in the background, is lost for good.`;
        if (await isConfirmed(question, "Roll it back")) await call("POST", `${url}/rollback`, { step: number }).then(update);
      }),
      act("Fork", async () => {
        const [{ error }] = await call("POST", path`/sandboxes/${id}/fork`, { step: number });
        if (error) throw new Error(error.message);
      }),
    ];
    return h("tr", { className: undone ? "dim" : "" },
      h("td", { className: "number" }, String(number)),
      h("td", {}, when(step.at)),
      h("td", {}, kind),
      h("td", { title: description }, h("code", {}, description.slice(0, 70))),
      h("td", { className: "labels", title: error ?? "" }, notes.filter(Boolean).join("; ")),
      h("td", {}, ...(hasCheckpoint ? actions : [])));
  }

  async function update() {
    const { enabled, steps, sizeBytes, message } = await call("GET", `${url}/history`).catch((error) => ({ steps: [], message: error.message }));
    const old = rows, byNumber = new Map(steps.map((it) => [it.number, it]));
    rows = new Map(steps.slice(-MAX_ROWS).toReversed().map((step) => {
      // A rollback is compared with what it has replaced.
      let before = byNumber.get(step.kind === "rollback" ? step.number - 1 : step.parent);
      while (before && !before.hasCheckpoint) before = byNumber.get(before.parent);
      const key = JSON.stringify([step, before?.number]);
      return [key, old.get(key) ?? newRow(step, before?.number ?? null)];
    }));
    setChildren(body, [...rows.values()]);
    [table.hidden, start.hidden] = [!enabled, enabled !== false];
    setText(note, message ?? (enabled ? `Its history takes ${bytes(sizeBytes)}. After a rollback, the later steps stay.`
      : "This sandbox keeps no history. With one, it takes a checkpoint after each command, cell and write."));
  }

  pane.append(note, start, h("div", { className: "scroll steps" }, table), changes);
  repeat(signal, REFRESH_MILLIS, update);
}
