// Building the page. Text only ever becomes text nodes, never markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => void)>} Attributes */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes a function is a handler, under its `on...` name
 * @param {(Child | Child[])[]} children
 */
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(element, { [name]: value });
    else if (value !== false && value !== undefined) element.setAttribute(name, String(value));
  }
  element.append(...children.flat().filter((child) => child !== false && child !== null && child !== undefined));
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @param {string} label
 * @param {string} about what it acts on, which also tells it from its like
 * @param {() => void} onclick
 * @param {string} [kind]
 */
export function button(label, about, onclick, kind) {
  return h(
    "button",
    { type: "button", class: kind, "aria-label": about ? `${label} ${about}` : undefined, onclick },
    label,
  );
}

/** @param {{ subject: string, handle: string }} client */
export function clientLink({ subject, handle }) {
  return h("a", { href: `#client/${encodeURIComponent(handle)}`, class: "key" }, subject);
}

/**
 * @param {Child | Child[]} title
 * @param {(Child | Child[])[]} children
 */
export function card(title, ...children) {
  return h("section", { class: "card" }, h("h2", {}, title), ...children);
}

/**
 * A table that becomes a list of cards on a phone. A column with no heading has actions.
 * @param {string[]} headings
 * @param {(Child | Child[])[][]} rows
 * @param {string} ifEmpty
 */
export function table(headings, rows, ifEmpty) {
  if (rows.length === 0) return h("p", { class: "empty" }, ifEmpty);
  const cells = (/** @type {(Child | Child[])[]} */ row) =>
    row.map((cell, index) =>
      h("td", { "data-label": headings[index], class: headings[index] ? undefined : "actions" }, h("div", {}, cell)),
    );
  const head = h(
    "tr",
    {},
    headings.map((heading) => (heading ? h("th", { scope: "col" }, heading) : h("td"))),
  );
  return h(
    "table",
    {},
    h("thead", {}, head),
    h(
      "tbody",
      {},
      rows.map((row) => h("tr", {}, cells(row))),
    ),
  );
}

/**
 * Puts new content in place, and keeps the keyboard's focus on the same control.
 * @param {HTMLElement} parent
 * @param {Child[]} children
 */
export function show(parent, children) {
  const next = h("div", {}, children);
  if (
    next.childNodes.length === parent.childNodes.length &&
    [...next.childNodes].every((node, index) => node.isEqualNode(parent.childNodes[index]))
  )
    return;
  const controls = () => [...parent.querySelectorAll("a, button, summary")];
  const name = (/** @type {Element} */ control) => control.getAttribute("aria-label") ?? control.textContent;
  const focused = controls().find((control) => control === document.activeElement);
  const twins = () => controls().filter((control) => focused && name(control) === name(focused));
  const place = focused ? twins().indexOf(focused) : -1;
  parent.replaceChildren(...next.childNodes);
  /** @type {HTMLElement | undefined} */ (twins()[place])?.focus({ preventScroll: true });
}
