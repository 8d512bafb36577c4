// The list of taps, and its search.
"use strict";

let ITEMS = [];

function sparkline(heights) {
  const shape = (tag, attributes) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  };
  const x = (at) => 1 + (45 * at) / Math.max(heights.length - 1, 1);
  const svg = shape("svg", { "aria-hidden": true });
  svg.append(
    shape("path", { d: heights.map((height, at) => (height === null ? "" : `${(heights[at - 1] ?? null) === null ? "M" : "L"}${x(at)},${15 - 0.14 * height}`)).join("") }),
    shape("path", { class: "nonfinite", d: heights.map((height, at) => (height === null ? `M${x(at)},1v14` : "")).join("") }),
  );
  return svg;
}

const makeItems = whenChanged((names) => {
  ITEMS = names.map((name) => {
    const text = el("span", { className: "name" }, name.split(/(?<=\/)/).map((part) => [part, el("wbr")]));
    const anchor = link({ tap: name }, `tap ${name}`, text, el("span"));
    return { name, anchor, element: el("li", {}, anchor) };
  });
});

async function showList() {
  await makeItems(RUN.taps.map((tap) => tap.name));
  RUN.taps.forEach(({ name, role, spark }, at) => {
    const rules = RUN.findings.filter((finding) => finding.name === name).map((finding) => finding.rule);
    ITEMS[at].words = [name, role, ...rules].join(" ").toLowerCase();
    ITEMS[at].anchor.className = rules.length ? "faulty" : "";
    ITEMS[at].anchor.lastChild.replaceWith(sparkline(spark));
  });
  search();
}

// Every word must be in the tap's name, its role, or the rule of one of its findings. An exact name comes first.
function search() {
  const typed = byId("search").value.trim();
  const words = typed.toLowerCase().split(/[\s*]+/);
  const rank = ({ name }) => (name === typed ? 0 : name.toLowerCase() === typed.toLowerCase() ? 1 : 2);
  const shown = ITEMS.filter((item) => words.every((word) => item.words.includes(word))).sort((a, b) => rank(a) - rank(b));
  const list = byId("taps");
  if (shown.length !== list.children.length || shown.some((item, at) => item.element !== list.children[at])) replace(list, shown.map((item) => item.element));
  byId("matches").textContent = `${shown.length < ITEMS.length ? `${whole(shown.length)} of ` : ""}${counted(ITEMS.length, "tap")}, in the order of computation`;
}

function markCurrent(name) {
  for (const item of ITEMS) item.anchor.href = hashOf(samePlace(item.name));
  byId("overview-link").href = hashOf(samePlace(null));
  document.querySelector("nav [aria-current]")?.removeAttribute("aria-current");
  (name === null ? byId("overview-link") : ITEMS.find((item) => item.name === name)?.anchor)?.setAttribute("aria-current", "page");
  return revealCurrent(name);
}

const revealCurrent = whenChanged(() => {
  const current = byId("taps").querySelector("[aria-current]");
  if (!current) return;
  // Not `scrollIntoView`, after which Tab would start from here and miss the link that skips the list.
  const [item, list] = [current, byId("taps")].map((element) => element.getBoundingClientRect());
  byId("taps").scrollTop += Math.min(item.top - list.top, 0) + Math.max(item.bottom - list.bottom, 0);
});

// In a narrow window the list is folded away until it is wanted.
const unfoldList = (unfolded) => void (byId("unfold").ariaExpanded = String(unfolded));

function onListKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const searching = event.target === byId("search");
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const links = [...byId("taps").querySelectorAll("a")];
  if (event.key === "/" && !searching) {
    byId("search").focus();
    byId("search").select();
  } else if (event.key === "Enter" && searching) {
    links[0]?.click();
  } else if (move && event.target.closest("nav")) {
    const from = links.includes(event.target) ? links.indexOf(event.target) : links.findIndex((one) => one.dataset.key === `tap ${readAddress().tap}`);
    const next = links[from + move];
    if (next && !searching) next.focus();
    if (next) open(samePlace(ITEMS.find((item) => item.anchor === next).name));
  } else {
    return;
  }
  event.preventDefault();
}

byId("search").addEventListener("input", () => (unfoldList(byId("search").value !== ""), search()));
byId("unfold").addEventListener("click", () => unfoldList(byId("unfold").ariaExpanded !== "true"));
byId("taps").addEventListener("click", () => unfoldList(false));
addEventListener("keydown", onListKey);
