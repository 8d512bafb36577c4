// Draws the window that records.py cut from a value: a number, a vector, heat maps or colour images, each also as a table.
"use strict";

// The most of the columns and rows that a table shows.
const [TABLE, VECTOR_TABLE] = [[64, 64], 256];
const ARRAYS = { f4: Float32Array, f8: Float64Array, i4: Int32Array, u4: Uint32Array, i8: BigInt64Array, u8: BigUint64Array };

// The fewest digits that tell a float32 from its neighbours, as NumPy prints it.
function float32Text(number) {
  let digits = 1;
  while (digits < 9 && Math.fround(Number(number.toPrecision(digits))) !== number) digits++;
  return figure(number, digits);
}

// The part of a window that is on show. An element's `index` has a place for every axis of the tensor.
// The axes before `firstNamed` are left out of its words.
function partOf(held, dtype, wanted, firstNamed) {
  const { shape, axes, shown, color, names, corner, size, places } = held;
  const data = held.type && new ARRAYS[held.type](bytesOf(held.data).buffer);
  const at = held.at.map((usual, axis) => Math.min(Math.max(wanted?.[axis] ?? usual, corner[axis]), corner[axis] + size[axis] - 1));
  const offset = (index) => index.reduce((sum, place, axis) => sum * size[axis] + place - corner[axis], 0);
  const placesOn = (axis, most) => Array.from({ length: Math.min(most, corner[axis] + size[axis] - at[axis]) }, (_, step) => at[axis] + step);
  function text(index) {
    const item = held.text?.[offset(index)] ?? data[offset(index)];
    if (dtype === "string") return JSON.stringify(item);
    if (dtype === "bool") return item ? "True" : "False";
    return typeof item !== "number" ? String(item) : held.type === "f4" ? float32Text(item) : figure(item, 17);
  }
  const placeText = (axis, place) => (axis === 0 && places ? `${place} at [${places[place - corner[0]].join(", ")}]` : String(place));
  return {
    at, axes, color, names, shape, text, placeText, numeric: Boolean(data), integers: /^[iu]/.test(held.type ?? ""),
    number: (index) => Number(data[offset(index)]),
    drawn: axes.map((axis, order) => placesOn(axis, shown[order])),
    // The index at these places of the columns, rows and panels.
    index: (...chosen) => at.map((place, axis) => chosen[axes.indexOf(axis)] ?? place),
    where: (index, but) => index.flatMap((place, axis) => (axis === but || axis < firstNamed ? [] : [`${names[axis]} ${placeText(axis, place)}`])).join(", "),
  };
}

// Such as "examples 0 to 31 of 64". It names the first axis, and any other that is not shown whole.
function caption({ at, axes, color, names, shape, drawn }) {
  return shape.flatMap((extent, axis) => {
    if (axis === color?.axis) return [];
    const places = drawn[axes.indexOf(axis)] ?? [at[axis]];
    return axis === 0 || places.length < extent ? [`${span(names[axis], places[0], places.at(-1))} of ${whole(extent)}`] : [];
  });
}

const placeAxis = (title, places, more) => ({
  title: { text: plain(title), standoff: 4 }, showgrid: false, zeroline: false, tickformat: "d", ...(places.length < 12 ? { dtick: 1 } : {}), ...more,
});

function plotVector(target, part) {
  const [x] = part.drawn;
  const numbers = x.map((place) => part.number(part.index(place)));
  const tellOf = (places) => (at) => ({ heading: capital(part.where(part.index(places[at]))), text: part.text(part.index(places[at])) });
  const bad = x.filter((_, at) => !Number.isFinite(numbers[at]));
  const y = numbers.map((number) => (Number.isFinite(number) ? number : null));
  const form = x.length <= 128 ? { type: "bar", marker: { color: COLORS[0] } } : { mode: "lines", line: { color: COLORS[0], width: 1, shape: "hvh" } };
  const crosses = { x: bad, y: bad.map(() => 0), mode: "markers", marker: { symbol: "x", size: 9, color: RED }, tell: tellOf(bad) };
  return plot(target, [{ x, y, ...form, tell: tellOf(x) }, ...(bad.length ? [crosses] : [])], {
    height: 200, uirevision: String(part.at), hovermode: "x", showlegend: false, xaxis: placeAxis(part.names[part.axes[0]], x), yaxis: part.integers ? { exponentformat: "none" } : {},
  });
}

