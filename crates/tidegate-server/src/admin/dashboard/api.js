// Calls of the admin API. The token lasts as long as the tab.

/**
 * @typedef {{ id: string, subject: string, handle: string, scope: string, started: string, ends: string | null,
 *   rule?: string, strike?: number, failures?: string[], by?: string, reason?: string, note?: string }} Ban
 * @typedef {{ id: string, rule: string, subject: string | null, count: string, ends: string | null, by: string, throttle: boolean }} Override
 * @typedef {{ rule: string, subject: string, handle: string, limit: number, used: number, remaining: number,
 *   reset_after_ms: number, sources: string[], blocks: boolean, depends_on?: string, refuses_everyone: boolean,
 *   is_quota: boolean, refusal_bans: boolean }} Usage
 * @typedef {{ subject: string, handle: string, blocked: boolean }} ClientKey
 * @typedef {{ blocked: boolean, depends_on?: string, denied: boolean, keys: ClientKey[], related: ClientKey[], bans: Ban[],
 *   usage: Usage[], overrides: Override[], attrs: { name: string, value: string }[] }} Findings
 * @typedef {{ admitted: number[], refused: number[], shadow_refused: number[] }} Series
 * @typedef {{ subject: string, handle: string, requests: number }} ClientCount
 * @typedef {{ start_ms: number, step_ms: number, only_this_node: boolean, all: Series, rules: Record<string, Series>,
 *   busiest: ClientCount[], most_refused: ClientCount[] }} Traffic
 * @typedef {{ name: string, description: string, key: string, count: number, period_ms: number | null, algorithm: string,
 *   action: string, matches: string[], denies: boolean, counts_failures: boolean, bans_ms: (number | null)[],
 *   has_more: boolean }} Rule
 * @typedef {{ store: string, outage: string | null, uptime_s: number, bans: number, memory_keys: number, warnings: string[],
 *   notes: string[], nodes: { name: string, version: string, policy: string, trouble?: string }[] }} Status
 */

export const session = {
  token: sessionStorage.getItem("token") ?? "",
  /** @type {{ name: string, role: string } | null} */
  user: null,
};

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {string} token empty to sign out */
export function setToken(token) {
  sessionStorage.setItem("token", token);
  Object.assign(session, { token, user: null });
}

/** @param {"support" | "admin"} role */
export function may(role) {
  return session.user?.role === "admin" || session.user?.role === role;
}

/**
 * @param {string} path after `/v1/`
 * @param {object} [body] makes it a POST
 * @returns {Promise<any>}
 */
export async function call(path, body) {
  const token = String.fromCharCode(...new TextEncoder().encode(session.token));
  const response = await fetch(`v1/${path}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(20_000),
  });
  const reply = await response.json();
  if (!response.ok) throw new Refusal(response.status, reply.error);
  return reply;
}
