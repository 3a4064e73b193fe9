// Builds and formats what is shown. A string always becomes a text node.

import { notify } from "./notice.js";

export const byId = (id) => document.getElementById(id);

export function h(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Leaves an unchanged text alone, so that a selection in it lasts. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Leaves nodes where they are if it can, so that the focus stays. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const old of [...parent.children]) if (!wanted.has(old)) old.remove();
  nodes.forEach((node, index) => {
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
}

/** It takes no second click while its work lasts, but keeps the focus. */
export function button(label, work, properties = {}) {
  const node = h("button", properties, label);
  node.onclick = async () => {
    if (node.ariaDisabled === "true") return;
    node.ariaDisabled = "true";
    notify(null);
    try {
      await work();
    } catch (error) {
      notify(error);
    }
    node.ariaDisabled = "false";
  };
  return node;
}

export const sleep = (millis) => new Promise((wake) => setTimeout(wake, millis));

/** Does `work` again and again, while the page is seen and until `signal` aborts. */
export async function repeat(signal, millis, work) {
  while (!signal.aborted) {
    if (!document.hidden) await work();
    await sleep(millis);
  }
}

export function bytes(count) {
  return count >= 2 ** 30 ? `${(count / 2 ** 30).toFixed(1)} GiB` : `${(count / 2 ** 20).toFixed(1)} MiB`;
}

export const clock = (time) => new Date(time).toLocaleTimeString();

export function when(time) {
  const date = new Date(time);
  return date.toDateString() === new Date().toDateString() ? clock(date) : date.toLocaleString();
}

export const labelsOf = ({ metadata }) => Object.entries(metadata).map((pair) => pair.join("="));

/** `action` names the button that says yes. */
export function isConfirmed(question, action) {
  const dialog = byId("confirm");
  dialog.querySelector("p").textContent = question;
  dialog.querySelector(".danger").textContent = action;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((answer) => (dialog.onclose = () => answer(dialog.returnValue === "yes")));
}
