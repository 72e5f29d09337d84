// The changes that an operator makes, each in a small dialog.

import { call, may } from "./api.js";
import { button, h } from "./dom.js";
import { length, t } from "./words.js";

/** @typedef {Record<string, string>} Answers */
/** @typedef {{ subject: string, handle: string }} Client */

const LENGTHS = [15, 60, 24 * 60, 7 * 24 * 60];

/** @param {string} message */
export function announce(message) {
  dispatchEvent(new CustomEvent("changed", { detail: message }));
}

/**
 * @param {string} title
 * @param {string} verb
 * @param {import("./dom.js").Child[]} fields
 * @param {(answers: Answers) => Promise<string>} work gives what to say afterwards
 */
function ask(title, verb, fields, work) {
  const problem = h("p", { class: "problem", role: "alert" });
  const confirm = h("button", { class: "primary" }, verb);
  const form = h(
    "form",
    {},
    h("h2", { id: "question" }, title),
    fields,
    field(t("Reason"), { name: "reason", maxlength: 300 }),
    problem,
  );
  const dialog = h("dialog", { "aria-labelledby": "question", onclose: () => dialog.remove() }, form);
  form.append(
    h(
      "div",
      { class: "row end" },
      button(t("Cancel"), "", () => dialog.close()),
      confirm,
    ),
  );
  form.onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    try {
      const said = await work(/** @type {Answers} */ (Object.fromEntries(new FormData(form))));
      dialog.close();
      announce(said);
    } catch (error) {
      problem.textContent = /** @type {Error} */ (error).message;
      confirm.disabled = false;
    }
  };
  document.body.append(dialog);
  dialog.showModal();
}

/**
 * @param {string} label
 * @param {import("./dom.js").Attributes} attributes
 */
function field(label, attributes) {
  return h("label", {}, label, h("input", { autocomplete: "off", ...attributes }));
}

/**
 * @param {string} label
 * @param {string} name
 * @param {string[][]} options each a value and its text
 * @param {string} [chosen]
 */
function choice(label, name, options, chosen) {
  return h(
    "label",
    {},
    label,
    h(
      "select",
      { name },
      options.map(([value, text]) => h("option", { value, selected: value === chosen }, text)),
    ),
  );
}

function lengthChoice() {
  const lengths = LENGTHS.map((minutes) => [`${minutes}m`, length(minutes * 60_000, true)]);
  return choice(t("For"), "for", [...lengths, ["forever", t("With no end")]], "60m");
}

/** @param {Client} [client] without one, it is asked for */
export function banButton(client) {
  const subject = () =>
    !client && field(t("Address, range or key"), { name: "subject", required: true, placeholder: "203.0.113.0/24" });
  const open = () =>
    ask(
      client ? t("Ban {0}", client.subject) : t("New ban"),
      t("Ban"),
      [subject(), lengthChoice()],
      async (answers) => {
        const { items } = await call("bans", {
          subjects: [client?.handle ?? answers.subject],
          for: answers.for,
          reason: answers.reason,
        });
        return [t("Banned {0}.", items[0].subject), items[0].note].join(" ");
      },
    );
  return (
    may("admin") && button(client ? t("Ban") : t("New ban"), client?.subject ?? "", open, client ? "danger" : "primary")
  );
}

/**
 * @param {Client} [client] without one, a key is asked for
 * @param {string} [rule]
 */
