// A log that stays at its end, and shows the colours that programs write into it.

import { clock, h } from "./dom.js";

/** A control sequence with its parameters and its last letter, or any other escape. */
const ESCAPE = /\x1b(?:\[([0-?]*)[ -/]*([@-~])|\][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -/]*[0-~]?)/g;
const TONES = ["dim", "red", "green", "amber", "blue", "violet", "cyan", "text"];

export const newLog = (ariaLabel) => h("pre", { className: "log", tabIndex: 0, ariaLabel });

/** Makes a change to the log, and follows its end unless the reader has scrolled up. */
export function changeLog(log, change) {
  const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

/** Only the theme's own colours are used, so that each can be read on the page. */
function restyle(style, parameters) {
  const codes = parameters.split(";").map((it) => parseInt(it) || 0);
  for (let at = 0; at < codes.length; at++) {
    const code = codes[at];
    if (code === 0) style = {};
    else if (code === 1 || code === 22) style = { ...style, isBold: code === 1 };
    else if (code === 39) style = { ...style, tone: undefined };
    else if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) style = { ...style, tone: TONES[code % 10] };
    else if (code === 38 || code === 48) {
      if (code === 38) style = { ...style, tone: codes[at + 1] === 5 && codes[at + 2] < 16 ? TONES[codes[at + 2] % 8] : undefined };
      at += codes[at + 1] === 5 ? 2 : 4;
    }
  }
  return style;
}

function coloured(text) {
  const spans = [];
  let style = {}, start = 0;
  const add = (end) => {
    if (end === start) return;
    const span = h("span", {}, text.slice(start, end));
    if (style.tone) span.style.color = `var(--${style.tone})`;
    if (style.isBold) span.style.fontWeight = "bold";
    spans.push(span);
  };
  for (const { 0: escape, 1: parameters, 2: letter, index } of text.matchAll(ESCAPE)) {
    add(index);
    start = index + escape.length;
    if (letter === "m") style = restyle(style, parameters);
  }
  add(text.length);
  return spans;
}

export function logLine({ timestamp, level, message, fields }) {
  const words = fields?.command ? `${message}: ${fields.command}` : message;
  const tone = ["warn", "error"].includes(level) ? level : "";
  return h("div", { className: tone }, h("span", { className: "dim" }, `${clock(timestamp)}  `), ...coloured(words));
}
