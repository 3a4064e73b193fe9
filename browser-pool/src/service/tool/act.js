function ({ action, element, text, submit }) {
  // Clicks this element or types into it. It returns what went wrong, if anything.
  if (!this.isConnected) return `the page has no element ${element}; \`read\` it for current numbers`;
  if (this.matches(":disabled")) return `element ${element} is disabled`;
  this.scrollIntoView({ block: "center" });
  this.focus();
  const bubbling = { bubbles: true, cancelable: true, composed: true }, page = this.ownerDocument;
  const changed = (node, types) => types.forEach((type) => node.dispatchEvent(new Event(type, bubbling)));
  if (action === "click") {
    if (this.localName === "option") {
      this.selected = !(this.closest("select")?.multiple && this.selected);
      changed(this.closest("select") ?? this, ["input", "change"]);
    }
    const box = this.getBoundingClientRect(), at = { clientX: box.x + box.width / 2, clientY: box.y + box.height / 2 };
    for (const name of ["pointerdown", "mousedown", "pointerup", "mouseup", "click"]) {
      this.dispatchEvent(new PointerEvent(name, { ...bubbling, ...at, pointerType: "mouse", isPrimary: true }));
    }
    return;
  }
  if (this.options) {
    const option = [...this.options].find((it) => it.text === text || it.value === text);
    if (!option) return `element ${element} has no such option`;
    option.selected = true;
    changed(this, ["input"]);
  } else {
    if (!this.matches(":read-write, input[type=range], input[type=color]")) return `element ${element} takes no text`;
    page.execCommand("selectAll");
    if (!page.execCommand("insertText", false, text)) {
      this.value = text;
      changed(this, ["input"]);
    }
  }
  changed(this, ["change"]);
  const enter = () => new KeyboardEvent("keydown", { ...bubbling, key: "Enter", keyCode: 13 });
  if (submit && this.dispatchEvent(enter())) this.form?.requestSubmit();
}
