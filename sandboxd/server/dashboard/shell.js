// A shell on a PTY of a sandbox, through envd's protocol. It outlasts its connection: output goes on
// from the byte at which it stopped, and each input has a number, so that it can be sent again.

import { call, inOurWords, path, request } from "./api.js";
import { sleep } from "./dom.js";
import { frame, messages } from "./envd.js";

/** A guest can ask the terminal questions without end, and never read the answers. */
const MAX_UNSENT_BYTES = 1 << 20;
const SHELL = { cmd: "/bin/sh", args: ["-c", 'exec "$(command -v bash || echo sh)" -l'], envs: { TERM: "xterm-256color", LANG: "C.UTF-8" } };
const RETRY_MILLIS = 500;
/** A stream that misses two of the guest's keepalives counts as broken. */
const KEEPALIVE_SECONDS = 20;
/** The sandbox's timeout is kept this far off. A tab in the background gets a timer once a minute. */
const [LEASE_SECONDS, RENEWAL_MILLIS] = [300, 60_000];

export class Shell {
  #tag = crypto.getRandomValues(new Uint32Array(4)).join("-");
  #offset = 0;
  #hasStarted = false;
  #unsent = "";
  /** The input that was last sent, until the guest has confirmed it. */
  #unconfirmed = null;
  #inputs = 0;
  #isSending = false;
  /** While the stream is up, this breaks it. */
  #connection = null;
  #attempt = new AbortController();
  #token = "";
  #renewal = setInterval(() => this.#renew(), RENEWAL_MILLIS);
  #isRunning = false;
  #isWatched = true;
  hasEnded = false;

  /** `screen` has `write(bytes)`, `size()` and `say(text)`, which shows the connection's state. */
  constructor(id, screen) {
    Object.assign(this, { id, screen });
    this.#keepConnected();
  }

  /** A browser has few connections for one host, so a shell that nobody looks at holds none. */
  watch(isWatched) {
    this.#isWatched = isWatched;
    if (!isWatched) this.#attempt.abort();
  }

  /** `binary` has one character for each byte. */
  type(binary) {
    if (this.#unsent.length < MAX_UNSENT_BYTES) this.#unsent += binary;
    this.#flush();
  }

  resize() {
    if (this.#connection) this.#tell("Update", { pty: this.screen.size() }).catch(() => {});
  }

  /** A paused sandbox is left alone, since the signal might resume it. */
  hangUp() {
    if (this.#isRunning && !this.hasEnded) this.#tell("SendSignal", { signal: "SIGNAL_SIGKILL" }, { keepalive: true }).catch(() => {});
    this.#end("it was closed");
  }

  #end(why) {
    this.hasEnded = true;
    clearInterval(this.#renewal);
    this.#attempt.abort();
    this.screen.say(`The shell has ended: ${why}. Choose Terminal for another.`);
  }

  #renew() {
    if (this.#isRunning) call("POST", path`/sandboxes/${this.id}/refreshes`, { duration: LEASE_SECONDS }).catch(() => {});
  }

  #post(method, type, options) {
    const headers = { "E2b-Sandbox-Id": this.id, "X-Access-Token": this.#token, "Content-Type": type, "Keepalive-Ping-Interval": KEEPALIVE_SECONDS };
    return request(`/process.Process/${method}`, { method: "POST", headers, ...options });
  }

  #tell(method, fields, options) {
    return this.#post(method, "application/json", { body: JSON.stringify({ process: { tag: this.#tag }, ...fields }), ...options });
  }

  /** One call at a time, so that keys stay in order. */
  async #flush() {
    if (this.#isSending) return;
    this.#isSending = true;
    for (let connection; (connection = this.#connection) && (this.#unconfirmed || this.#unsent); ) {
      if (!this.#unconfirmed) [this.#unconfirmed, this.#unsent] = [{ id: ++this.#inputs, input: { pty: btoa(this.#unsent) } }, ""];
      try {
        await this.#tell("SendInput", this.#unconfirmed, { signal: connection.signal });
        this.#unconfirmed = null;
      } catch (error) {
        // The shell is exiting, and its stream will say so.
        if ([400, 404].includes(error.status)) this.#unconfirmed = null;
        else if (this.#connection === connection) (connection.abort(), (this.#connection = null));
      }
    }
    this.#isSending = false;
  }

  async #keepConnected() {
    for (; !this.hasEnded; await sleep(RETRY_MILLIS)) {
      if (!this.#isWatched) continue;
      try {
        const { state, envdAccessToken } = await call("GET", path`/sandboxes/${this.id}`);
        [this.#isRunning, this.#token] = [state === "running", envdAccessToken ?? ""];
        if (this.hasEnded || !this.#isWatched) continue;
        if (this.#isRunning) await this.#follow();
        else this.screen.say("The sandbox is paused. The shell goes on when you choose Resume, with all that you type.");
      } catch (error) {
        if (this.hasEnded) return;
        if (error.status === 404 || error.isFinal) this.#end(error.message);
        else if (this.#isWatched) this.screen.say("Connecting again… What you type is kept.");
      }
    }
  }

  /** Returns or throws when the stream ends. */
  async #follow() {
    const attempt = (this.#attempt = new AbortController());
    const open = (method, message) => this.#post(method, "application/connect+json", { body: frame(message), signal: attempt.signal });
    try {
      // A start whose answer was lost may have worked, so the shell is looked for first.
      if (await this.#read(await open("Connect", { process: { tag: this.#tag }, offset: this.#offset }), attempt)) return;
      if (this.#hasStarted) return this.#end("the sandbox no longer has it");
      await this.#read(await open("Start", { process: SHELL, tag: this.#tag, pty: this.screen.size() }), attempt);
    } finally {
      this.#connection = null;
      attempt.abort();
    }
  }

  /** Returns false if the guest has no such shell. */
  async #read(reply, attempt) {
    let watchdog;
    try {
      for await (const { event, error } of messages(reply)) {
        clearTimeout(watchdog);
        if (error?.code === "not_found") return false;
        if (error) throw Object.assign(new Error(inOurWords(String(error.message))), { isFinal: error.code !== "unavailable" });
        if (event?.start) this.#connected(event.start, attempt);
        if (event?.data) {
          const bytes = Uint8Array.from(atob(event.data.pty), (it) => it.charCodeAt(0));
          this.#offset += bytes.length;
          await this.screen.write(bytes);
        }
        if (event?.end) this.#end(event.end.status);
        watchdog = setTimeout(() => attempt.abort(), 2500 * KEEPALIVE_SECONDS);
      }
      return true;
    } finally {
      clearTimeout(watchdog);
    }
  }

  #connected({ offset = this.#offset }, attempt) {
    this.screen.say(offset > this.#offset ? "Some output was too old to be shown." : "");
    [this.#offset, this.#hasStarted, this.#connection] = [Number(offset), true, attempt];
    this.resize();
    this.#renew();
    this.#flush();
  }
}
