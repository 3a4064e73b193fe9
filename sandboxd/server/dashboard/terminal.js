// A shell on a PTY of the sandbox, through envd's protocol. It ends when its pane is left.

import { call, path, request } from "./api.js";
import { h, setText } from "./dom.js";

const MAX_FRAME_BYTES = 1 << 20;
/** A guest can ask the terminal questions without end, and never read the answers. */
const MAX_UNSENT_BYTES = 1 << 20;
const SHELL = { cmd: "/bin/sh", args: ["-c", 'exec "$(command -v bash || echo sh)" -l'], envs: { TERM: "xterm-256color", LANG: "C.UTF-8" } };

/** Text as UTF-8, with one character for each byte, which is what `btoa` takes. */
const toBinary = (text) => Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");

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
  // xterm.js is far larger than the rest of the page, so it is loaded at its first use.
  const [{ envdAccessToken }, { openScreen }] = await Promise.all([call("GET", path`/sandboxes/${id}`), import("./screen.js")]);
  if (signal.aborted) return;
  const routing = { "E2b-Sandbox-Id": id, "X-Access-Token": envdAccessToken ?? "" };
  const post = (method, type, options) =>
    request(`/process.Process/${method}`, { method: "POST", headers: { ...routing, "Content-Type": type }, ...options });
  const view = h("div"), status = h("p", { className: "dim" }, "Shift+Tab leaves the terminal.");
  pane.append(h("div", { className: "console" }, view), status);
  const { terminal, write } = openScreen(view, signal);
  let pid, unsent = "", isSending = false;
  const tell = (method, fields, options) =>
    post(method, "application/json", { body: JSON.stringify({ process: { pid }, ...fields }), ...options })
      .catch((error) => setText(status, error.message));

  /** One call at a time, so that keys stay in order. */
  async function send(binary) {
    if (unsent.length < MAX_UNSENT_BYTES) unsent += binary;
    if (isSending || !pid) return;
    for (isSending = true; unsent; ) {
      const pty = btoa(unsent);
      unsent = "";
      await tell("SendInput", { input: { pty } });
    }
    isSending = false;
  }

  const size = () => ({ size: { cols: terminal.cols, rows: terminal.rows } });
  const resize = () => pid && tell("Update", { pty: size() });
  terminal.onData((text) => send(toBinary(text)));
  terminal.onBinary(send);
  terminal.onResize(resize);
  const hangUp = () => pid && tell("SendSignal", { signal: "SIGNAL_SIGKILL" }, { keepalive: true });
  addEventListener("pagehide", hangUp, { signal });
  signal.addEventListener("abort", hangUp);
  terminal.focus();

  async function show() {
    const firstColumns = terminal.cols, body = frame({ process: SHELL, pty: size() });
    for await (const { event, error } of messages(await post("Start", "application/connect+json", { body }))) {
      if (error) throw new Error(error.message);
      if (event?.start) {
        pid = event.start.pid;
        if (terminal.cols !== firstColumns) resize();
        send("");
      }
      if (signal.aborted) return hangUp();
      if (event?.data) await write(Uint8Array.from(atob(event.data.pty), (it) => it.charCodeAt(0)));
      if (event?.end) throw new Error(event.end.status);
    }
  }
  show().catch((error) => setText(status, `The shell has ended: ${error.message}. Choose Terminal for another.`)).finally(() => (pid = undefined));
}
