// xterm.js, set up for a guest that may be hostile.

import "./inline-styles.js";
import { FitAddon } from "./addon-fit.js";
import { Terminal } from "./xterm.js";

const THEME = {
  background: "#10131a", foreground: "#dfe4ec", cursor: "#dfe4ec", cursorAccent: "#10131a",
  black: "#10131a", red: "#f07178", green: "#8fd18a", yellow: "#e6c36b",
  blue: "#6ea8fe", magenta: "#c792ea", cyan: "#6fd0dc", white: "#dfe4ec",
  brightBlack: "#6b7585", brightRed: "#ff9aa0", brightGreen: "#b0eaa8", brightYellow: "#ffe08f",
  brightBlue: "#9cc4ff", brightMagenta: "#e0b8ff", brightCyan: "#9ae9f2", brightWhite: "#ffffff",
};
/** The operating system commands for titles (0 to 2), links (8) and the clipboard (52). */
const IGNORED_COMMANDS = [0, 1, 2, 8, 52];
/** xterm.js carries out these control sequences in a loop, so a huge count would freeze the page. */
const COUNTED_SEQUENCES = "ILMSTZb";
const MAX_COUNT = 1000;
/** xterm.js lets the page run only between two writes. */
const WRITE_BYTES = 1024;
const MAX_PENDING_BYTES = 256 << 10;

/** Shift+Tab moves the focus, Ctrl+V pastes, and Ctrl+C copies if there is a selection. */
function isForBrowser({ key, ctrlKey, altKey, shiftKey }, terminal) {
  if (key === "Tab") return shiftKey;
  return ctrlKey && !altKey && (key === "v" || (key === "c" && terminal.hasSelection()));
}

/** Fills `view`, which must be in the page, with a terminal that lasts until `signal` aborts. */
export function openScreen(view, signal) {
  const fontFamily = getComputedStyle(view).getPropertyValue("--mono");
  // Without logLevel, a guest could fill the browser's console with parsing errors.
  const terminal = new Terminal({ theme: THEME, fontFamily, fontSize: 13, logLevel: "off" });
  for (const command of IGNORED_COMMANDS) terminal.parser.registerOscHandler(command, () => true);
  for (const final of COUNTED_SEQUENCES) terminal.parser.registerCsiHandler({ final }, ([count]) => count > MAX_COUNT);
  terminal.attachCustomKeyEventHandler((event) => {
    if (event.ctrlKey && !event.altKey && event.key === "/") {
      // As in other terminals. Editors use it to undo and to comment.
      if (event.type === "keydown") terminal.input("\x1f");
      event.preventDefault();
      return false;
    }
    if (!isForBrowser(event, terminal)) return true;
    // The next Ctrl+C must interrupt.
    if (event.type === "keydown" && event.key === "c") setTimeout(() => terminal.clearSelection());
    return false;
  });

  // An escape in pasted text could end a bracketed paste early, and the shell would run the rest.
  view.addEventListener("paste", (event) => {
    event.preventDefault();
    event.stopPropagation();
    terminal.paste(event.clipboardData.getData("text/plain").replaceAll("\x1b", ""));
  }, { capture: true });

  const addon = new FitAddon(), observer = new ResizeObserver(() => view.clientWidth && addon.fit());
  terminal.loadAddon(addon);
  terminal.open(view);
  addon.fit();
  observer.observe(view);
  signal.addEventListener("abort", () => {
    observer.disconnect();
    terminal.dispose();
  });

  let pendingBytes = 0;

  /** Waits while the terminal is far behind, so that a flood of output can't fill the memory. */
  async function write(bytes) {
    for (let at = 0; at < bytes.length && !signal.aborted; at += WRITE_BYTES) {
      const part = bytes.subarray(at, at + WRITE_BYTES);
      pendingBytes += part.length;
      const parsed = new Promise((done) => terminal.write(part, done)).then(() => (pendingBytes -= part.length));
      if (pendingBytes > MAX_PENDING_BYTES) await parsed;
    }
  }
  return { terminal, write };
}
