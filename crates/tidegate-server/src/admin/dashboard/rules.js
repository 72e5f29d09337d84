// The rules, in plain words.

import { overrideButton } from "./actions.js";
import { call } from "./api.js";
import { card, h } from "./dom.js";
import { language, length, t } from "./words.js";

const MOST_SHOWN = 100;

/** @type {import("./main.js").Page} */
export function rules() {
  return { title: t("Rules"), tools: [], searches: true, content };
}

/** @param {string} search */
async function content(search) {
  /** @type {import("./api.js").Rule[]} */
  const all = (await call("rules")).items;
  const found = all.filter((rule) => `${rule.name} ${rule.description}`.toLowerCase().includes(search.toLowerCase()));
  const hint = all.length > 0 ? t("Nothing matches.") : t("The policy has no rules, so every request passes.");
  return [
    ...found.slice(0, MOST_SHOWN).map(rule),
    h(
      "p",
      { class: "empty" },
      found.length > MOST_SHOWN
        ? t("There are more: search for them.")
        : found.length > 0
          ? t("Rules live in the policy file. An override changes a count at once.")
          : hint,
    ),
  ];
}

/** @param {import("./api.js").Rule} rule */
function rule(rule) {
  const tags = [
    rule.denies ? t("Denies") : rule.algorithm,
    rule.action === "shadow" && t("Shadow: refuses nobody"),
    rule.action === "flag" && t("Flags: refuses nobody"),
  ];
  const title = [rule.name, ...tags.map((tag) => tag && h("span", { class: "tag" }, tag))];
  const whole = h("p", { lang: "en", class: language === "en" ? undefined : "faint" }, rule.description);
  const words = language === "en" ? [whole] : [h("p", {}, inBrief(rule)), rule.has_more && whole];
  const override = !rule.denies && overrideButton(undefined, rule.name);
  return card(title, h("div", { class: "row" }, h("div", {}, words), override));
}

/**
 * The gate says a rule only in English, so another language gets its main facts.
 * @param {import("./api.js").Rule} rule
 */
function inBrief({ key, count, period_ms, matches, denies, counts_failures, bans_ms }) {
  const whom =
    { ip: t("each address"), subnet: t("each subnet"), global: t("all clients together") }[key] ??
    t("each value of {0}", key);
  const bans = bans_ms.map((millis) => (millis === null ? t("With no end") : length(millis, true)));
  const limit =
    period_ms === null
      ? t("{0} at once for {1}.", count, whom)
      : t("{0} in {1} for {2}.", count, length(period_ms, true), whom);
  return [
    denies ? t("Each request that matches gets a 403.") : limit,
    matches.length > 0 && t("It covers {0}.", matches.join(" ")),
    counts_failures && t("Only failures count."),
    bans.length > 0 && t("Going over bans for {0}.", bans.join(" → ")),
  ]
    .filter(Boolean)
    .join("");
}
