// What all plots share.
"use strict";

const COLORS = ["#3b78d8", "#e8842c", "#2e9e6b", "#c9476f", "#8a63c9", "#17a2b8", "#b39b1e", "#7d8796"];
const MODE_COLORS = { train: COLORS[0], eval: COLORS[1], predict: COLORS[2], other: COLORS[4] };
const SIGNED = [[0, "#2563c9"], [0.5, "#f4f4f4"], [1, "#c0362c"]];

// plotly.js comes last in the file, so that the findings show while it loads.
const LOADED = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

async function plot(target, traces, layout = {}) {
  await LOADED;
  const axis = { gridcolor: themed("line"), zerolinecolor: themed("line"), automargin: true, exponentformat: "e", minorloglabels: "complete" };
  return Plotly.react(
    target,
    traces,
    {
      height: 250,
      margin: { l: 48, r: 10, t: 12, b: 36 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { color: themed("muted"), size: 11, family: getComputedStyle(document.body).fontFamily },
      hoverlabel: { bgcolor: themed("card"), bordercolor: themed("line"), font: { color: themed("text") }, namelength: -1 },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      ...layout,
      xaxis: { ...axis, ...layout.xaxis },
      yaxis: { ...axis, ...layout.yaxis },
    },
    { responsive: true, displayModeBar: false, showTips: false },
  );
}

const stepAxis = (title = "step") => ({ title: { text: title, standoff: 4 }, exponentformat: "SI", hoverformat: ",d" });

function line(x, y, name, color, more = {}) {
  const mode = x.length < 30 ? "lines+markers" : "lines";
  return { x, y, name, mode, line: { color, width: 1.6 }, marker: { size: 4 }, hovertemplate: "%{y:.4~g}", ...more };
}

// The area between two lines, which breaks off wherever either has no value.
function band(x, low, high, name, color) {
  const outline = { x: [], y: [] };
  for (let start = 0, end = 0; start < x.length; start = ++end) {
    while (end < x.length && low[end] !== null && high[end] !== null) end++;
    if (end === start) continue;
    outline.x.push(...x.slice(start, end), ...x.slice(start, end).reverse(), null);
    outline.y.push(...low.slice(start, end), ...high.slice(start, end).reverse(), null);
  }
  return { ...outline, name, fill: "toself", fillcolor: color, mode: "lines", line: { color, width: 1.5 }, hoverinfo: "skip" };
}

// A logarithmic axis, where the values are positive and span enough to need one.
function scaleFor(values) {
  const known = values.filter((value) => value !== null);
  const least = Math.min(...known);
  return least > 0 && Math.max(...known) > 30 * least ? "log" : "linear";
}

function findingMarks(findings) {
  return findings
    .filter((finding) => finding.step !== null)
    .map(({ step }) => ({
      type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1,
      line: { color: themed("bad"), width: 1, dash: "dot" },
    }));
}

// Zooming into the steps of one plot zooms the others.
function linkSteps(targets) {
  let following = false;
  for (const target of targets) {
    target.on("plotly_relayout", async (change) => {
      const zoom = Object.fromEntries(Object.entries(change).filter(([key]) => key.startsWith("xaxis.")));
      if (following || !Object.keys(zoom).length) return;
      following = true;
      await Promise.all(targets.filter((other) => other !== target).map((other) => Plotly.relayout(other, zoom)));
      following = false;
    });
  }
}
