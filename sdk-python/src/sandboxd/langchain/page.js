// The browser tool's work inside a page, for the toolkit and for `sandboxd mcp`.
// It returns a listing for `read`, and otherwise what went wrong, if anything.
async ({ action, element, text, submit, part }) => {
  const LISTED = Symbol.for("sandboxd.elements");
  const CONTROLS = `a[href], button, input:not([type=hidden]), select, textarea, summary, [onclick],
    [contenteditable=true], [role=button], [role=link], [role=tab], [role=menuitem], [role=checkbox]`;
  const TEXT_PER_PART = 8000, ELEMENTS_PER_PART = 60;
  const sleep = (millis) => new Promise((wake) => setTimeout(wake, millis));
  const short = (words, length) => `${words ?? ""}`.replace(/\s+/g, " ").trim().slice(0, length);

  async function settle() {
    let changes = 1;
    const watcher = new MutationObserver(() => changes++);
    watcher.observe(document, { childList: true, characterData: true, subtree: true });
    for (let round = 0; round < (document.readyState === "complete" ? 10 : 50); round++) {
      if (!changes && document.readyState === "complete") break;
      changes = 0;
      await sleep(300);
    }
    watcher.disconnect();
  }

  function describe(node, index) {
    const kind = node.localName === "a" ? "link" : node.type ?? node.role ?? node.localName;
    const name = node.ariaLabel || node.labels?.[0]?.innerText || node.placeholder ||
      (!node.options && node.innerText) || node.title || node.name;
    const state = node.options ? `${node.value} of ${[...node.options].map((it) => it.text).join(", ")}`
      : ["checkbox", "radio"].includes(kind) ? (node.checked ? "checked" : "unchecked")
      : kind === "password" ? "" : node.getAttribute("href") ?? node.value;
    return `[${index + 1}] ${kind} "${short(name, 50)}" ${short(state, 60)}`.trimEnd();
  }

  if (action === "read") {
    await settle();
    const nodes = [...document.querySelectorAll(CONTROLS)].filter((node) => node.checkVisibility());
    window[LISTED] = nodes;
    const words = (document.body?.innerText ?? "").replace(/\n{3,}/g, "\n\n");
    const parts = Math.ceil(Math.max(words.length / TEXT_PER_PART, nodes.length / ELEMENTS_PER_PART));
    const cut = (all, size) => all.slice((part - 1) * size, part * size);
    return [
      `${short(document.title, 200)} <${short(location.href, 500)}>`,
      cut(words, TEXT_PER_PART),
      cut(nodes.map(describe), ELEMENTS_PER_PART).join("\n"),
      parts > 1 && `[This is part ${part} of ${parts}; \`read\` takes \`part\`.]`,
    ].filter(Boolean).join("\n\n").toWellFormed();
  }
  if (action === "back") return history.back();

  const node = window[LISTED]?.[element - 1];
  if (!node?.isConnected) return `the page has no element ${element}; \`read\` it for current numbers`;
  if (node.disabled) return `element ${element} is disabled`;
  // The tool has one tab.
  (node.form ?? node.closest("a"))?.setAttribute("target", "_self");
  node.scrollIntoView({ block: "center" });
  node.focus();
  const bubbling = { bubbles: true, cancelable: true };
  if (action === "click") {
    for (const name of ["pointerdown", "mousedown", "pointerup", "mouseup", "click"]) {
      node.dispatchEvent(new PointerEvent(name, bubbling));
    }
    return;
  }
  if (node.options) {
    const option = [...node.options].find((it) => it.text === text || it.value === text);
    if (!option) return `element ${element} has no such option`;
    option.selected = true;
    node.dispatchEvent(new Event("input", bubbling));
  } else {
    document.execCommand("selectAll");
    if (!document.execCommand("insertText", false, text)) {
      if (!node.matches("input:read-write")) return `element ${element} takes no text`;
      node.value = text;
    }
  }
  node.dispatchEvent(new Event("change", bubbling));
  const enter = () => new KeyboardEvent("keydown", { ...bubbling, key: "Enter", keyCode: 13 });
  if (submit && node.dispatchEvent(enter())) node.form?.requestSubmit();
}
