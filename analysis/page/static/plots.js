// What all plots share: their look, their tooltip, and zooming along steps.
"use strict";

const COLORS = ["#3b78d8", "#e8842c", "#2e9e6b", "#c9476f", "#8a63c9", "#17a2b8", "#b39b1e", "#7d8796"];
const MODE_COLORS = { train: COLORS[0], eval: COLORS[1], predict: COLORS[2], other: COLORS[4] };
// Red is kept for NaN and Inf.
const SIGNED = [[0, "#2563c9"], [0.5, "#f4f4f4"], [1, "#b8700a"]];
const [RED, GREY, CLEAR] = ["#e0352b", "#b4bac4", "rgba(0,0,0,0)"];
const DOUBLE_CLICK_MS = 300;
const AIM = 6; // pixels

// plotly.js comes last in the file, so that the findings show while it loads.
const LOADED = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

// A trace may have `tell`, from a point's index to `{ heading, text, go }`: its tooltip, and what a click does.
async function plot(target, traces, layout = {}) {
  await LOADED;
  // Plotly's axes overflow near the largest float64, and its error would end the whole view.
  if (traces.some(({ x = [], y = [] }) => [...x, ...y].some((number) => Math.abs(number) > 1e305))) {
    Plotly.purge(target);
    return target.replaceChildren(notice("These numbers are too large to be plotted."));
  }
  const axis = { gridcolor: themed("line"), zerolinecolor: themed("line"), automargin: true, exponentformat: "e", minorloglabels: "complete" };
  const axes = Object.keys({ xaxis: 1, yaxis: 1, ...layout }).filter((key) => /^[xy]axis/.test(key));
  const width = Math.max(target.clientWidth, 200);
  // A curve that the reader has hidden stays so as the run grows.
  const groupOf = (trace) => trace.legendgroup ?? trace.name;
  const hidden = new Set(target.data?.filter((trace) => trace.visible === "legendonly").map(groupOf));
  // Plotly would keep the margins that it made for another width.
  if (target.layout && target.layout.width !== width) Plotly.purge(target);
  const fresh = !target.on;
  if (fresh) target.replaceChildren();
  target.style.height = `${layout.height ?? 240}px`;
  await Plotly.react(
    target,
    traces.map((trace) => ({ hoverinfo: trace.tell ? "none" : "skip", visible: hidden.has(groupOf(trace)) ? "legendonly" : true, ...trace })),
    {
      height: 240,
      margin: { l: 44, r: 10, t: 12, b: 36 },
      paper_bgcolor: CLEAR,
      plot_bgcolor: CLEAR,
      font: { color: themed("muted"), size: 11, family: getComputedStyle(document.body).fontFamily },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      ...layout,
      ...Object.fromEntries(axes.map((key) => [key, { ...axis, ...layout[key] }])),
      width,
    },
    { displayModeBar: false, showTips: false, doubleClick: "autosize", doubleClickDelay: DOUBLE_CLICK_MS },
  );
  if (fresh) listen(target);
}

const told = (points) => points.map((point) => point.data.tell?.(point.pointNumber)).filter(Boolean);
const hideTip = () => void (byId("tip").hidden = true);

function showTip({ points, event }) {
  const [tip, found] = [byId("tip"), told(points)];
  tip.replaceChildren(...present(found.map(({ heading, text }, at) => [
    heading !== found[at - 1]?.heading && el("div", { className: "muted" }, heading),
    el("div", {}, text),
  ])));
  tip.hidden = !found.length;
  const place = (at, size, room) => Math.max(at + 14 + size > room ? at - 14 - size : at + 14, 0);
  tip.style.translate = `${place(event.clientX, tip.offsetWidth, innerWidth)}px ${place(event.clientY, tip.offsetHeight, innerHeight)}px`;
}

