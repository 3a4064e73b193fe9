// The team's volumes, and the files in one folder of one.

import { call, path, request } from "./api.js";
import { button, byId, bytes, h, setChildren, setText, when } from "./dom.js";

const MAX_FILES = 500;
let rows = new Map();
let opened = null;

export async function showVolumes() {
  const all = await call("GET", "/volumes");
  rows = new Map(all.map((volume) => [volume.volumeID, rows.get(volume.volumeID) ?? newRow(volume)]));
  for (const { volumeID, frozen, usedBytes } of all) {
    const [, state, size] = rows.get(volumeID).children;
    setText(state, frozen ? "frozen" : "writable");
    setText(size, bytes(usedBytes));
  }
  setChildren(byId("volume-rows"), [...rows.values()]);
  setText(byId("no-volumes"), all.length ? "" : "There is no volume. Create one with: sandboxd volume create NAME");
  if (!rows.has(opened)) byId("volume-files").hidden = true;
}

function newRow({ volumeID, name, createdAt }) {
  return h("tr", {},
    h("td", {}, h("code", {}, name)),
    h("td"),
    h("td", { className: "number" }),
    h("td", {}, when(createdAt)),
    h("td", {}, button("Files", () => showFolder(volumeID, "/"))));
}

async function showFolder(id, folder) {
  const { name, token } = await call("GET", path`/volumes/${id}`);
  const headers = { Authorization: `Bearer ${token}` };
  const entries = await (await request(path`/volumecontent/${id}/dir?path=${folder}`, { headers })).json();
  const row = (entry) => h("tr", {},
    h("td", {}, entry.type === "directory" ? button(`${entry.name}/`, () => showFolder(id, entry.path))
      : h("code", {}, entry.target ? `${entry.name} → ${entry.target}` : entry.name)),
    h("td", { className: "number" }, entry.type === "file" ? entry.size.toLocaleString() : ""),
    h("td", {}, when(entry.mtime)));
  const panel = byId("volume-files"), parent = folder.slice(0, folder.lastIndexOf("/")) || "/";
  panel.replaceChildren(
    h("div", { className: "bar" },
      h("h2", { className: "id" }, `${name}:${folder}`),
      ...(folder === "/" ? [] : [button("Up", () => showFolder(id, parent))]),
      button("Close", () => (panel.hidden = true))),
    h("table", {},
      h("thead", {}, h("tr", {}, h("th", {}, "Name"), h("th", { className: "number" }, "Bytes"), h("th", {}, "Modified"))),
      h("tbody", {}, ...entries.slice(0, MAX_FILES).map(row))),
    h("p", { className: "dim" }, !entries.length ? "This folder is empty."
      : entries.length > MAX_FILES ? `These are the first ${MAX_FILES}. List all with: sandboxd volume ls` : ""));
  opened = id;
  panel.hidden = false;
  panel.focus();
}
