// xterm.js writes <style> elements and style attributes, which the content security policy refuses.
// This module sends both through the CSS object model, which only a script can reach, so the policy
// needs no 'unsafe-inline'.

/** Stands in for a <style>: its text applies to the page while it is in the page. */
class AdoptedStyle extends HTMLElement {
  #sheet = new CSSStyleSheet();

  set textContent(rules) {
    this.#sheet.replaceSync(rules);
  }

  connectedCallback() {
    document.adoptedStyleSheets = [...document.adoptedStyleSheets, this.#sheet];
  }

  disconnectedCallback() {
    document.adoptedStyleSheets = document.adoptedStyleSheets.filter((sheet) => sheet !== this.#sheet);
  }
}
customElements.define("adopted-style", AdoptedStyle);

const createElement = document.createElement.bind(document);
document.createElement = (tag, options) => createElement(tag === "style" ? "adopted-style" : tag, options);

// A span of text gets its 24-bit colours this way.
HTMLSpanElement.prototype.setAttribute = function (name, value) {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
};
