// The filter of sandboxes. A sandbox must have one of the states that it names, and all other terms.

import { h, labelsOf } from "./dom.js";

const STATES = ["running", "paused", "asleep"];
const MAX_LABEL_LENGTH = 200;
/** How much of a label is shown before the part that matched. */
const LEAD = 7;

/** Spaces separate terms, except between quotes. */
export function parseFilter(text) {
  const all = (text.toLowerCase().match(/(?:"[^"]*"?|[^\s"])+/g) ?? []).map((it) => it.replace(/^state:/, ""));
  const terms = all.filter((it) => !STATES.includes(it)).map((it) => it.replaceAll('"', "")).filter(Boolean);
  return { states: all.filter((it) => STATES.includes(it)), terms };
}

export function passes(sandbox, { states, terms }) {
  const texts = [sandbox.sandboxID, sandbox.templateID, ...labelsOf(sandbox)].map((it) => it.toLowerCase());
  return (!states.length || states.includes(sandbox.state) || states.includes(sandbox.activity))
    && terms.every((term) => texts.some((text) => text.includes(term)));
}

/** The labels as nodes. Those that match come first, cut down to the match and what is around it. */
export function showLabels(sandbox, { terms }) {
  const [matching, others] = [[], []];
  for (const label of labelsOf(sandbox)) {
    const term = terms.find((it) => label.toLowerCase().includes(it));
    if (!term) {
      others.push(label);
      continue;
    }
    const start = label.toLowerCase().indexOf(term), end = start + term.length;
    const before = start > LEAD + 1 ? `${label.slice(0, LEAD)}…` : label.slice(0, start);
    matching.push([before, h("mark", {}, label.slice(start, end)), label.slice(end, end + MAX_LABEL_LENGTH)]);
  }
  const rest = others.length ? [[others.join(", ").slice(0, MAX_LABEL_LENGTH)]] : [];
  return [...matching, ...rest].flatMap((nodes, index) => (index ? [", ", ...nodes] : nodes));
}
