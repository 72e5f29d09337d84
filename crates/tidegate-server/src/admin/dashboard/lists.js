// Bans, overrides, signals and the audit trail.

import { announce, banButton, confirmButton, overrideButton, signalButton } from "./actions.js";
import { call } from "./api.js";
import { button, clientLink, h, table } from "./dom.js";
import { ending, localTimes, number, t, time } from "./words.js";

const MEASURED = ["requests_per_second", "requests_in_flight", "upstream_latency_ms", "upstream_error_rate"];

/**
 * A list that can be searched, a page at a time.
 * @template Item
 * @param {string} path
 * @param {(items: Item[], ifEmpty: string) => Node} draw
 * @param {string} ifEmpty
 * @param {Record<string, string>} [query]
 */
function paged(path, draw, ifEmpty, query = {}) {
  let place = { search: "", after: "" };
  const turn = (/** @type {string} */ label, /** @type {string} */ after) =>
    button(label, "", () => {
      place.after = after;
      announce("");
    });
  const content = async (/** @type {string} */ search) => {
    if (search !== place.search) place = { search, after: "" };
    const { items, next } = await call(
      `${path}?${new URLSearchParams({ ...query, q: search, ...(place.after && { after: place.after }) })}`,
    );
    const turns = h(
      "div",
      { class: "row end" },
      place.after !== "" && turn(t("First page"), ""),
      next !== null && turn(t("Next page"), next),
    );
    return [h("section", { class: "card" }, draw(items, search ? t("Nothing matches.") : ifEmpty)), turns];
  };
  return { searches: true, content };
}

/** @type {import("./main.js").Page} */
export function bans() {
  return { title: t("Bans"), tools: [banButton()], ...paged("bans", banTable, t("Nobody is banned.")) };
}

/** @type {import("./main.js").Page} */
export function overrides() {
  return {
    title: t("Overrides"),
    tools: [overrideButton()],
    ...paged("limits", overrideTable, t("There are no overrides. One gives a client, or a whole rule, another count.")),
  };
}

/** @type {import("./main.js").Page} */
export function signals() {
  return {
    title: t("Signals"),
    tools: [signalButton()],
    ...paged(
      "signals",
      signalTable,
      t("No signal has a value. A signal is a number, such as the load, that rules can follow."),
    ),
  };
}

/** @type {import("./main.js").Page} */
export function audit(argument) {
  const trail = argument === "rules" ? "rules" : "operators";
  const tabs = [
    ["operators", t("By operators")],
    ["rules", t("By rules")],
  ].map(([name, label]) => h("a", { href: `#audit/${name}`, "aria-current": name === trail }, label));
  return {
    title: t("Audit trail"),
    tools: [h("div", { class: "tabs" }, tabs)],
    ...paged("audit", auditTable, t("Nothing has been changed."), { trail }),
  };
}

/** @param {import("./api.js").Ban[]} bans */
export function banTable(bans, ifEmpty = "") {
  const row = (/** @type {import("./api.js").Ban} */ ban) => [
    [
      clientLink(ban),
      ban.scope !== "all" && h("small", {}, ban.scope === "rule" ? t("from its rule's requests") : ban.scope),
    ],
    [
      ban.rule ? t("Rule {0}, strike {1}", ban.rule, ban.strike ?? 1) : ban.by,
      ban.reason && h("small", {}, ban.reason),
      ban.failures && h("small", {}, t("Failures at {0}", ban.failures.map((when) => time(when, false)).join(", "))),
    ],
    time(ban.started),
    ending(ban.ends),
    confirmButton({
      label: t("Unban"),
      about: ban.subject,
      role: "support",
      path: "bans/remove",
      body: { subject: ban.id },
    }),
  ];
  return table([t("Client"), t("Cause"), t("Since"), t("Ends"), ""], bans.map(row), ifEmpty);
}

/** @param {import("./api.js").Override[]} overrides */
export function overrideTable(overrides, ifEmpty = "") {
  const row = (/** @type {import("./api.js").Override} */ { id, rule, subject, count, ends, by, throttle }) => [
    rule,
    subject === null ? t("The whole rule") : h("span", { class: "key" }, subject),
    count,
    throttle ? t("Throttled by rule {0}", by) : by,
    ending(ends),
    confirmButton({
      label: t("Remove"),
      about: `${rule} ${subject ?? ""}`.trim(),
      role: "admin",
      path: "limits/remove",
      body: { rule: id },
    }),
  ];
  return table([t("Rule"), t("Key"), t("Count"), t("Set by"), t("Ends"), ""], overrides.map(row), ifEmpty);
}

/**
 * @param {{ name: string, value: number, ends: string | null, tested: boolean }[]} signals
 * @param {string} ifEmpty
 */
function signalTable(signals, ifEmpty) {
  const rows = signals.map(({ name, value, ends, tested }) => {
    const isMeasured = MEASURED.includes(name);
    const remove = confirmButton({
      label: t("Remove"),
      about: name,
      role: "admin",
      path: "signals/remove",
      body: { name },
    });
    return [
      [name, !tested && h("small", {}, t("No rule follows it."))],
      number(value),
      isMeasured ? t("Measured by the fleet") : ending(ends),
      !isMeasured && [signalButton({ name, value }), remove],
    ];
  });
  return table([t("Name"), t("Value"), t("Ends"), ""], rows, ifEmpty);
}

/**
 * @param {{ time: string, by?: string, action: string, subject: string, rule?: string, detail?: string, reason?: string }[]} entries
 * @param {string} ifEmpty
 */
function auditTable(entries, ifEmpty) {
  /** @type {Record<string, string>} */
  const actions = {
    ban: t("Banned"),
    unban: t("Lifted a ban"),
    reset: t("Reset a count"),
    "limit-set": t("Set an override"),
    "limit-unset": t("Removed an override"),
    throttle: t("Throttled"),
    "attr-set": t("Set an attribute"),
    "attr-unset": t("Removed an attribute"),
    "signal-set": t("Set a signal"),
    "signal-unset": t("Removed a signal"),
    ignore: t("Ignored an inbox entry"),
  };
  const rows = entries.map((entry) => [
    time(entry.time),
    entry.by ?? entry.rule,
    [
      actions[entry.action] ?? entry.action,
      h("small", {}, [entry.by && entry.rule, localTimes(entry.detail ?? "")].filter(Boolean).join(": ")),
    ],
    h("span", { class: "key" }, entry.subject),
    entry.reason ?? "–",
  ]);
  return table([t("Time"), t("Who"), t("What"), t("Subject"), t("Reason")], rows, ifEmpty);
}
