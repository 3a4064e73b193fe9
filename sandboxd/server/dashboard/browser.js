// A live picture of one of a sandbox's tabs, which a person can take over. It gets nothing but JPEGs.

import { call, path } from "./api.js";
import { h, repeat, setChildren, setText } from "./dom.js";
import { takeOverButton } from "./take-over.js";

const TABS_MILLIS = 1000;
const FRAME_MILLIS = 100;

/** Returns a CDP connection. Its `call` gives nothing if that fails. */
function connect(url, onEvent = () => {}) {
  const socket = new WebSocket(url), waiting = new Map();
  const opened = new Promise((done) => ["open", "close"].forEach((type) => socket.addEventListener(type, done)));
  let lastId = 0;
  socket.addEventListener("close", () => waiting.forEach((answer) => answer()));
  socket.onmessage = (event) => {
    const { id, result, ...rest } = JSON.parse(event.data);
    waiting.get(id)?.(result);
    if (!waiting.delete(id)) onEvent(rest);
  };
  const call = (method, params, sessionId) => opened.then(() => new Promise((answer) => {
    if (socket.readyState !== WebSocket.OPEN) return answer();
    waiting.set(++lastId, answer);
    socket.send(JSON.stringify({ id: lastId, method, params, sessionId }));
  }));
  return { socket, call, attach: async (targetId) => (await call("Target.attachToTarget", { targetId, flatten: true }))?.sessionId };
}

/** Carries out what a person does, in the tab that `shown()` describes. */
function remoteControl(cdpUrl, shown) {
  let connection, sessions;
  async function input(method, ...events) {
    const { targetId } = shown(), { call, attach } = connection;
    if (!sessions.has(targetId)) sessions.set(targetId, attach(targetId));
    const sessionId = await sessions.get(targetId);
    events.forEach((event) => call(`Input.${method}`, event, sessionId));
  }
  const mouse = (type, [x, y], button = "left") => ({ type, x, y, button, clickCount: 1 });
  return {
    size: () => shown().size,
    async take() {
      [connection, sessions] = [connect(cdpUrl), new Map()];
      if (!(await connection.call("Sandboxd.takeOver"))) throw new Error("The browser has disconnected.");
    },
    handBack: () => connection.socket.close(),
    click(x, y, number) {
      const button = ["left", "middle", "right"][number] ?? "none";
      input("dispatchMouseEvent", mouse("mousePressed", [x, y], button), mouse("mouseReleased", [x, y], button));
    },
    drag: (from, to) => input("dispatchMouseEvent", mouse("mousePressed", from), mouse("mouseMoved", to), mouse("mouseReleased", to)),
    scroll: (x, y, isDown) => input("dispatchMouseEvent", { type: "mouseWheel", x, y, deltaX: 0, deltaY: isDown ? 100 : -100 }),
    type: (text) => text.length === 1
      ? input("dispatchKeyEvent", { type: "keyDown", key: text, text }, { type: "keyUp", key: text })
      : input("insertText", { text }),
    press({ key, code, keyCode, altKey, ctrlKey, metaKey, shiftKey }) {
      const event = { key, code, windowsVirtualKeyCode: keyCode, modifiers: altKey + 2 * (ctrlKey || metaKey) + 8 * shiftKey };
      input("dispatchKeyEvent", { type: "keyDown", text: key === "Enter" ? "\r" : "", ...event }, { type: "keyUp", ...event });
    },
  };
}

export async function watchBrowser(id, pane, signal) {
  const status = h("p", { className: "dim" }, "Connecting…"), choice = h("select", { ariaLabel: "Tab", hidden: true });
  const picture = h("img", { className: "page", alt: "The agent's tab", hidden: true });
  pane.append(status, choice, picture);
  const { cdpUrl, watchUrl } = await call("POST", path`/sandboxd/v1/sandboxes/${id}/browser`).finally(() => setText(status, ""));
  if (signal.aborted) return;
  let watched = {}, pinned;
  const ended = new AbortController(), viewer = connect(watchUrl, ({ method, params, sessionId }) => {
    if (method !== "Page.screencastFrame" || sessionId !== watched.sessionId) return;
    watched.size = [params.metadata.deviceWidth, params.metadata.deviceHeight];
    Object.assign(picture, { src: `data:image/jpeg;base64,${params.data}`, hidden: false });
    setTimeout(() => viewer.call("Page.screencastFrameAck", { sessionId: params.sessionId }, sessionId), FRAME_MILLIS);
  });
  const toggle = takeOverButton(picture, remoteControl(cdpUrl, () => watched), ended.signal);
  choice.after(toggle);
  signal.onabort = () => viewer.socket.close();

  async function watch(targetId) {
    if (watched.sessionId) viewer.call("Target.detachFromTarget", { sessionId: watched.sessionId });
    const own = (watched = { targetId });
    picture.hidden = true;
    own.sessionId = await viewer.attach(targetId);
    if (own.sessionId) viewer.call("Page.startScreencast", { format: "jpeg", quality: 70, maxWidth: 1600 }, own.sessionId);
  }

  /** Until the viewer picks a tab, it follows the agent to whichever has last changed. */
  async function listTabs() {
    const tabs = (await viewer.call("Target.getTargets"))?.targetInfos.filter((it) => it.type === "page");
    if (!tabs) return;
    let newest = tabs.find((it) => it.targetId === watched.targetId) ?? tabs[0];
    setChildren(choice, tabs.map((tab) => {
      const option = [...choice.options].find((it) => it.value === tab.targetId) ?? h("option", { value: tab.targetId });
      if (option.title !== tab.url && tab.url !== "about:blank") newest = tab;
      option.title = tab.url;
      setText(option, `${tab.title} <${tab.url}>`.slice(0, 200));
      return option;
    }));
    choice.hidden = !tabs.length;
    setText(status, tabs.length ? "" : "It has no tab.");
    const wanted = tabs.some((it) => it.targetId === pinned) ? pinned : newest?.targetId;
    if (wanted && wanted !== watched.targetId) await watch((choice.value = wanted));
  }

  choice.onchange = () => watch((pinned = choice.value));
  viewer.socket.onopen = () => repeat(ended.signal, TABS_MILLIS, listTabs);
  viewer.socket.onclose = (event) => {
    ended.abort();
    toggle.remove();
    setText(status, `Disconnected${event.reason && `: ${event.reason}`}. Choose Browser to connect again.`);
  };
}
