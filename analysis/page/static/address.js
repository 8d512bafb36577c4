// The address says all that is shown, so it can be shared, and Back and Forward need nothing else.
"use strict";

// What tells one record of a step from the others.
const RECORD_KEYS = ["replica", "call", "backward", "worker", "attempt"];
const TEXTS = ["tap", "mode", "map", "as"];
const LISTS = ["zoom", "at"];
// `only` is the one attempt to show. Every link keeps it.
const ADDRESS_KEYS = ["only", "tap", "mode", "step", ...RECORD_KEYS, "map", "as", ...LISTS];
const NO_RECORD = Object.fromEntries([...RECORD_KEYS.slice(1), "at"].map((key) => [key, null]));

// Each key is there, as null if it is absent. `malformed` lists those that could not be read.
function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const address = { malformed: [] };
  for (const key of ADDRESS_KEYS) {
    const text = given.get(key);
    address[key] = TEXTS.includes(key) ? text : null;
    if (!text || TEXTS.includes(key)) continue;
    const numbers = text.split(",").map((word) => (/^-?\d{1,15}$/.test(word) ? Number(word) : NaN));
    const fits = key === "zoom" ? numbers.length === 2 && numbers[0] <= numbers[1] : key === "at" || numbers.length === 1;
    if (fits && !numbers.includes(NaN)) address[key] = LISTS.includes(key) ? numbers : numbers[0];
    else address.malformed.push(`${key}=${text}`);
  }
  return address;
}

function queryOf(address, keys = Object.keys(address)) {
  const given = keys.filter((key) => (address[key] ?? null) !== null);
  return given.map((key) => `${key}=${LISTS.includes(key) ? address[key] : encodeURIComponent(address[key])}`).join("&");
}

const hashOf = (address) => `#${queryOf({ only: RUN?.only, ...address }, ADDRESS_KEYS)}`;
const open = (address) => void (location.hash = hashOf(address));
const change = (changes) => open({ ...readAddress(), ...changes });

const link = (address, key, ...children) => el("a", { href: hashOf(address), key }, children);

// A link within a view, which keeps the rest of the address as it is by the time of the click.
function changeLink(changes, key, ...children) {
  const element = link({ ...readAddress(), ...changes }, key, children);
  element.onpointerdown = element.onfocus = element.onclick = () => void (element.href = hashOf({ ...readAddress(), ...changes }));
  return element;
}

// The address of another tap, or of the overview, at the place in the run that is on show.
function samePlace(name) {
  const { tap, mode: asked, step, replica, zoom } = readAddress();
  const mode = asked ?? tapNamed(tap)?.modes[0] ?? "train";
  const modes = tapNamed(name)?.modes ?? ["train"];
  if (!modes.includes(mode)) return { tap: name }; // each mode counts its own steps
  return { tap: name, mode: mode === modes[0] ? null : mode, step, zoom, replica: name === null ? null : replica };
}

// The fields for the zoom, which do what dragging across a plot does.
function zoomControls() {
  let extent = [0, 0];
  const enter = () => {
    const ends = fields.map(({ input }, at) => (input.value === "" ? extent[at] : Number(input.value)));
    change({ zoom: fields.every(({ input }) => input.value === "") ? null : ends.sort((a, b) => a - b) });
  };
  const fields = [numberField("Zoom from", "zoom from", enter), numberField("to", "zoom to", enter, { ariaLabel: "Zoom to" })];
  const reset = el("button", { type: "button", key: "zoom reset", onclick: () => change({ zoom: null }) }, "Reset zoom");
  function show(zoom, whole) {
    extent = whole;
    fields.forEach((field, at) => (field.show(zoom?.[at] ?? null), (field.input.placeholder = extent[at])));
    reset.ariaDisabled = String(!zoom);
  }
  return { show, element: el("span", { className: "group" }, fields.map((field) => field.element), reset) };
}
