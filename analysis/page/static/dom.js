// Elements. Text from a run only ever becomes a text node, or passes through `plain`.
"use strict";

const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// `key` names a control across redraws, so that it can get the focus back.
function el(tag, { key, ...properties } = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  if (key) element.dataset.key = key;
  element.append(...present(children));
  return element;
}

// Plotly reads some HTML in its labels.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const muted = (...children) => el("p", { className: "muted" }, children);
const notice = (...children) => el("p", { className: "notice", role: "status" }, children);

const keyOf = (element) => element?.dataset?.key ?? (element?.id || null);

function focusOn(key, options) {
  const element = key && (document.querySelector(`[data-key="${CSS.escape(key)}"]`) ?? byId(key));
  element?.focus(options);
  return Boolean(element) && document.activeElement === element;
}

// As `replaceChildren`, but old plots are let go, and each new control takes over from the old one of its key: the
// focus, what was being typed, and how far it was scrolled.
function replace(parent, ...children) {
  const active = document.activeElement;
  const key = parent.contains(active) && keyOf(active);
  const typed = key && active.typed ? active.value : null;
  if (typed !== null) active.typed = false; // or losing the focus would enter it
  const tables = () => [...parent.querySelectorAll(".table")];
  const scrolled = new Map(tables().map((old) => [keyOf(old), [old.scrollLeft, old.scrollTop]]));
  const plots = [...parent.querySelectorAll(".js-plotly-plot")];
  parent.replaceChildren(...present(children));
  for (const old of plots) if (!old.isConnected) Plotly.purge(old);
  if (key && !focusOn(key, { preventScroll: true })) focusOn("heading", { preventScroll: true });
  else if (typed !== null) Object.assign(document.activeElement, { value: typed, typed: true });
  for (const one of tables()) if (scrolled.get(keyOf(one))?.some(Boolean)) one.scrollTo(...scrolled.get(keyOf(one)));
}

// A function that draws only when its arguments differ from those of its last success.
function whenChanged(draw) {
  let drawn;
  return async (...inputs) => {
    const text = JSON.stringify(inputs);
    if (text === drawn) return;
    drawn = undefined;
    await draw(...inputs);
    drawn = text;
  };
}

// A row of buttons, of which one is pressed.
function choice(name, labels, chosen, onChoose) {
  const button = (label) =>
    el("button", { type: "button", key: `${name} ${label}`, ariaPressed: String(label === chosen), onclick: () => onChoose(label) }, label);
  return el("span", { className: "choice", role: "group", ariaLabel: name }, labels.map(button));
}

// A field for a whole number. `show` leaves alone what is being typed, unless the number has changed.
function numberField(label, key, onEnter, properties = {}) {
  const input = el("input", { type: "number", step: 1, key, ...properties });
  input.oninput = () => void (input.typed = true);
  function enter() {
    if (!input.typed || !input.reportValidity()) return;
    input.typed = false;
    onEnter(input.value === "" ? null : Number(input.value));
  }
  // A field that took over what was being typed gets no `change` for it.
  input.onchange = enter;
  input.onkeydown = ({ key: pressed }) => void (pressed === "Enter" && enter());
  let shown;
  const show = (number) => number !== shown && (input.value = (shown = number) ?? "");
  return { input, show, element: el("label", { className: "field" }, label, input) };
}

// Which folds are open outlives a redraw, and Back.
const FOLDS = new Map();

// `build` is called once it is open.
function fold(key, title, build, open = false) {
  const details = el("details", { open: FOLDS.get(key) ?? open }, el("summary", { key }, title));
  const fill = () => details.open && details.children.length === 1 && details.append(...present([build()]));
  details.firstChild.onclick = () => FOLDS.set(key, !details.open);
  details.ontoggle = fill;
  fill();
  return details;
}

// `rows` are lists of cells, of which the first heads its row.
function table(name, heads, rows, current = -1) {
  const row = ([head, ...cells], at) =>
    el("tr", { ariaCurrent: at === current ? "true" : null },
      el("th", { scope: "row" }, head),
      cells.map((cell) => el("td", { className: /^-?(NaN|Inf)/.test(cell) ? "bad" : "" }, cell)),
    );
  return el("div", { className: "table", tabIndex: 0, key: `table ${name}`, role: "group", ariaLabel: name },
    el("table", {},
      el("thead", {}, el("tr", {}, heads.map((head) => el("th", { scope: "col" }, head)))),
      el("tbody", {}, rows.map(row)),
    ),
  );
}

function card(title, { wide = false } = {}) {
  const [subtitle, controls, note] = [el("span"), el("span", { className: "controls" }), el("p", { className: "note" })];
  const body = el("div");
  const bar = el("div", { className: "bar" }, el("h3", {}, title), subtitle, controls);
  return { subtitle, controls, note, body, element: el("section", { className: wide ? "card wide" : "card", ariaLabel: title }, bar, note, body) };
}
