// A live picture of a sandbox's desktop, which a person can take over. A program in the guest does the work.

import { call, path, request } from "./api.js";
import { h, repeat, setText } from "./dom.js";
import { frame, messages } from "./envd.js";
import { takeOverButton } from "./take-over.js";

const MAX_PICTURE_CHARS = 8 << 20;
const RETRY_MILLIS = 500;
/** A person who is silent for longer than 15 seconds has handed the desktop back. */
const KEEP_MILLIS = 5000;
const NOT_FOUND = 127;
/** X11's names for keys, where they are not the browser's. */
const KEYS = {
  Enter: "Return", Backspace: "BackSpace", PageUp: "Page_Up", PageDown: "Page_Down",
  ArrowUp: "Up", ArrowDown: "Down", ArrowLeft: "Left", ArrowRight: "Right", " ": "space",
};

export async function watchDesktop(id, pane, signal) {
  const { state, envdAccessToken } = await call("GET", path`/sandboxes/${id}`);
  const status = h("p", { className: "dim" }, "Connecting…"), picture = h("img", { className: "page", alt: "The desktop", hidden: true });
  pane.append(status);
  if (state !== "running") return setText(status, "The sandbox is paused.");

  /** Passes on each line of the output. What a person types stays out of the sandbox's events. */
  async function run(words, { text = "", onLine = () => {}, signal } = {}) {
    const process = { cmd: "/bin/sh", args: ["-c", 'exec sandboxd-computer "$@"', "sh", ...words.map(String)], envs: { COMPUTER_TEXT: text } };
    const headers = { "E2b-Sandbox-Id": id, "X-Access-Token": envdAccessToken ?? "", "Content-Type": "application/connect+json" };
    const body = frame({ process, stdin: false, hideEnvs: true });
    let rest = "", complaint = "";
    for await (const { event } of messages(await request("/process.Process/Start", { method: "POST", headers, body, signal }))) {
      const lines = (rest + atob(event?.data?.stdout ?? "")).split("\n");
      if ((rest = lines.pop()).length > MAX_PICTURE_CHARS) throw new Error("The picture is too large.");
      lines.forEach(onLine);
      complaint = (complaint + atob(event?.data?.stderr ?? "")).slice(0, 300);
      if (event?.end?.exitCode) throw new Error(event.end.exitCode === NOT_FOUND ? "It has no desktop. The template desktop has one." : complaint);
    }
  }

  // One at a time, so that keys stay in order. What is typed meanwhile goes together.
  let turn = Promise.resolve(), unsent = null, keeping;
  const act = (words, options) => {
    unsent = options?.isTyped ? options : null;
    return (turn = turn.then(() => {
      if (unsent === options) unsent = null;
      return run(["--person", ...words], options);
    }).catch((error) => setText(status, error.message)));
  };
  const toggle = takeOverButton(picture, {
    size: () => [picture.naturalWidth, picture.naturalHeight],
    take: () => ((keeping = setInterval(() => act(["keep"]), KEEP_MILLIS)), act(["keep"])),
    handBack: () => (clearInterval(keeping), act(["hand_back"])),
    click: (x, y, button) => act([["click", "middle_click", "right_click"][button] ?? "move", x, y]),
    drag: (from, to) => (act(["move", ...from]), act(["drag", ...to])),
    scroll: (x, y, isDown) => act(["scroll", x, y, isDown ? "down" : "up", 1]),
    type: (text) => (unsent ? (unsent.text += text) : act(["type"], { text, isTyped: true })),
    press({ key, ctrlKey, metaKey, altKey, shiftKey }) {
      if (!(key in KEYS) && !/^(\w|F\d+|Tab|Escape|Delete|Insert|Home|End)$/.test(key)) return;
      const held = [(ctrlKey || metaKey) && "ctrl", altKey && "alt", shiftKey && "shift"];
      act(["key"], { text: [...held, KEYS[key] ?? key].filter(Boolean).join("+") });
    },
  }, signal);

  function show(jpeg) {
    if (picture.hidden) pane.append(toggle, picture);
    Object.assign(picture, { src: `data:image/jpeg;base64,${jpeg}`, hidden: false });
    setText(status, "");
  }
  const failed = new AbortController();
  repeat(AbortSignal.any([signal, failed.signal]), RETRY_MILLIS, () => run(["watch"], { onLine: show, signal }).catch((error) => {
    failed.abort();
    setText(status, `${error.message} Choose Desktop to try again.`);
  }));
}
