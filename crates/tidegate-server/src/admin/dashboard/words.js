// The language, and how it writes numbers and times. English text is its own key.

import { CHINESE } from "./chinese.js";

export const language = localStorage.getItem("language") ?? (navigator.language.startsWith("zh") ? "zh-Hans" : "en");

/** @type {[Intl.RelativeTimeFormatUnit, number][]} */
const UNITS = [
  ["day", 86_400_000],
  ["hour", 3_600_000],
  ["minute", 60_000],
  ["second", 1000],
];

/**
 * @param {string} english with `{0}`, `{1}` ... for the values
 * @param {(string | number)[]} values
 */
export function t(english, ...values) {
  const text = language === "en" ? english : (CHINESE[english] ?? english);
  return text.replace(/\{(\d)\}/g, (_, index) =>
    typeof values[index] === "number" ? number(values[index]) : values[index],
  );
}

/** @param {number} value */
export function number(value) {
  return value.toLocaleString(language);
}

/**
 * @param {string | number} when
 * @param {boolean} [withDate]
 */
export function time(when, withDate = true) {
  return new Date(when).toLocaleString(language, {
    ...(withDate && { dateStyle: "medium" }),
    timeStyle: "medium",
    hourCycle: "h23",
  });
}

/**
 * @param {number} millis
 * @param {boolean} [exactly] otherwise it is rounded up to a handy unit
 */
export function length(millis, exactly = false) {
  const [unit, each] =
    UNITS.find(([, each]) => (exactly ? millis >= each && millis % each === 0 : millis >= 2 * each)) ?? UNITS[3];
  return (exactly ? millis / each : Math.ceil(millis / each)).toLocaleString(language, {
    style: "unit",
    unit,
    unitDisplay: "long",
  });
}

/** @param {string | null} ends */
export function ending(ends) {
  return ends ? t("in {0}", length(Math.max(1000, Date.parse(ends) - Date.now()))) : t("never");
}

/** @param {string} text of the gate's, which says `until` and a time in UTC */
export function localTimes(text) {
  return text.replace(/ until (\d{4}-\S+Z)/, (_, when) => t(", until {0}", time(when)));
}
