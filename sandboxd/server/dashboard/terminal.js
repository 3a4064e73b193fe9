// Each sandbox's terminal. It lasts until its sandbox's panel is closed, or the page is left.

import { h, setText } from "./dom.js";
import { Shell } from "./shell.js";

const HINT = "Shift+Tab leaves the terminal. Close ends its shell.";
const terminals = new Map();

/** Text as UTF-8, with one character for each byte, which is what `btoa` takes. */
const toBinary = (text) => Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");

export const hasTerminal = (id) => terminals.get(id)?.shell.hasEnded === false;

export function endTerminal(id) {
  terminals.get(id)?.shell.hangUp();
  terminals.get(id)?.closed.abort();
  terminals.delete(id);
}

function newTerminal(id, pane, openScreen) {
  const view = h("div"), status = h("p", { className: "dim", role: "status" }, HINT), closed = new AbortController();
  const nodes = [h("div", { className: "console" }, view), status];
  pane.append(...nodes);
  const { terminal, write } = openScreen(view, closed.signal);
  const size = () => ({ size: { cols: terminal.cols, rows: terminal.rows } });
  const shell = new Shell(id, { write, size, say: (text) => setText(status, text || HINT) });
  terminal.onData((text) => shell.type(toBinary(text)));
  terminal.onBinary((binary) => shell.type(binary));
  terminal.onResize(() => shell.resize());
  return { nodes, terminal, shell, closed };
}

export async function openTerminal(id, pane, signal) {
  // xterm.js is far larger than the rest of the page, so it is loaded at its first use.
  const { openScreen } = await import("./screen.js");
  if (signal.aborted) return;
  for (const [other, { shell }] of terminals) {
    if (shell.hasEnded) endTerminal(other);
    else shell.watch(other === id);
  }
  if (terminals.has(id)) pane.append(...terminals.get(id).nodes);
  else terminals.set(id, newTerminal(id, pane, openScreen));
  terminals.get(id).terminal.focus();
}

addEventListener("pagehide", () => [...terminals.keys()].forEach(endTerminal));
