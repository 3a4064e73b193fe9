// A live picture of one of a sandbox's tabs. It only watches, and gets nothing but JPEGs.

import { call, path } from "./api.js";
import { h, repeat, setChildren, setText } from "./dom.js";

const TABS_MILLIS = 1000;
const FRAME_MILLIS = 100;

export async function watchBrowser(id, pane, signal) {
  const status = h("p", { className: "dim" }, "Connecting…"), choice = h("select", { ariaLabel: "Tab", hidden: true });
  const picture = h("img", { className: "page", alt: "The agent's tab", hidden: true });
  pane.append(status, choice, picture);
  const { cdpUrl } = await call("POST", path`/sandboxd/v1/sandboxes/${id}/browser`).finally(() => setText(status, ""));
  if (signal.aborted) return;
  const socket = new WebSocket(cdpUrl), waiting = new Map(), ended = new AbortController();
  let lastId = 0, watched = {}, pinned;
  signal.onabort = () => socket.close();

  /** A call that fails gives nothing. */
  const send = (method, params, sessionId) => new Promise((answer) => {
    waiting.set(++lastId, answer);
    socket.send(JSON.stringify({ id: lastId, method, params, sessionId }));
  });

  async function watch(targetId) {
    if (watched.sessionId) send("Target.detachFromTarget", { sessionId: watched.sessionId });
    const own = (watched = { targetId });
    picture.hidden = true;
    own.sessionId = (await send("Target.attachToTarget", { targetId, flatten: true }))?.sessionId;
    if (own.sessionId) send("Page.startScreencast", { format: "jpeg", quality: 70, maxWidth: 1600 }, own.sessionId);
  }

  /** Until the viewer picks a tab, it follows the agent to whichever has last changed. */
  async function listTabs() {
    const tabs = ((await send("Target.getTargets"))?.targetInfos ?? []).filter((it) => it.type === "page");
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
  socket.onopen = () => repeat(ended.signal, TABS_MILLIS, listTabs);
  socket.onclose = (event) => {
    ended.abort();
    setText(status, `Disconnected${event.reason && `: ${event.reason}`}. Choose Browser to connect again.`);
  };
  socket.onmessage = (event) => {
    const { id, result, method, params, sessionId } = JSON.parse(event.data);
    waiting.get(id)?.(result);
    waiting.delete(id);
    if (method === "Page.screencastFrame" && sessionId === watched.sessionId) {
      Object.assign(picture, { src: `data:image/jpeg;base64,${params.data}`, hidden: false });
      setTimeout(() => send("Page.screencastFrameAck", { sessionId: params.sessionId }, sessionId), FRAME_MILLIS);
    }
  };
}
