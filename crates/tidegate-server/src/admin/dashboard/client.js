// One client: what blocks it, and the way to lift that.

import { banButton, confirmButton, forgiveButton, overrideButton } from "./actions.js";
import { call } from "./api.js";
import { card, clientLink, h, table } from "./dom.js";
import { banTable, overrideTable } from "./lists.js";
import { length, localTimes, t } from "./words.js";

/** The gate's words for where a count comes from, by how they start. */
const SOURCES = () => [
  ["the rule's limit", t("the rule's limit")],
  ["an override for the key", t("an override for the key")],
  ["an override for the rule", t("an override for the rule")],
  ["a throttle", t("a throttle")],
  ["the `when` that holds", t("a condition:")],
];

/** @type {import("./main.js").Page} */
export function client(name) {
  return { title: t("Client"), tools: [], content: () => content(name) };
}

/** @param {string} name a code, a subject or a handle */
async function content(name) {
  /** @type {import("./api.js").Findings} */
  const found = await call("why", { client: name });
  const mayBeBlocked = found.blocked || Boolean(found.depends_on);
  const unlessBlocked = found.depends_on ? t("Depends on {0}", found.depends_on) : t("Not blocked");
  const verdict = h(
    "p",
    { class: mayBeBlocked ? "verdict bad" : "verdict good" },
    found.blocked ? t("Blocked") : unlessBlocked,
  );
  return [
    h(
      "section",
      { class: "card" },
      h("div", { class: "row" }, verdict, mayBeBlocked && forgiveButton(name, found)),
      found.denied && h("p", {}, t("It is on the policy's deny list, which only the file can change.")),
      h("ul", { class: "ranking" }, found.keys.map(key)),
      found.attrs.map(({ name, value }) => h("span", { class: "tag" }, `${name}=${value}`)),
    ),
    found.bans.length > 0 && card(t("Bans"), banTable(found.bans)),
    card(
      t("Usage"),
      table(
        [t("Rule"), t("Key"), t("Used"), t("Count in force"), ""],
        found.usage.map(usage),
        t("No rule counts this client."),
      ),
    ),
    found.overrides.length > 0 && card(t("Overrides"), overrideTable(found.overrides)),
    found.related.length > 0 &&
      card(
        t("Refused together with"),
        h("p", { class: "faint" }, t("These may be a stranger's, so they are not forgiven with it.")),
        h("ul", { class: "ranking" }, found.related.map(key)),
      ),
  ];
}

/** @param {import("./api.js").ClientKey} key */
function key(key) {
  return h(
    "li",
    {},
    h("div", {}, clientLink(key), " ", key.blocked && h("span", { class: "tag bad" }, t("Blocked"))),
    banButton(key),
  );
}

/** @param {import("./api.js").Usage} usage */
function usage(usage) {
  const { rule, subject, handle, used, limit, blocks } = usage;
  const sources = usage.sources.map((source) =>
    SOURCES().reduce((text, [english, own]) => text.replace(` by ${english}`, ` · ${own}`), localTimes(source)),
  );
  const reset = confirmButton({
    label: t("Reset"),
    about: `${subject} ${rule}`,
    role: "support",
    path: "reset",
    body: { rule, key: [handle] },
  });
  return [
    [
      rule,
      " ",
      blocks && h("span", { class: "tag bad" }, t("Blocks")),
      usage.depends_on && h("span", { class: "tag" }, t("Depends on {0}", usage.depends_on)),
      usage.refuses_everyone && h("span", { class: "tag" }, t("Refuses all that it matches")),
    ],
    h("span", { class: "key" }, subject),
    [
      t("{0} of {1}", used, limit),
      h("progress", {
        class: blocks ? "refused" : "admitted",
        value: used,
        max: Math.max(limit, 1),
        "aria-hidden": true,
      }),
      used > 0 && h("small", {}, t("more in {0}", length(usage.reset_after_ms))),
    ],
    sources.map((source) => h("div", {}, source)),
    [used > 0 && reset, overrideButton(usage, rule)],
  ];
}
