// Reads and restores what a tab has beyond its URL. It runs in an isolated world, so the page's own
// scripts can't change what it calls.
({
  /** Yields each field with a name that it is likely to have again after a reload. */
  *fields() {
    const counts = new Map(), roots = [document];
    for (const root of roots) {
      for (const node of root.querySelectorAll("*")) {
        if (node.shadowRoot) roots.push(node.shadowRoot);
        if (!node.matches("input, textarea, select") || ["password", "file", "hidden"].includes(node.type)) continue;
        // In a list that has changed, the same position would tick another row's box.
        const isBox = ["checkbox", "radio"].includes(node.type);
        if (isBox && !node.name && !node.id) continue;
        const name = `${node.type} ${node.name || node.id} ${isBox ? node.value : ""}`;
        counts.set(name, (counts.get(name) ?? 0) + 1);
        yield [`${name} ${counts.get(name)}`, node];
      }
    }
  },

  valueOf(node) {
    if (node.options) return [...node.selectedOptions].map((option) => option.value);
    return ["checkbox", "radio"].includes(node.type) ? node.checked : node.value;
  },

  read() {
    const isEdited = (node) => node.options ? true
      : typeof this.valueOf(node) === "boolean" ? node.checked !== node.defaultChecked : node.value !== node.defaultValue;
    const fields = [...this.fields()].filter(([, node]) => isEdited(node)).map(([name, node]) => [name, this.valueOf(node)]);
    let storage = [];
    try {
      storage = Array.from({ length: sessionStorage.length }, (_, index) => sessionStorage.key(index))
        .map((key) => [key, sessionStorage.getItem(key)]);
    } catch {
      // A page with an opaque origin has no storage.
    }
    const isPlain = !fields.length && !storage.length && !scrollX && !scrollY;
    return isPlain ? "" : JSON.stringify({ url: location.href, origin: location.origin, storage, fields, scroll: [scrollX, scrollY] });
  },

  /** It runs before the page's scripts. A redirect may have led to another site. */
  restoreStorage({ origin, storage }) {
    if (window === top && location.origin === origin) storage.forEach((pair) => sessionStorage.setItem(...pair));
  },

  /** Scripts may build a page after it has loaded, so this goes on trying for a while. */
  async restoreView({ url, fields, scroll }) {
    if (document.readyState !== "complete") await new Promise((done) => addEventListener("load", done));
    const left = new Map(fields), page = (text) => text.split("#")[0];
    for (let round = 0; round < 20 && page(location.href) === page(url); round++) {
      for (const [name, node] of this.fields()) {
        const value = left.get(name);
        if (!left.delete(name) || JSON.stringify(value) === JSON.stringify(this.valueOf(node))) continue;
        if (node.options) for (const option of node.options) option.selected = value.includes(option.value);
        else node[typeof value === "boolean" ? "checked" : "value"] = value;
        // Pages submit forms on `change`, which each fork would repeat.
        if (typeof value === "string") node.dispatchEvent(new Event("input", { bubbles: true }));
      }
      scrollTo({ left: scroll[0], top: scroll[1], behavior: "instant" });
      if (!left.size && Math.abs(scrollY - scroll[1]) < 1) break;
      await new Promise((wake) => setTimeout(wake, 100));
    }
  },
})
