// The fleet and its store.

import { call } from "./api.js";
import { card, h, table } from "./dom.js";
import { length, t } from "./words.js";

/** @type {import("./main.js").Page} */
export function nodes() {
  return { title: t("Nodes"), tools: [], content };
}

async function content() {
  /** @type {import("./api.js").Status} */
  const status = await call("status");
  const health = (/** @type {string | false | null | undefined} */ trouble) =>
    trouble ? h("span", { class: "problem" }, trouble) : h("span", { class: "tag good" }, t("Healthy"));
  const rows = status.nodes.map((node, index) => [
    [node.name, index === 0 && h("small", {}, t("This one, up for {0}", length(status.uptime_s * 1000)))],
    node.version,
    h("span", { class: "key" }, node.policy),
    health(node.trouble ?? (node.policy !== status.nodes[0].policy && t("Its policy differs from this node's."))),
  ]);
  const store =
    status.store === "memory" ? t("This node's memory, with {0} counters", status.memory_keys) : status.store;
  const advice = [...status.warnings, ...status.notes];
  return [
    card(t("Store"), h("div", { class: "row" }, h("span", {}, store), health(status.outage))),
    card(t("Nodes"), table([t("Node"), t("Version"), t("Policy"), t("State")], rows, "")),
    advice.length > 0 &&
      card(
        t("Warnings and notes"),
        h(
          "ul",
          { lang: "en", class: "advice" },
          advice.map((line) => h("li", {}, line)),
        ),
      ),
  ];
}
