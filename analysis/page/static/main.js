// Shows the view that the address names, keeps the focus across Back and Forward, and follows a served run.
"use strict";

const POLL_MS = 1500;

const [REMARKS, CONTENT] = [el("div"), el("div")];
let view = {};

function unknownTap(name) {
  if (RUN.fingerprinted.includes(name)) {
    return { children: [el("h2", { className: "name", id: "heading", tabIndex: -1 }, name), notice("Only fingerprints were kept of this tap. ", ONLY_FINGERPRINTS)], update() {} };
  }
  const leaf = name.toLowerCase().split("/").filter(Boolean);
  const shared = (tap) => leaf.filter((part) => tap.name.toLowerCase().includes(part)).length;
  const alike = RUN.taps.filter(shared).sort((a, b) => shared(b) - shared(a)).slice(0, 5);
  const children = [
    el("h2", { id: "heading", tabIndex: -1 }, "No such tap"),
    notice("This run has no tap named ", el("span", { className: "name" }, name), "."),
    alike.length > 0 && el("p", {}, "Taps with a similar name: ", alike.map((tap, at) => [at > 0 && ", ", tapLink(tap.name, "similar")])),
  ];
  return { children, update() {} };
}

async function show() {
  const address = { ...readAddress(), hash: location.hash };
  if (address.only !== RUN.only) await showRun(await SOURCE.summary(address.only));
  const tap = address.tap === null ? null : tapNamed(address.tap);
  const mode = tap && (tap.modes.includes(address.mode) ? address.mode : tap.modes[0]);
  const remarks = address.malformed.map((part) => `The address has ${part}, which can't be read and is left out.`);
  if (tap && address.mode !== null && mode !== address.mode) {
    remarks.push(`This tap has no records of the mode "${address.mode}". These are of "${mode}".`);
    address.step = null; // each mode counts its own steps
  }
  replace(REMARKS, remarks.map((text) => notice(text)));
  await markCurrent(address.tap);
  const key = JSON.stringify([address.only, address.tap, mode]);
  if (key !== view.key) {
    view = { key, ...(tap ? tapView(tap.name, mode) : tap === null ? overview() : unknownTap(address.tap)) };
    replace(CONTENT, view.children);
    byId("view").scrollTop = document.documentElement.scrollTop = 0;
  }
  await view.update(address);
}

async function showOrRefuse() {
  try {
    await show();
  } catch (error) {
    if (error instanceof Refusal) {
      replace(REMARKS, notice(error.message));
      // What is on show belongs to an earlier address, and must not pass for this one.
      replace(CONTENT, el("h2", { className: "name", id: "heading", tabIndex: -1 }, readAddress().tap ?? "Overview"));
      view = {};
    } else if (error.name !== "AbortError") throw error;
  }
}

// For each entry of the browser's history, the key of the control that had the focus.
const FOCUS = new Map();
let entry = null;

// Returns what to do about the focus once the entry is drawn.
function enterHistory() {
  const [first, known] = [entry === null, history.state?.entry];
  entry = known ?? `${Date.now()} ${Math.random()}`;
  if (!known) history.replaceState({ entry }, "");
  const remembered = FOCUS.get(entry);
  return () => {
    const lost = document.activeElement === document.body || !document.activeElement.offsetParent;
    if (!focusOn(remembered) && lost && !first) focusOn("heading", { preventScroll: true });
    FOCUS.set(entry, keyOf(document.activeElement));
  };
}

// One view is drawn at a time. Addresses that were passed over while it drew are skipped.
let [drawing, stale, settleFocus] = [false, false, null];
async function redraw() {
  stale = true;
  if (drawing || !RUN) return;
  drawing = true;
  delete byId("view").dataset.shows;
  try {
    let hash;
    while (stale) {
      [stale, hash] = [false, location.hash];
      await showOrRefuse();
    }
    settleFocus?.();
    settleFocus = null;
    byId("view").dataset.shows = hash;
  } finally {
    drawing = false;
  }
}

// A killed job never closes its run, so only this tells it from one that is running.
function showAge() {
  const { latest } = RUN;
  byId("age").hidden = latest === null;
  if (latest === null) return;
  byId("age").textContent = `latest record ${duration(SOURCE.now() - latest)} ${SOURCE.served ? "ago" : "before this report"}`;
  byId("age").title = new Date(1000 * latest).toLocaleString();
}

const drawAttempts = whenChanged((count, opened) => {
  const usual = opened === null ? "as the job went on" : opened === "all" ? "all" : `only ${opened}`;
  const others = Array.from({ length: count }, (_, attempt) => attempt).filter(SOURCE.has);
  replace(byId("attempt"), el("option", { value: "" }, usual), others.map((attempt) => el("option", { value: attempt }, `only ${attempt}`)));
  byId("attempts").hidden = count < 2;
});

let firstOpened;
async function showRun(summary) {
  RUN = summary;
  if (RUN.only === null) firstOpened = RUN.opened;
  byId("title").textContent = RUN.title;
  byId("status").textContent = RUN.state;
  byId("facts").textContent = RUN.facts.join("  ·  ");
  byId("verdict").textContent = RUN.verdict;
  byId("verdict").className = `badge ${RUN.verdict}`;
  showAge();
  await drawAttempts(RUN.attempts, firstOpened);
  byId("attempt").value = RUN.only ?? "";
  await showList();
}

// A closed run is followed too: it may be resumed or overwritten.
async function follow() {
  try {
    // A redraw would end a drag, and a hidden tab has no reader.
    const busy = () => RUN && (document.hidden || document.querySelector(".dragcover"));
    const only = RUN?.only ?? null;
    const summary = busy() ? null : await SOURCE.summary(only, RUN?.version);
    byId("trouble").textContent = "";
    // The reader may have chosen another attempt meanwhile.
    const news = summary && !busy() && only === (RUN?.only ?? null);
    if (news) await showRun(summary);
    if (RUN) showAge();
    if (news || (RUN && !view.key && !busy())) await redraw();
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    byId("trouble").textContent = `Not following. ${error.message}`;
  } finally {
    if (SOURCE.served) setTimeout(follow, POLL_MS);
  }
}

byId("view").replaceChildren(REMARKS, CONTENT);
byId("skip").addEventListener("click", (event) => (event.preventDefault(), focusOn("heading")));
byId("attempt").addEventListener("change", ({ target }) => change({ ...NO_RECORD, only: target.value === "" ? null : Number(target.value) }));
// In a notebook the page has no address of its own, and a link would load the notebook's into its frame.
addEventListener("click", (event) => {
  const anchor = location.protocol === "about:" && !event.defaultPrevented && event.target.closest("a[href]");
  if (!anchor) return;
  event.preventDefault();
  location.hash = anchor.getAttribute("href");
});
addEventListener("focusin", ({ target }) => FOCUS.set(entry, keyOf(target)));
addEventListener("hashchange", () => {
  hideTip();
  SOURCE.abort();
  settleFocus = enterHistory();
  redraw();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
let width = byId("view").clientWidth;
new ResizeObserver(() => width !== (width = byId("view").clientWidth) && redraw()).observe(byId("view"));
settleFocus = enterHistory();
follow();