// One example in red, green and blue. A pixel with a NaN or Inf is the page's own red.
function colorImage(part, panel, axes) {
  const [[x, y], { axis, low, high }] = [part.drawn, part.color];
  const channels = (column, row) => [0, 1, 2].map((channel) => part.index(column, row, panel).with(axis, channel));
  function pixel(column, row) {
    const numbers = channels(column, row).map(part.number);
    return numbers.every(Number.isFinite) ? numbers.map((number) => Math.round((255 * (number - low)) / (high - low))) : [224, 53, 43];
  }
  const tell = ([row, column]) => {
    const indices = channels(x[column], y[row]);
    return { heading: capital(part.where(indices[0], axis)), text: indices.map(part.text).join(", ") };
  };
  return { type: "image", ...axes, x0: x[0], y0: y[0], z: y.map((row) => x.map((column) => pixel(column, row))), tell };
}

// All panels are one figure with one scale of colours, so that they can be compared.
function plotPlanes(target, part) {
  const [x, y, panels = [undefined]] = part.drawn;
  const planes = panels.map((panel) => y.map((row) => x.map((column) => part.number(part.index(column, row, panel)))));
  let [low, high] = [0, 0];
  for (const number of planes.flat(2)) if (Number.isFinite(number)) [low, high] = [Math.min(low, number), Math.max(high, number)];
  const reach = Math.max(-low, high);
  const across = Math.min(panels.length, target.clientWidth < 640 ? 2 : panels.length > 8 && target.clientWidth > 900 ? 8 : 4);
  const down = Math.ceil(panels.length / across);
  const height = panels.length > 1 ? 60 + (across > 4 ? 125 : 170) * down : Math.min(90 + 18 * y.length, 340);
  const layout = {
    height, uirevision: String(part.at), margin: { l: 40, r: 10, t: panels.length > 1 ? 24 : 8, b: 36 }, annotations: [],
    grid: { rows: down, columns: across, pattern: "independent", xgap: across > 4 ? 0.24 : 0.16, ygap: 0.3 },
    coloraxis: {
      ...(low < 0 ? { cmin: -reach, cmax: reach, colorscale: SIGNED } : { cmin: 0, cmax: high || 1, colorscale: "Viridis" }),
      colorbar: { thickness: 8, outlinewidth: 0, exponentformat: part.integers ? "none" : "e" },
    },
  };
  const traces = planes.flatMap((plane, at) => {
    const suffix = at ? at + 1 : "";
    const shared = { type: "heatmap", x, y, xaxis: `x${suffix}`, yaxis: `y${suffix}` };
    layout[`xaxis${suffix}`] = placeAxis(at >= panels.length - across ? part.names[part.axes[0]] : "", x, { automargin: false, tickangle: 0 });
    layout[`yaxis${suffix}`] = placeAxis(at % across ? "" : part.names[part.axes[1]], y, { autorange: "reversed", automargin: y.at(-1) > 99 });
    if (panels[at] !== undefined) {
      const text = plain(`${part.names[part.axes[2]]} ${panels[at]}`);
      layout.annotations.push({ text, xref: `x${suffix} domain`, yref: `y${suffix} domain`, x: 0.5, y: 1, yanchor: "bottom", showarrow: false });
    }
    const tell = ([row, column]) => {
      const index = part.index(x[column], y[row], panels[at]);
      return { heading: capital(part.where(index)), text: part.text(index) };
    };
    if (part.color) return [colorImage(part, panels[at], { xaxis: shared.xaxis, yaxis: shared.yaxis })];
    const colors = { ...shared, z: plane.map((row) => row.map((number) => (Number.isFinite(number) ? number : null))), coloraxis: "coloraxis" };
    if (plane.every((row) => row.every(Number.isFinite))) return [{ ...colors, tell }];
    const bad = plane.map((row) => row.map((number) => (Number.isFinite(number) ? 0 : 1)));
    return [colors, { ...shared, z: bad, zmin: 0, zmax: 1, colorscale: [[0, CLEAR], [1, RED]], showscale: false, tell }];
  });
  return plot(target, traces, layout);
}

