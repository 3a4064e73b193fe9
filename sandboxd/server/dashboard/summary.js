// The two plots: what memory costs and what sharing saves, and how long starts took.

import { byId, bytes, h, when } from "./dom.js";

const KINDS = {
  standby: ["From a standby", "green"],
  on_demand: ["On demand", "blue"],
  mapped_snapshot: ["Mapped snapshot", "violet"],
  copied_snapshot: ["Copied snapshot", "amber"],
  boot: ["Booted", "red"],
};
const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [620, 132, 56, 8, 20];

function toned(node, tone) {
  node.style.setProperty("--tone", `var(--${tone})`);
  return node;
}

const legend = (entries) =>
  h("div", { className: "legend" }, ...entries.map(([label, tone]) => h("span", {}, toned(h("i"), tone), label)));

const PRESSURES = {
  none: "The host has plenty of memory.",
  low: "The host's memory is low, so idle sandboxes sleep.",
  high: "The host's memory is short, so starts wait and busy sandboxes take turns.",
  critical: "The host's memory has nearly run out, so sandboxes that grow are held back.",
};

function sleepSummary(sandboxes, pressure) {
  const asleep = sandboxes.filter((it) => it.activity === "asleep").length;
  const wakes = sandboxes.flatMap((it) => it.wakeMillis ?? []).sort((a, b) => a - b);
  const woken = wakes.length ? ` The median of their last wakes is ${duration(wakes[(wakes.length - 1) >> 1])}.` : "";
  const text = `${PRESSURES[pressure]} ${asleep} of yours ${asleep === 1 ? "is" : "are"} asleep.${woken}`;
  return h("p", { id: "pressure", className: pressure === "none" ? "dim" : "warn" }, text);
}

export function showMemory(sandboxes, pressure) {
  const sum = (name) => sandboxes.reduce((total, it) => total + (it.usage?.[name] ?? 0), 0);
  const [own, held, saved] = ["privateBytes", "proportionalBytes", "savedBytes"].map(sum);
  const size = sandboxes.reduce((total, it) => total + (it.usage ? it.memoryMB * 2 ** 20 : 0), 0);
  const parts = [["Private", own, "blue"], ["Shared", Math.max(0, held - own), "violet"], ["Saved by sharing", saved, "green"]];
  const segment = ([, count, tone]) => {
    const node = toned(h("span"), tone);
    node.style.flexGrow = count;
    return node;
  };
  const figure = (count, label) => h("div", { className: "dim" }, h("b", {}, bytes(count)), label);
  byId("memory").replaceChildren(
    h("div", { className: "figures" }, figure(held, "used on the host"), figure(saved, "more with copies"), figure(size, "as guests see it")),
    h("div", { className: "meter" }, ...parts.map(segment)),
    legend(parts.map(([label, count, tone]) => [`${label} ${bytes(count)}`, tone])),
    sleepSummary(sandboxes, pressure),
  );
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const duration = (millis) => (millis >= 1000 ? `${+(millis / 1000).toFixed(1)} s` : `${+millis.toFixed(millis < 10 ? 1 : 0)} ms`);

/** In their order, on a logarithmic scale. */
export function showStarts(starts) {
  if (!starts.length) {
    return byId("starts").replaceChildren(h("p", { className: "dim" }, "No sandbox has started lately."));
  }
  const powers = starts.map((it) => Math.log10(Math.max(it.millis, 0.1)));
  const low = Math.floor(Math.min(...powers)), high = Math.floor(Math.max(...powers)) + 1;
  const y = (power) => TOP + ((high - power) / (high - low)) * (HEIGHT - TOP - BOTTOM);
  const plot = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `The last ${starts.length} starts` });
  for (let power = low; power <= high; power++) {
    plot.append(
      shape("line", { x1: LEFT, x2: WIDTH, y1: y(power), y2: y(power) }),
      shape("text", { x: LEFT - 8, y: y(power) + 4, "text-anchor": "end" }, duration(10 ** power)),
    );
  }
  plot.append(
    shape("text", { x: LEFT, y: HEIGHT - 3 }, when(starts[0].at)),
    shape("text", { x: WIDTH, y: HEIGHT - 3, "text-anchor": "end" }, when(starts.at(-1).at)),
  );
  const style = (kind) => KINDS[kind] ?? [kind, "dim"];
  starts.forEach(({ at, kind, millis }, index) => {
    const cx = LEFT + ((index + 0.5) / starts.length) * (WIDTH - LEFT);
    const hint = shape("title", {}, `${duration(millis)} at ${when(at)}`);
    plot.append(toned(shape("circle", { cx, cy: y(powers[index]), r: starts.length > 100 ? 2 : 4 }, hint), style(kind)[1]));
  });
  const medians = [...Map.groupBy(starts, (it) => it.kind)].map(([kind, some]) => {
    const times = some.map((it) => it.millis).sort((a, b) => a - b), [label, tone] = style(kind);
    return [`${label}: median ${duration(times[(times.length - 1) >> 1])}`, tone];
  });
  byId("starts").replaceChildren(plot, legend(medians));
}
