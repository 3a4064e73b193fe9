// Calls to the daemon. The key is a header, never a cookie, so no other page can act with it.

const KEY = "sandboxd.key";
const REFUSAL = "sandboxd.refusal";

export const hasKey = () => Boolean(sessionStorage.getItem(KEY));
export const setKey = (key) => sessionStorage.setItem(KEY, key.trim());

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

/** A guest answers some of these, and must not lead them elsewhere. */
export async function request(url, options) {
  const reply = await fetch(url, { redirect: "error", cache: "no-store", ...options }).catch((error) => {
    if (error.name === "AbortError") throw error;
    throw new Error("The daemon does not answer; check that it is running.");
  });
  if (reply.ok) return reply;
  // A guest's answer may be endless.
  const isSmall = Number(reply.headers.get("Content-Length") ?? Infinity) < 1 << 20 && !reply.headers.has("Content-Encoding");
  const body = isSmall ? await reply.json().catch(() => null) : null;
  throw Object.assign(new Error(body?.message ?? reply.statusText), { status: reply.status });
}

export async function call(method, url, body) {
  const headers = { "X-API-Key": encodeURIComponent(sessionStorage.getItem(KEY)) };
  const reply = await request(url, { method, headers, body: JSON.stringify(body) }).catch((error) => {
    if (error.status === 401 && hasKey()) signOut(error.message);
    throw error;
  });
  return reply.status === 204 ? null : reply.json();
}
