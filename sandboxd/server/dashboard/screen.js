// The part of xterm's language that shells, pagers and editors use, drawn as text nodes.
// Titles, links, clipboard requests and the mouse are ignored.

import { h } from "./dom.js";

const SCROLLBACK = 1000;
const MAX_SEQUENCE = 4096;
/** A control sequence, a string, another escape, or one character. */
const TOKEN = /\x1b\[([<=>?]?)([\d;:]*)([ -/]*)([@-~])|\x1b[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b(?![[\]PX^_])([ -/]*[0-~])|([^\x1b])/uy;
const UNFINISHED = /\x1b(?:\[[ -?]*|[\]PX^_][^\x07\x1b]*\x1b?|[ -/]*)$/uy;
const WIDE = /[\p{Emoji_Presentation}\p{sc=Han}\u1100-\u115f\u3000-\u30ff\uac00-\ud7a3\uff01-\uff60]/u;
const JOINING = /[\p{Mn}\p{Me}\p{Cf}]/u;
const PALETTE = ("10131a f07178 8fd18a e6c36b 6ea8fe c792ea 6fd0dc dfe4ec " +
  "6b7585 ff9aa0 b0eaa8 ffe08f 9cc4ff e0b8ff 9ae9f2 ffffff").split(" ").map((hex) => `#${hex}`);
const BLANK = { text: " ", pen: {} };

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function colour(index) {
  if (index < 16) return PALETTE[index];
  const cube = (divisor) => [0, 95, 135, 175, 215, 255][Math.floor((index - 16) / divisor) % 6];
  return `rgb(${index < 232 ? [36, 6, 1].map(cube) : Array(3).fill(index * 10 - 2312)})`;
}

/** The pen after an SGR sequence. */
function restyle(pen, codes) {
  pen = { ...pen };
  while (codes.length) {
    const code = codes.shift(), side = Math.floor(code / 10) % 2 ? "color" : "background", tens = code - (code % 10);
    const flag = { 1: "bold", 3: "italic", 4: "underline", 7: "inverse" }[code === 22 ? 1 : code % 20];
    if (code === 0) pen = {};
    else if (code < 30) flag && (pen[flag] = code < 20);
    else if (code === 38 || code === 48) pen[side] = codes.shift() === 5 ? colour(codes.shift()) : `rgb(${codes.splice(0, 3)})`;
    else if (code === 39 || code === 49) delete pen[side];
    else if ([30, 40, 90, 100].includes(tens)) pen[side] = colour((code % 10) + (code >= 90 ? 8 : 0));
  }
  return pen;
}

function drawLine(line, cursor) {
  const row = h("div");
  let span, last;
  for (let x = 0; x < Math.max(line.length, cursor + 1); x++) {
    const { text, pen, isWide } = line[x] ?? BLANK, className = x === cursor ? "cursor" : isWide ? "wide" : "";
    if (pen !== last || className || span.className) {
      const [color, background] = pen.inverse ? [pen.background ?? PALETTE[0], pen.color ?? PALETTE[7]] : [pen.color, pen.background];
      row.append((span = h("span", { className }, "")));
      Object.assign(span.style, {
        color, background,
        fontWeight: pen.bold && "bold", fontStyle: pen.italic && "italic", textDecoration: pen.underline && "underline",
      });
    }
    span.firstChild.appendData(text);
    last = pen;
  }
  return row;
}

export class Screen {
  /** `reply` takes the answers to a program's questions. */
  constructor(view, rows, reply) {
    Object.assign(this, { view, rows, reply, pending: "", scrolledOut: [], drawn: [] });
    this.reset();
    this.fit();
  }

  reset() {
    Object.assign(this, { x: 0, y: 0, top: 0, bottom: this.rows - 1, pen: {}, saved: {}, main: null });
    this.lines = this.blankLines(this.rows);
    /** DEC's private modes that are set. */
    this.modes = new Set([7, 25]);
  }

  blankLines(count) {
    return Array.from({ length: count }, () => []);
  }

  /** Says whether the number of columns has changed. */
  fit() {
    const probe = this.view.appendChild(h("span", {}, "0".repeat(100))), before = this.columns;
    if (probe.offsetWidth) this.columns = Math.floor((this.view.clientWidth * 100) / probe.offsetWidth);
    this.columns = clamp(this.columns ?? 80, 20, 400);
    probe.remove();
    return this.columns !== before;
  }

  write(text) {
    text = this.pending + text;
    this.pending = "";
    for (let at = 0; at < text.length; ) {
      TOKEN.lastIndex = UNFINISHED.lastIndex = at;
      const token = TOKEN.exec(text);
      if (!token && text.length - at < MAX_SEQUENCE && UNFINISHED.test(text)) {
        this.pending = text.slice(at);
        break;
      }
      at += token?.[0].length ?? 1;
      const [, prefix, numbers, middle, final, escape, character] = token ?? [];
      if (character) this.put(character);
      else if (escape) this.escape(escape);
      else if (final && !middle) this.control(prefix + final, numbers.split(/[;:]+/).map(Number));
    }
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  put(text) {
    if (text === "\r") this.x = 0;
    else if ("\n\v\f".includes(text)) this.down();
    else if (text === "\b") this.move(Math.min(this.x, this.columns - 1) - 1, this.y);
    else if (text === "\t") this.move((this.x | 7) + 1, this.y);
    else if (JOINING.test(text)) {
      const line = this.lines[this.y], cell = line[this.x - 1];
      if (cell?.text.length < 8) line[this.x - 1] = { ...cell, text: cell.text + text };
    } else if (!/\p{Cc}/u.test(text)) {
      const isWide = WIDE.test(text);
      if (this.x + isWide >= this.columns) {
        this.x = this.modes.has(7) ? 0 : this.columns - 1 - isWide;
        if (this.modes.has(7)) this.down();
      }
      this.lines[this.y][this.x++] = { text, isWide, pen: this.pen };
      if (isWide) this.lines[this.y][this.x++] = { text: "", pen: this.pen };
      this.lastText = text;
    }
  }

  move(x, y) {
    [this.x, this.y] = [clamp(x, 0, this.columns - 1), clamp(y, 0, this.rows - 1)];
  }

  down() {
    if (this.y !== this.bottom) return void (this.y = Math.min(this.y + 1, this.rows - 1));
    if (!this.main && !this.top && this.scrolledOut.push(this.lines[0]) > SCROLLBACK) this.scrolledOut.shift();
    this.scroll(this.top, 1);
  }

  /** Moves the lines from `first` to the region's end up, or for a negative count down. */
  scroll(first, count) {
    if (first < this.top || first > this.bottom) return;
    const region = this.lines.slice(first, this.bottom + 1), fresh = this.blankLines(Math.min(Math.abs(count), region.length));
    const moved = count > 0 ? [...region.slice(fresh.length), ...fresh] : [...fresh, ...region.slice(0, -fresh.length)];
    this.lines.splice(first, region.length, ...moved);
  }

  erase(y, from, to) {
    const blank = { text: " ", pen: { background: this.pen.background } }, line = this.lines[y];
    if (to >= this.columns && !this.pen.background) line.length = Math.min(line.length, from);
    else for (let x = from; x < Math.min(to, this.columns); x++) line[x] = blank;
  }

  escape(name) {
    if (name === "7") this.saved = { x: this.x, y: this.y, pen: this.pen };
    else if (name === "8") Object.assign(this, this.saved);
    else if (name === "M") this.y === this.top ? this.scroll(this.top, -1) : this.move(this.x, this.y - 1);
    else if (name === "D") this.down();
    else if (name === "E") (this.x = 0), this.down();
    else if (name === "c") this.reset();
  }

  setMode(mode, isOn) {
    if ([1, 7, 25, 2004].includes(mode)) this.modes[isOn ? "add" : "delete"](mode);
    if (![47, 1047, 1049].includes(mode) || isOn === Boolean(this.main)) return;
    if (isOn) [this.main, this.lines] = [{ lines: this.lines, x: this.x, y: this.y }, this.blankLines(this.rows)];
    else Object.assign(this, this.main, { main: null });
  }

  control(name, numbers) {
    const [first, second] = numbers, count = clamp(first, 1, 500), { x, y, columns, rows } = this, line = this.lines[y];
    switch (name) {
      case "A": return this.move(x, y - count);
      case "B": return this.move(x, y + count);
      case "C": return this.move(x + count, y);
      case "D": return this.move(Math.min(x, columns - 1) - count, y);
      case "E": return this.move(0, y + count);
      case "F": return this.move(0, y - count);
      case "G": return this.move(count - 1, y);
      case "d": return this.move(x, count - 1);
      case "H": case "f": return this.move((second || 1) - 1, count - 1);
      case "J":
        if (first > 2) return;
        for (let row = 0; row < rows; row++) if (first === 2 || (first ? row < y : row > y)) this.erase(row, 0, columns);
      // It also erases in the cursor's line.
      case "K": return this.erase(y, first ? 0 : x, first === 1 ? x + 1 : columns);
      case "X": return this.erase(y, x, x + count);
      case "P": return line.splice(x, count);
      case "@": return (line.splice(x, 0, ...Array(count)), line.splice(columns));
      case "L": return this.scroll(y, -count);
      case "M": return this.scroll(y, count);
      case "S": return this.scroll(this.top, count);
      case "T": return this.scroll(this.top, -count);
      case "b": return Array.from({ length: count }, () => this.put(this.lastText ?? " "));
      case "m": return (this.pen = restyle(this.pen, numbers));
      case "r":
        this.bottom = clamp(second || rows, 1, rows) - 1;
        this.top = Math.min(count - 1, this.bottom);
        return this.move(0, 0);
      case "s": return this.escape("7");
      case "u": return this.escape("8");
      case "n": return first === 6 && this.reply(`\x1b[${y + 1};${x + 1}R`);
      case "c": return this.reply("\x1b[?1;2c");
      case "?h": case "?l": return numbers.forEach((mode) => this.setMode(mode, name === "?h"));
    }
  }

  draw() {
    const { view } = this, isAtEnd = view.scrollTop + view.clientHeight >= view.scrollHeight - 4;
    const cursor = (y) => (y === this.y && this.modes.has(25) ? Math.min(this.x, this.columns - 1) : -1);
    for (const row of this.drawn) row.remove();
    this.drawn = this.lines.map((line, y) => drawLine(line, cursor(y)));
    view.append(...this.scrolledOut.splice(0).map((line) => drawLine(line, -1)), ...this.drawn);
    while (view.childElementCount > SCROLLBACK + this.rows) view.firstChild.remove();
    if (isAtEnd) view.scrollTop = view.scrollHeight;
    this.frame = null;
  }
}
