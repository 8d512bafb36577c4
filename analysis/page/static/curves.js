// Turns the points of a series into traces. An extreme is always drawn at its own step, and a mean says that it is one.
"use strict";

const isMerged = (points) => points.some((point) => point.records > 1);
const extentOf = ({ total }) => [total.x, total.until];

// The points of a zoom, and one more on each side so that the lines reach the edges.
function within(points, zoom) {
  if (!zoom) return points;
  return points.filter((_, at) => (points[at + 1] ?? points[at]).until >= zoom[0] && (points[at - 1] ?? points[at]).x <= zoom[1]);
}

// Where a step of a series lies along x, or null if it is outside the series.
function placeOf({ placed, all, total }, step) {
  if (step === null || step < total.first || step > total.last) return null;
  return placed ? (all.find((point) => point.first <= step && step <= point.last)?.x ?? null) : step;
}

// What a plot says of itself where a point is more than one record. `replicas` is how many a line holds.
function mergeNote(points, replicas, mode, how = "The line is their mean, and the band keeps their extremes.") {
  if (!isMerged(points)) return "";
  const most = (measure) => Math.max(...points.map(measure));
  const steps = most((point) => Math.min(point.last - point.first + 1, point.records));
  const parts = present([replicas > 1 && counted(replicas, "replica"), steps > 1 && `up to ${counted(steps, STEP_WORDS[mode])}`]);
  return `Merged: each point holds ${parts.join(" and ") || `up to ${counted(most((point) => point.records), "call")}`}. ${how}`;
}

// The area between two lines, which breaks off wherever either has no value.
function band(low, high, name, color) {
  const outline = { x: [], y: [] };
  for (let start = 0, end = 0; start < low.y.length; start = ++end) {
    while (end < low.y.length && low.y[end] !== null && high.y[end] !== null) end++;
    if (end === start) continue;
    for (const axis of ["x", "y"]) outline[axis].push(...low[axis].slice(start, end), ...high[axis].slice(start, end).reverse(), null);
  }
  return { ...outline, name, fill: "toself", fillcolor: color, mode: "lines", line: { color, width: 1.5 } };
}

