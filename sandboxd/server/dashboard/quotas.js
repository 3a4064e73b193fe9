// How much of each of its quotas the team uses.

import { byId, bytes, h } from "./dom.js";

const QUOTAS = [
  ["sandboxes", "Sandboxes", String],
  ["cpus", "vCPUs", String],
  ["memoryMB", "Memory", (mib) => bytes(mib * 2 ** 20)],
  ["storageBytes", "Storage", bytes],
  ["variants", "Other sizes", String],
];

export function showQuotas(quotas) {
  const cell = ([key, label, show]) => {
    const { used, limit } = quotas[key];
    const text = limit === null ? `${show(used)}, with no limit` : `${show(used)} of ${show(limit)}`;
    const share = limit === null ? 0 : used >= limit ? 1 : used / limit;
    const meter = h("meter", { value: share, low: 0.8, high: 0.99, optimum: 0, ariaLabel: label });
    return h("div", {}, h("span", { className: "dim" }, label), h("span", {}, text), meter);
  };
  byId("quotas").replaceChildren(...QUOTAS.map(cell));
}
