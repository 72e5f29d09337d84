// The traffic, and who sends it.

import { banButton, overrideButton } from "./actions.js";
import { call } from "./api.js";
import { chart, legend, sum } from "./chart.js";
import { card, clientLink, h } from "./dom.js";
import { number, t } from "./words.js";

const CLIENTS_SHOWN = 8;
const RULES_SHOWN = 24;

/** @type {import("./main.js").Page} */
export function overview(argument) {
  const periods = { "5m": t("5 minutes"), "1h": t("Hour"), "24h": t("Day") };
  const period = Object.hasOwn(periods, argument) ? argument : "5m";
  const tabs = Object.entries(periods).map(([name, label]) =>
    h("a", { href: `#overview/${name}`, "aria-current": name === period }, label),
  );
  return { title: t("Overview"), tools: [h("div", { class: "tabs" }, tabs)], content: () => content(period) };
}

/** @param {string} period */
async function content(period) {
  /** @type {[import("./api.js").Traffic, { items: import("./api.js").Ban[] }]} */
  const [traffic, bans] = await Promise.all([call(`traffic?period=${period}`), call("bans?limit=200")]);
  if (sum(traffic.all.admitted) + sum(traffic.all.refused) === 0) {
    return [
      card(
        t("No requests in this period"),
        h("p", { class: "empty" }, t("Send a request through the gate, and it shows here within seconds.")),
      ),
    ];
  }
  const banned = new Set(bans.items.map((ban) => ban.handle));
  const rules = Object.entries(traffic.rules).sort(
    ([, a], [, b]) => Number(sum(b.refused) > 0) - Number(sum(a.refused) > 0),
  );
  return [
    card(
      traffic.only_this_node ? t("Requests, on this node only") : t("Requests"),
      legend(traffic.all),
      chart(traffic, traffic.all, true),
    ),
    h(
      "div",
      { class: "columns" },
      card(t("Busiest clients"), ranking(traffic.busiest, banned, "admitted", t("No client has an address or a key."))),
      card(t("Most refused"), ranking(traffic.most_refused, banned, "refused", t("Nobody has been refused."))),
    ),
    h(
      "div",
      { class: "columns small" },
      rules.slice(0, RULES_SHOWN).map(([name, series]) => card(name, legend(series), chart(traffic, series, false))),
    ),
  ];
}

/**
 * @param {import("./api.js").ClientCount[]} clients
 * @param {Set<string>} banned
 * @param {string} kind
 * @param {string} ifEmpty
 */
function ranking(clients, banned, kind, ifEmpty) {
  const item = (/** @type {import("./api.js").ClientCount} */ client) =>
    h(
      "li",
      {},
      h(
        "div",
        {},
        h("div", { class: "row" }, clientLink(client), h("b", {}, number(client.requests))),
        h("progress", { class: kind, value: client.requests, max: clients[0].requests, "aria-hidden": true }),
      ),
      banned.has(client.handle) ? h("span", { class: "tag bad" }, t("Banned")) : banButton(client),
      overrideButton(client),
    );
  return clients.length > 0
    ? h("ol", { class: "ranking" }, clients.slice(0, CLIENTS_SHOWN).map(item))
    : h("p", { class: "empty" }, ifEmpty);
}
