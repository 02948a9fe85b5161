// The only way in which the script makes elements. Text is never parsed as HTML.

/** `name` is a tag with its classes, such as "td.number". Children that are not there are skipped. */
function element(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = document.createElement(tag);
  if (classes.length) made.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") made.addEventListener(key, value);
    else if (value !== null && value !== undefined) made.setAttribute(key, value);
  }
  appendAll(made, children);
  return made;
}

function appendAll(parent, children) {
  for (const child of children) {
    if (Array.isArray(child)) appendAll(parent, child);
    else if (child) parent.append(child);
  }
}

function fill(parent, ...children) {
  const fragment = document.createDocumentFragment();
  appendAll(fragment, children);
  parent.replaceChildren(fragment);
}

const byId = (id) => document.getElementById(id);
const small = (text) => text && [" ", element("small", null, text)];
const option = (value, text) => element("option", { value }, text);
const range = (length) => [...new Array(length).keys()];
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, value), 0);

function getOrAdd(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

/** Scrolls to an element and gives it the keyboard. */
function goTo(target, block = "start") {
  if (!target.hasAttribute("tabindex")) target.tabIndex = -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView({ block });
}

function mark(row) {
  document.querySelector(".marked")?.classList.remove("marked");
  row.classList.add("marked");
  goTo(row, "center");
}

/** Calls back when an element's width changes. */
function onWidth(target, callback) {
  let width = target.clientWidth;
  new ResizeObserver(() => {
    if (width === target.clientWidth) return;
    width = target.clientWidth;
    requestAnimationFrame(callback);
  }).observe(target);
}
