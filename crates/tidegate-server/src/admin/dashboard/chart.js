// Requests over time, as stacked bars.

import { h, svg } from "./dom.js";
import { length, number, t, time } from "./words.js";

/** @param {number[]} counts */
export function sum(counts) {
  return counts.reduce((total, count) => total + count, 0);
}

/** @param {import("./api.js").Series} series */
export function legend({ admitted, refused, shadow_refused }) {
  const item = (/** @type {string} */ kind, /** @type {string} */ label, /** @type {number[]} */ counts) =>
    h("span", {}, h("i", { class: kind }), `${label} `, h("b", {}, number(sum(counts))));
  const shadowed = sum(shadow_refused) > 0 && item("shadow", t("Shadow-refused"), shadow_refused);
  return h(
    "p",
    { class: "legend" },
    item("admitted", t("Admitted"), admitted),
    item("refused", t("Refused"), refused),
    shadowed,
  );
}

/**
 * @param {import("./api.js").Traffic} traffic
 * @param {import("./api.js").Series} series
 * @param {boolean} isWhole in the whole traffic, what a shadow would refuse is among the admitted
 */
export function chart({ start_ms, step_ms }, series, isWhole) {
  const steps = series.admitted.map((admitted, index) => {
    const shadowed = series.shadow_refused[index];
    return [isWhole ? admitted - shadowed : admitted, shadowed, series.refused[index]];
  });
  const tallest = Math.max(1, ...steps.map(sum));
  const bars = steps.map((counts, x) => {
    let top = 100;
    const parts = ["admitted", "shadow", "refused"].map((kind, index) => {
      const height = Math.max(0.8, (counts[index] * 100) / tallest);
      return counts[index] > 0 && svg("rect", { class: kind, x: x + 0.1, y: (top -= height), width: 0.8, height });
    });
    const title = t(
      "{0}: {1} admitted, {2} refused, {3} shadow-refused",
      time(start_ms + x * step_ms),
      series.admitted[x],
      counts[2],
      counts[1],
    );
    return svg("g", {}, svg("title", {}, title), svg("rect", { class: "behind", x, width: 1, height: 100 }), parts);
  });
  const picture = {
    viewBox: `0 0 ${steps.length} 100`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": t("Requests over time"),
  };
  return h(
    "figure",
    { class: isWhole ? "chart whole" : "chart" },
    h("div", { class: "axis" }, t("{0} in {1}", tallest, length(step_ms, true))),
    svg("svg", picture, bars),
    h("div", { class: "axis" }, h("span", {}, time(start_ms, step_ms > 60_000)), h("span", {}, t("now"))),
  );
}
