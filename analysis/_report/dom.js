// Elements and numbers. Text from a run only ever becomes a text node, or passes through `plain`.
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);

function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

// Plotly reads some HTML in its labels.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const whole = (number) => number.toLocaleString("en-US");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

function short(number) {
  if (number === null) return "–";
  const size = Math.abs(number);
  return size && (size < 1e-3 || size >= 1e5) ? number.toExponential(2) : String(Number(number.toPrecision(4)));
}

const TAP_NUMBERS = new Map(DATA.taps.map((tap, number) => [tap.name, number]));
const addressOf = (name) => `#tap=${encodeURIComponent(name)}`;

function tapLink(name) {
  return TAP_NUMBERS.has(name)
    ? el("a", { className: "name", href: addressOf(name) }, name)
    : el("span", { className: "name" }, name);
}

// Each tap's numbers are compressed on their own, and unpacked when it is shown.
async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// A row of buttons, of which one is pressed.
function choice(labels, chosen, onChoose) {
  const buttons = labels.map((label) =>
    el("button", { type: "button", ariaPressed: String(label === chosen), onclick: () => choose(label) }, label),
  );
  function choose(label) {
    buttons.forEach((button, at) => (button.ariaPressed = String(labels[at] === label)));
    onChoose(label);
  }
  return el("span", { className: "choice" }, buttons);
}

function card(title, note, { wide = false, controls = [] } = {}) {
  const body = el("div");
  const bar = el("div", { className: "bar" }, el("h3", {}, title), el("span", { className: "note" }, note));
  bar.append(el("span", { className: "spacer" }), ...controls);
  return { body, element: el("section", { className: wide ? "card wide" : "card", ariaLabel: title }, bar, body) };
}
