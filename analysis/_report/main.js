// The header, the list of taps, and which view the address names.
"use strict";

const byId = (id) => document.getElementById(id);
const FAULTY = new Set(DATA.findings.map((finding) => finding.name));

function sparkline(heights) {
  const [svg, path] = ["svg", "polyline"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const points = heights.map((height, at) => `${(47 * at) / Math.max(heights.length - 1, 1)},${15 - 0.14 * height}`);
  path.setAttribute("points", points.join(" "));
  svg.append(path);
  return svg;
}

const LINKS = DATA.taps.map(({ name, spark }) =>
  el("a", { href: addressOf(name), className: FAULTY.has(name) ? "faulty" : "" },
    el("span", { className: "name" }, name.split(/(?<=\/)/).flatMap((part) => [part, el("wbr")])),
    sparkline(spark),
  ),
);
const shownLinks = () => LINKS.filter((link) => !link.parentElement.hidden);

// Every word must be in the tap's name, its role, or the rule of one of its findings.
function search() {
  const words = byId("search").value.toLowerCase().split(/[\s*]+/);
  DATA.taps.forEach(({ name, role }, at) => {
    const rules = FAULTY.has(name) ? DATA.findings.filter((finding) => finding.name === name).map((finding) => finding.rule) : [];
    const text = [name, role, ...rules].join(" ").toLowerCase();
    LINKS[at].parentElement.hidden = !words.every((word) => text.includes(word));
  });
  const shown = shownLinks().length;
  byId("matches").textContent = `${shown < LINKS.length ? `${whole(shown)} of ` : ""}${counted(LINKS.length, "tap")}, in the order of computation`;
}

function onKey(event) {
  const searching = event.target === byId("search");
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "/" && !searching) {
    byId("search").focus();
    byId("search").select();
  } else if (event.key === "Enter" && searching) {
    shownLinks()[0]?.click();
  } else if (move && event.target.closest("nav")) {
    const links = shownLinks();
    links[links.findIndex((link) => link.hash === location.hash.split("&")[0]) + move]?.click();
  } else {
    return;
  }
  event.preventDefault();
}

async function show() {
  const view = byId("view");
  const address = new URLSearchParams(location.hash.slice(1));
  const number = TAP_NUMBERS.get(address.get("tap"));
  const current = LINKS[number] ?? byId("overview-link");
  document.querySelector("[aria-current]")?.removeAttribute("aria-current");
  current.setAttribute("aria-current", "page");
  current.scrollIntoView({ block: "nearest" });
  view.querySelectorAll(".js-plotly-plot").forEach((old) => Plotly.purge(old));
  view.replaceChildren();
  view.scrollTop = 0;
  await (number === undefined ? showOverview(view) : showTap(view, DATA.taps[number], address.get("mode")));
}

// One view is drawn at a time. Addresses that were passed over while it drew are skipped.
let drawing = false;
async function follow() {
  if (drawing) return;
  drawing = true;
  delete byId("view").dataset.shows;
  try {
    for (let drawn = null; drawn !== location.hash; ) {
      drawn = location.hash;
      await show();
    }
    byId("view").dataset.shows = location.hash;
  } finally {
    drawing = false;
  }
}

byId("title").textContent = DATA.title;
byId("status").textContent = DATA.state;
byId("status").classList.toggle("good", DATA.state === "complete");
byId("facts").textContent = DATA.facts.join("  ·  ");
Object.assign(byId("finding-count"), {
  textContent: counted(DATA.findings.length, "finding"),
  className: DATA.findings.length ? "badge bad" : "badge good",
});
byId("taps").append(...LINKS.map((link) => el("li", {}, link)));
byId("search").addEventListener("input", search);
addEventListener("keydown", onKey);
addEventListener("hashchange", follow);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", follow);
search();
follow();
