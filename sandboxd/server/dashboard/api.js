// Calls to the daemon. The key is a header, never a cookie, so no other page can act with it.

const KEY = "sandboxd.key";
const REFUSAL = "sandboxd.refusal";

export const hasKey = () => Boolean(sessionStorage.getItem(KEY));
const setKey = (key) => sessionStorage.setItem(KEY, key.trim());

/** Only a new page has nothing left of the last team's: no shell, browser, log or pending call. */
export function signOut(refusal = "") {
  setKey("");
  sessionStorage.setItem(REFUSAL, refusal);
  document.body.hidden = true;
  location.reload();
}

/** Why the last key was dropped, if the daemon refused it. */
export function takeRefusal() {
  const refusal = sessionStorage.getItem(REFUSAL);
  sessionStorage.removeItem(REFUSAL);
  return refusal;
}

/** A template tag whose values stay one segment each. */
export const path = (texts, ...values) => String.raw({ raw: texts }, ...values.map(encodeURIComponent));

/** The API speaks of its calls, and this page has buttons. */
export const inOurWords = (message) => message
  .replace(" was not found: it is paused", " is paused")
  .replace(/\bconnect resumes it\b/, "Resume lets it go on")
  .replace(/\bconnect (boots|says)\b/, "Resume $1")
  .replace("connect to it first", "choose Resume first");

/** A guest answers some of these, and must not lead them elsewhere. */
export async function request(url, options) {
  const reply = await fetch(url, { redirect: "error", cache: "no-store", ...options }).catch((error) => {
    if (error.name === "AbortError") throw error;
    throw Object.assign(new Error("The daemon does not answer; check that it is running."), { isUnreachable: true });
  });
  if (reply.ok) return reply;
  // A guest's answer may be endless.
  const isSmall = Number(reply.headers.get("Content-Length") ?? Infinity) < 1 << 20 && !reply.headers.has("Content-Encoding");
  const body = isSmall ? await reply.json().catch(() => null) : null;
  throw Object.assign(new Error(inOurWords(String(body?.message ?? reply.statusText))), { status: reply.status });
}

const headersFor = (key) => ({ "X-API-Key": encodeURIComponent(key.trim()) });

/** Keeps the key only if the daemon says that it is valid. */
export async function signIn(key) {
  await request("/v2/sandboxes?limit=1", { headers: headersFor(key) });
  setKey(key);
}

export async function call(method, url, body) {
  const headers = headersFor(sessionStorage.getItem(KEY));
  const reply = await request(url, { method, headers, body: JSON.stringify(body) }).catch((error) => {
    if (error.status === 401 && hasKey()) signOut(error.message);
    throw error;
  });
  return reply.status === 204 ? null : reply.json();
}
