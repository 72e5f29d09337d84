// Signing in, the frame round the pages, and keeping them live.

import { Refusal, call, session, setToken } from "./api.js";
import { client } from "./client.js";
import { button, card, h, show } from "./dom.js";
import { audit, bans, overrides, signals } from "./lists.js";
import { nodes } from "./nodes.js";
import { overview } from "./overview.js";
import { rules } from "./rules.js";
import { language, t } from "./words.js";

/**
 * Makes a page from what follows its name in the address.
 * @typedef {(argument: string) => { title: string, tools: import("./dom.js").Child[], searches?: boolean,
 *   content: (search: string) => Promise<import("./dom.js").Child[]> }} Page
 */

/** @type {Record<string, Page>} */
const LISTED = { overview, rules, bans, overrides, signals, audit, nodes };
const REFRESH = 2000;

const banner = h("div", { class: "banner", role: "alert" });
const toast = h("div", { class: "toast", role: "status" });
let refresh = async () => {};
let toastTimer = 0;
let pointerMoved = 0;

async function start() {
  const linked = new URLSearchParams(location.hash.slice(1)).get("token");
  if (linked) {
    setToken(linked);
    history.replaceState(null, "", "#overview");
  }
  try {
    session.user ??= session.token ? await call("me") : null;
    return session.user ? open() : signIn("");
  } catch (error) {
    return signIn(error instanceof Refusal ? t("That token is not right.") : t("The gate does not answer."));
  }
}

/** @param {string} problem */
function signIn(problem) {
  refresh = async () => {};
  const token = h("input", { type: "password", name: "token", required: true, autocomplete: "current-password" });
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    setToken(token.value.trim());
    start();
  };
  const hint = h(
    "p",
    { class: "faint" },
    t("On the gate's machine, this command prints a link that signs in:"),
    " ",
    h("code", {}, "tidegate dashboard"),
  );
  const form = h(
    "form",
    { onsubmit },
    h("label", {}, t("Admin token"), token),
    h("p", { class: "problem", role: "alert" }, problem),
    h("button", { class: "primary" }, t("Sign in")),
    hint,
  );
  document.body.replaceChildren(
    h(
      "main",
      { class: "alone" },
      h("h1", {}, "Tidegate"),
      h("section", { class: "card" }, form),
      h("div", { class: "row end" }, preferences()),
    ),
  );
  token.focus();
}

function open() {
  const [name, argument = ""] = location.hash.slice(1).split(/\/(.*)/);
  const page = (name === "client" ? client : Object.hasOwn(LISTED, name) ? LISTED[name] : overview)(
    decodeURIComponent(argument),
  );
  const body = h("div", { class: "page" });
  const search = h("input", {
    type: "search",
    name: "search",
    placeholder: t("Search"),
    "aria-label": t("Search"),
    oninput: () => refresh(),
  });
  const title = h("h1", { tabindex: -1 }, page.title);
  document.title = `${page.title} · Tidegate`;
  document.body.replaceChildren(
    header(page.title),
    banner,
    h("main", {}, h("div", { class: "row head" }, title, page.searches && search, page.tools), body),
    toast,
  );
  title.focus();

  let latest = 0;
  refresh = async () => {
    const turn = ++latest;
    const [content, status] = await Promise.allSettled([page.content(search.value.trim()), call("status")]);
    if (turn !== latest || !body.isConnected) return;
    if (status.status === "rejected" && status.reason.status === 401) return signIn(t("That token is not right."));
    const trouble =
      status.status === "rejected"
        ? t("The gate does not answer. What you see may be old.")
        : status.value.outage && t("Redis cannot be used, so each node limits by itself: {0}", status.value.outage);
    show(banner, [trouble]);
    if (content.status === "fulfilled") show(body, content.value);
    else if (status.status === "fulfilled")
      show(body, [card(t("Nothing to show"), h("p", { class: "problem" }, content.reason.message))]);
  };
  refresh();
}

/** @param {string} current */
function header(current) {
  const links = Object.entries(LISTED).map(([name, page]) =>
    h("a", { href: `#${name}`, "aria-current": page("").title === current && "page" }, page("").title),
  );
  const wanted = h("input", {
    name: "client",
    required: true,
    autocomplete: "off",
    placeholder: t("Reference, address or key"),
    "aria-label": t("Find a client"),
  });
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    location.hash = `client/${encodeURIComponent(wanted.value.trim())}`;
  };
  const signOut = () => {
    setToken("");
    start();
  };
  const roles = { admin: t("admin"), support: t("support"), viewer: t("viewer") };
  const { name, role } = /** @type {{ name: string, role: keyof typeof roles }} */ (session.user);
  const who = h("span", { class: "faint" }, name === role ? roles[role] : `${name} · ${roles[role]}`);
  return h(
    "header",
    {},
    h(
      "div",
      { class: "row" },
      h("b", { class: "brand" }, "Tidegate"),
      h("form", { role: "search", onsubmit }, wanted, h("button", {}, t("Find"))),
      h("div", { class: "row" }, who, preferences(), button(t("Sign out"), "", signOut, "plain")),
    ),
    h("nav", {}, links),
  );
}

function preferences() {
  const switchLanguage = () => {
    localStorage.setItem("language", language === "en" ? "zh-Hans" : "en");
    location.reload();
  };
  const switchTheme = () => {
    const isDark =
      (localStorage.getItem("theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) ===
      "dark";
    localStorage.setItem("theme", isDark ? "light" : "dark");
    applyPreferences();
  };
  return [
    button(language === "en" ? "中文" : "English", "", switchLanguage, "plain"),
    h(
      "button",
      { class: "plain", "aria-label": t("Light or dark"), title: t("Light or dark"), onclick: switchTheme },
      "◐",
    ),
  ];
}

function applyPreferences() {
  document.documentElement.lang = language;
  document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "";
}

/** Rows must not move under a pointer that is about to press one of their buttons. */
async function keepLive() {
  const isAiming = document.querySelector(".page button:hover") && Date.now() - pointerMoved < 3 * REFRESH;
  const isSelecting = getSelection()?.isCollapsed === false;
  if (!document.hidden && !document.querySelector("dialog") && !isAiming && !isSelecting) await refresh();
  setTimeout(keepLive, REFRESH);
}

addEventListener("pointermove", () => (pointerMoved = Date.now()));
addEventListener("hashchange", start);
addEventListener("changed", (event) => {
  toast.textContent = /** @type {CustomEvent<string>} */ (event).detail;
  clearTimeout(toastTimer);
  toastTimer = window.setTimeout(() => toast.replaceChildren(), 6000);
  refresh();
});
applyPreferences();
start();
setTimeout(keepLive, REFRESH);
