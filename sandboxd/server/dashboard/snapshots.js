// The team's snapshots.

import { call } from "./api.js";
import { byId, bytes, h, labelsOf, setChildren, setText, when } from "./dom.js";

const MAX_ROWS = 100;
let rows = new Map();

export async function showSnapshots() {
  const all = await call("GET", `/snapshots?limit=${MAX_ROWS}`);
  rows = new Map(all.map((snapshot) => {
    const key = JSON.stringify(snapshot);
    return [key, rows.get(key) ?? newRow(snapshot)];
  }));
  setChildren(byId("snapshot-rows"), [...rows.values()]);
  setText(byId("more-snapshots"),
    !all.length ? "There is no snapshot. Take one with: sandboxd snapshot SANDBOX"
    : all.length === MAX_ROWS ? `These are the newest ${MAX_ROWS}. List all with: sandboxd snapshots` : "");
}

function newRow(snapshot) {
  const { snapshotID, createdAt, expiresAt, sizeBytes, sandboxID, templateID } = snapshot;
  return h("tr", {},
    h("td", {}, h("code", {}, snapshotID)),
    h("td", {}, when(createdAt)),
    h("td", {}, expiresAt ? when(expiresAt) : "never"),
    h("td", { className: "number" }, sizeBytes === null ? "" : bytes(sizeBytes)),
    h("td", {}, h("code", {}, sandboxID)),
    h("td", {}, templateID ?? ""),
    h("td", { className: "labels" }, labelsOf(snapshot).join(", ").slice(0, 200)));
}