// The traces of some points of a series. `go` opens the record of a step, and of a replica if one is meant.
function curves({ mode, placed, replicas }, points, go) {
  const heading = (point) => {
    const after = placed ? `, after ${span("training step", point.x, point.until)}` : "";
    return capital(`${stepsText(mode, point.first, point.last)}${after}${point.records > 1 ? ` · ${counted(point.records, "record")} merged` : ""}`);
  };
  const xOf = (point, step) => (placed ? (point.x + point.until) / 2 : step);

  // A merged point leads to its most extreme record, since that is what made it stand out.
  function line(name, color, valueOf, words = (point) => figure(valueOf(point)), stepOf = (point) => point.l2_high_step) {
    const y = points.map(valueOf);
    // A point between two gaps has no line to show it.
    const size = y.map((_, at) => (y.length < 30 || ((y[at - 1] ?? null) === null && (y[at + 1] ?? null) === null) ? 4 : 0));
    return {
      x: points.map((point) => (point.x + point.until) / 2), y, name, line: { color, width: 1.6 },
      ...(size.some((dot, at) => dot && y[at] !== null) ? { mode: "lines+markers", marker: { size, opacity: 1, line: { width: 0 } } } : { mode: "lines" }),
      tell: (at) => ({ heading: heading(points[at]), text: `${name}: ${words(points[at])}`, go: () => go(stepOf(points[at]) ?? points[at].first) }),
    };
  }

  // The edge of a band: each point's lowest or highest record.
  function extreme(name, color, key) {
    const stepOf = (point) => point[`${key}_step`] ?? point.first;
    const valueOf = (point) => point[key] ?? (point.records === 1 ? point[key.split("_")[0]] : null);
    const replicaOf = (point) => (replicas.length > 1 ? (point[`${key}_replica`] ?? undefined) : undefined);
    const words = (point) => figure(valueOf(point)) + (point.first < point.last ? ` at ${stepsText(mode, stepOf(point))}` : "");
    return {
      x: points.map((point) => xOf(point, stepOf(point))), y: points.map(valueOf), name, mode: "lines", showlegend: false,
      line: { color: `${color}99`, width: 0.7 },
      tell: (at) => ({ heading: heading(points[at]), text: `${name}: ${words(points[at])}`, go: () => go(stepOf(points[at]), replicaOf(points[at])) }),
    };
  }

  // A figure of which each record has one: `mean` or `l2`.
  function ofRecords(key, name, color) {
    const words = (point) => figure(point[key]) + (point.records > 1 ? " on average" : "");
    const middle = line(name, color, (point) => point[key], words);
    if (!isMerged(points)) return [middle];
    const [low, high] = [extreme(`${name}, lowest`, color, `${key}_low`), extreme(`${name}, highest`, color, `${key}_high`)];
    return [{ ...band(low, high, "", `${color}30`), showlegend: false }, high, middle, low].map((trace) => ({ ...trace, legendgroup: name }));
  }

  function values(color) {
    const [low, high, mean] = [extreme("min", color, "min"), extreme("max", color, "max"), line("mean", color, (point) => point.mean)];
    const spread = (sign, pick, limit) => ({ x: mean.x, y: points.map((point) => (point.mean === null ? null : pick(point.mean + sign * point.std, point[limit]))) });
    return [band(low, high, "min to max", `${color}30`), band(spread(-1, Math.max, "min"), spread(1, Math.min, "max"), "mean ± std", `${color}50`), high, mean, low];
  }

  function shares(color) {
    return [["zeros", "zero", color], ["nans", "NaN", RED], ["infs", "Inf", COLORS[4]]]
      .filter(([key]) => points.some((point) => point[key]))
      .map(([key, name, tint]) =>
        line(name, tint, (point) => (point.count ? point[key] / point.count : null), (point) => `${whole(point[key])} of ${whole(point.count)} (${percent(point[key], point.count)})`, (point) => (key === "zeros" ? null : point.nonfinite_step)),
      );
  }

  // Statistics leave NaN and Inf out, so without these crosses a curve would look healthy.
  function nonfinite() {
    const kinds = [["NaN or Inf", RED, true], ["expected NaN or Inf", GREY, false]];
    return kinds.flatMap(([name, color, faulty]) => {
      const marked = points.filter((point) => point.nonfinite_step !== null && (point.faulty_step !== null) === faulty);
      const stepOf = (point) => point.faulty_step ?? point.nonfinite_step;
      const text = (point) => `${nonfiniteText(point)} ${point.first < point.last ? "first " : ""}at ${stepsText(mode, stepOf(point))}${faulty ? "" : ", as expected"}`;
      const trace = {
        x: marked.map((point) => xOf(point, stepOf(point))), y: marked.map(() => 0.97), yaxis: "y2", name, mode: "markers", legendgroup: name,
        marker: { symbol: "x", size: 8, color }, cliponaxis: true,
        tell: (at) => ({ heading: heading(marked[at]), text: text(marked[at]), go: () => go(stepOf(marked[at])) }),
      };
      return marked.length ? [trace] : [];
    });
  }

  return { ofRecords, values, shares, nonfinite };
}

// Draws such traces. Pointing takes all that lie at one step, or the nearest point where they don't share steps.
function plotCurves(target, traces, series, zoom, yaxis = {}) {
  const aligned = new Set(traces.filter((trace) => trace.tell && !trace.yaxis).map((trace) => String(trace.x))).size === 1;
  const steps = alongSteps(axisTitle(series), zoom, extentOf(series));
  const crosses = traces.some((trace) => trace.yaxis) ? { yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true } } : {};
  const named = traces.map((trace, at) => (trace.yaxis ? { ...trace, showlegend: traces.findIndex(({ name }) => name === trace.name) === at } : trace));
  return plot(target, named, {
    ...steps, ...crosses, meta: { steps: true, curves: true }, showlegend: true, hovermode: aligned ? "x" : "closest", hoverdistance: aligned ? 20 : 60,
    xaxis: { ...steps.xaxis, showspikes: true, spikemode: "across", spikethickness: -2, spikedash: "solid", spikecolor: themed("line") },
    yaxis: { fixedrange: true, autorange: true, ...yaxis },
  });
}
