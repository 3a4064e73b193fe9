// A shell on a PTY of the sandbox, through envd's protocol. It ends when its pane is left.

import { call, path, request } from "./api.js";
import { h, setText } from "./dom.js";
import { Screen } from "./screen.js";

const ROWS = 24;
const MAX_FRAME_BYTES = 1 << 20;
const SHELL = { cmd: "/bin/sh", args: ["-c", 'exec "$(command -v bash || echo sh)" -l'], envs: { TERM: "xterm-256color", LANG: "C.UTF-8" } };
const CURSOR_KEYS = { ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", Home: "H", End: "F" };
const KEYS = { Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b", Insert: "\x1b[2~", Delete: "\x1b[3~", PageUp: "\x1b[5~", PageDown: "\x1b[6~" };

/** Nothing for a key that the page or the browser should have. */
function sequence({ key, ctrlKey, altKey, metaKey, shiftKey }, screen) {
  if (metaKey || (ctrlKey && shiftKey) || (shiftKey && ["Tab", "Insert"].includes(key))) return;
  if (key in CURSOR_KEYS) return (ctrlKey ? "\x1b[1;5" : screen.modes.has(1) ? "\x1bO" : "\x1b[") + CURSOR_KEYS[key];
  if (key in KEYS) return KEYS[key];
  if (ctrlKey === altKey || key.length > 1) return;
  if (altKey) return key < "\x7f" ? `\x1b${key}` : undefined;
  if (key === "v" || (key === "c" && !getSelection().isCollapsed)) return;
  if (/[a-z[\\\]_ ]/i.test(key)) return String.fromCharCode(key.charCodeAt(0) & 0x1f);
}

function frame(message) {
  const body = new TextEncoder().encode(JSON.stringify(message)), head = new DataView(new ArrayBuffer(5));
  head.setUint32(1, body.length);
  return new Blob([head, body]);
}

async function* messages(reply) {
  const reader = reply.body.getReader();
  for (let buffer = new Uint8Array(), read; !(read = await reader.read()).done; ) {
    buffer = new Uint8Array(await new Blob([buffer, read.value]).arrayBuffer());
    while (buffer.length >= 5) {
      const end = 5 + new DataView(buffer.buffer, buffer.byteOffset).getUint32(1);
      if (end > MAX_FRAME_BYTES) throw new Error("the sandbox sent too long a message");
      if (buffer.length < end) break;
      yield JSON.parse(new TextDecoder().decode(buffer.subarray(5, end)));
      buffer = buffer.subarray(end);
    }
  }
}

export async function openTerminal(id, pane, signal) {
  const { envdAccessToken } = await call("GET", path`/sandboxes/${id}`);
  if (signal.aborted) return;
  const routing = { "E2b-Sandbox-Id": id, "X-Access-Token": envdAccessToken ?? "" };
  const post = (method, type, options) =>
    request(`/process.Process/${method}`, { method: "POST", headers: { ...routing, "Content-Type": type }, ...options });
  const view = h("pre", { tabIndex: -1 }), keys = h("textarea", { ariaLabel: "Terminal input", autocapitalize: "off", spellcheck: false });
  const status = h("p", { className: "dim" }, "Shift+Tab leaves the terminal.");
  pane.append(h("div", { className: "terminal" }, view, keys), status);
  let pid, unsent = "", isSending = false;
  const tell = (method, fields, options) =>
    post(method, "application/json", { body: JSON.stringify({ process: { pid }, ...fields }), ...options })
      .catch((error) => setText(status, error.message));

  /** One call at a time, so that keys stay in order. */
  async function type(text) {
    unsent += text;
    if (isSending || !pid) return;
    for (isSending = true; unsent; ) {
      const bytes = new TextEncoder().encode(unsent);
      unsent = "";
      await tell("SendInput", { input: { pty: btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join("")) } });
    }
    isSending = false;
  }

  const screen = new Screen(view, ROWS, (answer) => unsent.length < 100 && type(answer)), size = () => ({ size: { cols: screen.columns, rows: ROWS } });
  keys.onkeydown = (event) => {
    const text = event.isComposing ? undefined : sequence(event, screen);
    if (text === undefined) return;
    event.preventDefault();
    type(text);
  };
  keys.oninput = (event) => {
    if (event.isComposing) return;
    const text = keys.value.replaceAll("\x1b", "").replaceAll("\n", "\r");
    keys.value = "";
    type(event.inputType === "insertFromPaste" && screen.modes.has(2004) ? `\x1b[200~${text}\x1b[201~` : text);
  };
  keys.addEventListener("compositionend", keys.oninput);
  view.onclick = () => getSelection().isCollapsed && keys.focus();
  addEventListener("resize", () => screen.fit() && pid && tell("Update", { pty: size() }), { signal });
  const hangUp = () => pid && tell("SendSignal", { signal: "SIGNAL_SIGKILL" }, { keepalive: true });
  addEventListener("pagehide", hangUp, { signal });
  signal.addEventListener("abort", hangUp);
  keys.focus();

  async function show() {
    const body = frame({ process: SHELL, pty: size() }), decoder = new TextDecoder();
    for await (const { event, error } of messages(await post("Start", "application/connect+json", { body }))) {
      if (error) throw new Error(error.message);
      if (event?.start) (pid = event.start.pid), type("");
      if (signal.aborted) return hangUp();
      if (event?.data) screen.write(decoder.decode(Uint8Array.from(atob(event.data.pty), (it) => it.charCodeAt(0)), { stream: true }));
      if (event?.end) throw new Error(event.end.status);
    }
  }
  show().catch((error) => setText(status, `The shell has ended: ${error.message}. Choose Terminal for another.`)).finally(() => (pid = undefined));
}