export function overrideButton(client, rule) {
  const open = async () => {
    /** @type {{ rule: string, handle?: string, blocks?: boolean }[]} */
    const counters = client
      ? (await call("why", { client: client.handle })).usage.sort(
          (/** @type {{ used: number }} */ a, /** @type {{ used: number }} */ b) => b.used - a.used,
        )
      : (await call("rules")).items.map((/** @type {{ name: string }} */ { name }) => ({ rule: name }));
    const own = counters.filter((counter) => !client || counter.handle === client.handle);
    const usable = own.length > 0 ? own : counters;
    if (usable.length === 0) return announce(t("No rule counts this client."));
    const fields = [
      choice(
        t("Rule"),
        "rule",
        usable.map(({ rule }) => [rule, rule]),
        rule,
      ),
      !client && field(t("Key's value (empty for the whole rule)"), { name: "key" }),
      field(t("Count, or a percentage"), { name: "count", required: true, placeholder: "500, 50%", autofocus: true }),
      lengthChoice(),
    ];
    ask(client ? t("Override for {0}", client.subject) : t("New override"), t("Set"), fields, async (answers) => {
      const key = usable.find(({ rule }) => rule === answers.rule)?.handle ?? answers.key;
      const { items } = await call("limits", {
        rule: answers.rule,
        limits: [{ key: key ? [key] : [], count: answers.count, for: answers.for }],
        reason: answers.reason,
      });
      const { subject, rule, limit, note } = items[0];
      const effect = t(
        "The override is set: {0} now has a count of {1} under {2}.",
        subject ?? t("each key"),
        limit,
        rule,
      );
      return [effect, note].join(" ");
    });
  };
  const isNew = !client && !rule;
  const about = [client?.subject, rule].filter(Boolean).join(" ");
  return (
    may("admin") &&
    button(
      isNew ? t("New override") : t("Override"),
      about,
      () => open().catch((error) => announce(error.message)),
      isNew ? "primary" : undefined,
    )
  );
}

/** @param {{ name: string, value: number }} [signal] */
export function signalButton(signal) {
  const fields = () => [
    field(t("Name"), { name: "name", required: true, value: signal?.name }),
    field(t("Value"), { name: "value", required: true, type: "number", step: "any", value: signal?.value }),
    lengthChoice(),
  ];
  const open = () =>
    ask(t("Set a signal"), t("Set"), fields(), async (answers) => {
      await call("signals", { ...answers, value: Number(answers.value) });
      return t("The signal is set.");
    });
  return (
    may("admin") &&
    button(signal ? t("Change") : t("Set a signal"), signal?.name ?? "", open, signal ? undefined : "primary")
  );
}

/**
 * @param {string} name a code, a subject or a handle
 * @param {import("./api.js").Findings} found
 */
export function forgiveButton(name, found) {
  const about = found.keys.map((key) => key.subject).join(", ");
  const usedUpQuotas = (/** @type {import("./api.js").Findings} */ { usage }) =>
    usage
      .filter((usage) => usage.is_quota && usage.used > 0 && (usage.blocks || usage.depends_on))
      .map(({ rule }) => rule);
  const quotas = usedUpQuotas(found);
  const quotaChoice = () =>
    quotas.length > 0 &&
    choice(t("Quota under {0}", quotas.join(", ")), "quotas", [
      ["", t("Leave it used up")],
      ["yes", t("Give it back")],
    ]);
  const open = () =>
    ask(`${t("Forgive")} ${about}`, t("Forgive"), [quotaChoice()], async (answers) => {
      const { now } = await call("forgive", { client: name, quotas: Boolean(answers.quotas), reason: answers.reason });
      const left = usedUpQuotas(now);
      const banning = left.filter((name) => found.usage.some((usage) => usage.rule === name && usage.refusal_bans));
      if (banning.length > 0) {
        return t(
          "Its quota under {0} is still used up, so it will be banned again unless you give that back.",
          banning.join(", "),
        );
      }
      if (left.length > 0) return t("Its quota under {0} is still used up.", left.join(", "));
      return now.blocked
        ? t("It is still blocked, by something that concerns others too or that an operator has set.")
        : t("It is no longer blocked.");
    });
  return may("support") && button(t("Forgive"), about, open, "primary");
}

/**
 * A change that needs no more than a reason.
 * @param {{ label: string, about: string, role: "support" | "admin", path: string, body: object, kind?: string }} change
 */
export function confirmButton({ label, about, role, path, body, kind }) {
  const open = () =>
    ask(`${label} ${about}`, label, [], async ({ reason }) => {
      await call(path, { ...body, reason });
      return t("Done.");
    });
  return may(role) && button(label, about, open, kind);
}
