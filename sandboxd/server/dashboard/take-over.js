// A button with which a person takes a browser or a desktop over from its agent, and then uses its picture.

import { button, setText } from "./dom.js";

const DRAG_PIXELS = 5;

/**
 * `remote` has `take()` and `handBack()`, and gets what the person does through `click(x, y, button)`, `drag(from, to)`,
 * `scroll(x, y, isDown)`, `type(text)` and `press(keyboardEvent)`. `remote.size()` is the size that positions refer to.
 */
export function takeOverButton(picture, remote, signal) {
  let isTaken = false, isAsked = false, pressedAt;
  const toggle = button("Take over", async () => {
    isAsked = !isTaken;
    await (isTaken ? remote.handBack() : remote.take());
    isTaken = !isTaken;
    setText(toggle, isTaken ? "Hand back" : "Take over");
    picture.classList.toggle("taken", isTaken);
    picture.tabIndex = isTaken ? 0 : -1;
    if (isTaken) picture.focus();
  });
  signal.addEventListener("abort", () => isAsked && remote.handBack());

  function position({ offsetX, offsetY }) {
    const [width, height] = remote.size(), scale = (at, shown, real) => Math.max(0, Math.min(real - 1, Math.round(at / shown * real)));
    return [scale(offsetX, picture.clientWidth, width), scale(offsetY, picture.clientHeight, height)];
  }

  const on = (target, type, handle) => target.addEventListener(type, (event) => {
    if (isTaken && (target === picture || document.activeElement === picture) && handle(event) !== false) event.preventDefault();
  }, { signal, passive: false });
  on(picture, "contextmenu", () => {});
  on(picture, "mousedown", (event) => (picture.focus(), (pressedAt = position(event))));
  on(picture, "mouseup", (event) => {
    const at = position(event), from = pressedAt ?? at;
    pressedAt = undefined;
    return Math.hypot(at[0] - from[0], at[1] - from[1]) > DRAG_PIXELS ? remote.drag(from, at) : remote.click(...at, event.button);
  });
  on(picture, "wheel", (event) => remote.scroll(...position(event), event.deltaY > 0));
  on(document, "paste", (event) => remote.type(event.clipboardData.getData("text/plain")));
  on(picture, "keydown", (event) => {
    const isShortcut = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
    // The person pastes their own clipboard, and Shift+Escape gives the keyboard back to this page.
    if (isShortcut && event.key === "v") return false;
    if (event.shiftKey && event.key === "Escape") return toggle.focus();
    return [...event.key].length === 1 && !isShortcut ? remote.type(event.key) : remote.press(event);
  });
  return toggle;
}