function valuesTable(part) {
  const { axes, names } = part;
  const head = (axis, place) => `${names[axis]} ${part.placeText(axis, place)}`;
  const [x, y] = part.drawn.slice(0, 2).map((places, order) => places.slice(0, axes.length === 1 ? VECTOR_TABLE : TABLE[order]));
  const cut = caption({ ...part, color: null, drawn: [x, y] }).join(", ");
  if (!y) return [muted(capital(cut)), table("Values", [names[axes[0]], "value"], x.map((place) => [part.placeText(axes[0], place), part.text(part.index(place))]))];
  const rows = y.map((row) => [head(axes[1], row), ...x.map((column) => part.text(part.index(column, row)))]);
  return [muted(capital(cut)), table("Values", [names[axes[0]], ...x.map((column) => part.placeText(axes[0], column))], rows)];
}

function placeFields({ at, names, shape }) {
  const fields = shape.flatMap((extent, axis) => {
    if (extent < 2) return [];
    const field = numberField(names[axis], `axis ${axis}`, (place) => change({ at: at.with(axis, place ?? 0) }), { min: 0, max: extent - 1 });
    field.show(at[axis]);
    return [field.element];
  });
  return el("span", { className: "group controls" }, el("span", { className: "muted" }, "Start at"), fields);
}

// Returns what goes above the plot and below it, and a function that draws the plot. With `example`, the window is
// that one example of a cause, and the address does not move it.
function pictureOf({ window: held, dtype, kind }, owner, wanted, example) {
  if (held.shape.includes(0)) return { above: muted(`${capital(owner)} has no elements.`) };
  const part = partOf(held, dtype, wanted, example ? 1 : 0);
  const title = el("b", { className: "caption" }, capital([owner, ...caption(part).slice(example ? 1 : 0)].join(", ")));
  if (!part.axes.length) return { above: el("div", { className: "bar" }, title, el("output", { className: "name" }, part.text(part.at))) };
  const more = held.badRowCount - held.badRows.length;
  const remarks = present([
    held.badRowCount > 0 && `NaN or Inf, in red, is in ${held.places ? "row" : held.names[0]}${held.badRowCount > 1 ? "s" : ""} ${held.badRows.join(", ")}${more ? ` and ${whole(more)} more` : ""}.`,
    held.places && `These are the items that the ${kind} tensor stores, each with its place.`,
    part.color && `The channels are drawn as red, green and blue, from ${figure(part.color.low, 4)} to ${figure(part.color.high, 4)}.`,
    dtype.startsWith("complex") && "The picture shows magnitudes.",
  ]);
  const outside = !SOURCE.served && wanted?.some((place, axis) => place < held.shape[axis] && place !== part.at[axis]);
  return {
    above: [
      el("div", { className: "bar" }, title, !example && placeFields(part)),
      remarks.length > 0 && el("p", { className: "note" }, remarks.join(" ")),
      outside && notice("This file holds only a part of this value. capture view shows all of it."),
    ],
    draw: part.numeric && ((target) => (part.axes.length === 1 ? plotVector : plotPlanes)(target, part)),
    below: fold(example ?? (part.numeric ? "numbers" : "strings"), "As a table", () => valuesTable(part), !part.numeric),
  };
}