// What a click on curves means: of the points around it, the one that is nearest on the screen. Plotly offers those that
// are nearest along x, which beside a narrow spike are its neighbours.
function nearestTold(target, { clientX, clientY }) {
  const [layout, box] = [target._fullLayout, target.getBoundingClientRect()];
  let [best, least] = [null, Infinity];
  for (const trace of target.data.filter((one) => one.tell && one.visible === true)) {
    const [xaxis, yaxis] = [layout.xaxis, trace.yaxis ? layout.yaxis2 : layout.yaxis];
    trace.y.forEach((y, at) => {
      const across = box.left + xaxis._offset + xaxis.d2p(trace.x[at]) - clientX;
      // A point further off than the pointer's aim is taken only if none is nearer.
      const far = Math.abs(across) > AIM ? 1e6 * Math.abs(across) : 0;
      const distance = y === null ? NaN : far + Math.hypot(across, box.top + yaxis._offset + yaxis.d2p(y) - clientY);
      if (distance < least) [best, least] = [() => trace.tell(at), distance];
    });
  }
  return best?.();
}

function listen(target) {
  let click;
  target.on("plotly_hover", showTip);
  target.on("plotly_unhover", hideTip);
  target.on("plotly_click", ({ points, event }) => {
    const go = (target.layout.meta?.curves ? nearestTold(target, event) : told(points).find((one) => one.go))?.go;
    clearTimeout(click);
    // In a zoomed plot it may be half of the double click that zooms out.
    if (go && !(event.detail > 1)) click = setTimeout(go, readAddress().zoom ? DOUBLE_CLICK_MS : 0);
  });
  target.on("plotly_doubleclick", () => clearTimeout(click));
  target.on("plotly_relayout", (changed) => {
    if (!target.layout.meta?.steps) return;
    const [low, high] = [changed["xaxis.range[0]"], changed["xaxis.range[1]"]];
    if (changed["xaxis.autorange"]) change({ zoom: null });
    else if (low !== undefined && high !== undefined) change({ zoom: [Math.round(low), Math.round(high)] });
  });
}

// What a drawing depends on beside its data.
const look = () => [RUN.version, byId("view").clientWidth, themed("text")];

// The layout of a plot with steps along x, whose zoom is the address's.
function alongSteps(title, zoom, [first, last]) {
  const [low, high] = zoom ?? [first, last];
  // A little room, so that a spike or a cross at the very end is seen.
  const room = Math.max(zoom ? 0 : (high - low) / 80, 0.5);
  const range = { range: [low - room, high + room], autorange: false };
  const ticks = high - low < 8 ? { dtick: 1 } : {};
  return { meta: { steps: true }, xaxis: { title: { text: title, standoff: 4 }, tickformat: ",d", zeroline: false, ...range, ...ticks } };
}

const axisTitle = ({ mode, placed }) => (placed ? "training step that the validation followed" : mode === "train" ? "training step" : STEP_WORDS[mode]);

// A logarithmic axis, where the values are positive and span enough to need one.
function scaleFor(traces) {
  const known = traces.filter((trace) => !trace.yaxis).flatMap((trace) => trace.y).filter((value) => value !== null);
  const [least, most] = [Math.min, Math.max].map((pick) => known.reduce((a, b) => pick(a, b), known[0]));
  return least > 0 && most > 30 * least ? "log" : "linear";
}

// Upright lines: dotted for findings, dashed where the job restarted, and solid for the chosen step.
function markSteps(target, findings, chosen, { mode, placed }) {
  const [low, high] = target.layout?.xaxis.range ?? [];
  const restarts = RUN.restarts.filter(({ step }) => (mode === "train" || placed) && low < step && step < high);
  const label = (attempt) => ({ text: restarts.length > 6 ? "" : `restart ${attempt}`, textposition: "end", textangle: 0, xanchor: "left", yanchor: "top", font: { size: 10, color: themed("text") } });
  const upright = (x, line) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line });
  const shapes = [
    ...restarts.map(({ attempt, step }) => ({ ...upright(step - 0.5, { color: COLORS[4], width: 1.5, dash: "dash" }), label: label(attempt) })),
    ...findings.filter((x) => x !== null).map((x) => upright(x, { color: themed("bad"), width: 1, dash: "dot" })),
    ...(chosen === null ? [] : [upright(chosen, { color: themed("text"), width: 1 })]),
  ];
  return target.layout && (shapes.length || target.layout.shapes?.length) ? Plotly.relayout(target, { shapes }) : null;
}
