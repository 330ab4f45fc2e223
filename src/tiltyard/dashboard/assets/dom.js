// Builds elements. A string only ever becomes a text node or an attribute's value.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
// Control characters would be invisible, and bidirectional overrides could disguise a reply.
const CONTROL_CHARACTERS = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const COLOR_COUNT = 8;

function escapeControls(text) {
  return String(text).replace(CONTROL_CHARACTERS, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;

function populateElement(element, classes, children) {
  element.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (isPresent(value)) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity).filter(isPresent)) {
    element.append(child instanceof Node ? child : escapeControls(child));
  }
  return element;
}

/** Create an element: `h("p.note", { attributes }, ...children)`. The attributes are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return populateElement(document.createElement(tag), classes, children);
}

export function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return populateElement(document.createElementNS(SVG_NAMESPACE, tag), classes, children);
}

export const getColorStyle = (index) => ({ "--color": `var(--color-${index % COLOR_COUNT})` });

/** Return the attributes that show `text` as a tooltip on hover, touch or focus. */
export const makeTooltip = (text) => (text ? { "data-help": text, tabindex: 0 } : {});

export function renderSection(title, note, ...content) {
  return h("section", h("div.heading", h("h2", title), note), content);
}

export function renderEmpty(title, ...text) {
  return h("div.card.empty", h("h3", title), text.length > 0 && h("p", text));
}

export function renderTile(label, value, note, explanation) {
  return h(
    "div.card.tile",
    h("h3", h("span", makeTooltip(explanation), label)),
    h("strong", value),
    note && h("p", note),
  );
}

export function renderTable(headings, rows, className = "") {
  const toCell = (tag) => (content) => (content?.matches?.("td, th") ? content : h(tag, content));
  const head = h("thead", h("tr", headings.map(toCell("th"))));
  const body = h(
    "tbody",
    rows.map((row) => h("tr", row.map(toCell("td")))),
  );
  return h("div.card.scroll", h(`table.${className}`, head, body));
}

/** `options` are values, or pairs of a value and its label. */
export function renderSelect(name, label, options, selected, onSelect) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  if (selected && !pairs.some(([value]) => value === selected)) pairs.push([selected, selected]);
  const items = pairs.map(([value, text]) =>
    h("option", { value, selected: value === selected }, text),
  );
  const onchange = (event) => onSelect(event.target.value);
  return h(
    "label.field",
    h("span", label),
    h("select", { name, onchange, "aria-label": label }, items),
  );
}

/** `items` are `[label, href, isCurrent]`. */
export function renderSwitcher(label, items, className = "switcher") {
  const renderLink = ([text, href, isCurrent]) =>
    h("a", { href, "aria-current": isCurrent && "page" }, text);
  return h(`nav.${className}`, { "aria-label": label }, items.map(renderLink));
}
