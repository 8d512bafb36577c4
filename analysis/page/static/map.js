// The map of layers by steps, as a picture or as a table.
"use strict";

const MEASURES = { l2: "L2 norm", rms: "RMS" };
// In a narrower card, names go above their rows: beside them they would leave no room for the map.
const NAMES_BESIDE = 760;

const isBad = (cell) => cell.faulty_step !== null || (cell.high === null && cell.nonfinite_step !== null);
const cellReplica = (cell, side = "high") => (RUN.replicas > 1 ? cell[`${side}_replica`] : null);
const cellStep = (cell) => (isBad(cell) ? (cell.faulty_step ?? cell.nonfinite_step) : (cell.high_step ?? cell.first));

function mapOf(document) {
  const rowOf = (row) => {
    const cells = document.x.map(() => null);
    for (const cell of pointsOf(row, ({ column }) => document.x[column])) cells[cell.column] = cell;
    return { name: row.name, cells };
  };
  return { ...document, rows: document.rows.map(rowOf) };
}

function cellText(cell, mode) {
  if (!cell) return "not recorded";
  const at = (step) => (cell.first < cell.last ? ` at ${stepsText(mode, step)}` : "");
  if (isBad(cell)) return `${nonfiniteText(cell)}${at(cellStep(cell))}`;
  const expected = cell.nonfinite_step === null ? "" : `, without the expected ${nonfiniteText(cell)}`;
  const merged = cell.records > 1 ? `, the highest of ${whole(cell.records)} records (lowest ${figure(cell.low)})` : "";
  return `${figure(cell.high)}${at(cellStep(cell))}${merged}${expected}`;
}

function colorScale(powers, measure, beside) {
  // A few outliers must stand out, but not take the whole range of colours.
  const known = Float64Array.from(powers.flat().filter((power) => power !== null)).sort();
  const quantile = (share) => known[Math.round((known.length - 1) * share)] ?? 0;
  const [zmin, zmax] = [Math.max(quantile(0), quantile(0.01) - 1), Math.min(quantile(1), quantile(0.998) + 1)];
  const ticks = [];
  for (let power = Math.ceil(zmin); power <= zmax; power += Math.max(Math.ceil((zmax - zmin) / 5), 1)) ticks.push(power);
  if (ticks.length < 2) ticks.splice(0, 1, zmin, zmax);
  const colorbar = {
    thickness: 10, outlinewidth: 0, tickvals: ticks, ticktext: ticks.map((power) => (Number.isInteger(power) ? `1e${power}` : figure(10 ** power, 3))),
    ...(beside ? { title: { text: MEASURES[measure], side: "right" } } : { orientation: "h", y: 1, yanchor: "bottom", ypad: 4, xpad: 20 }),
  };
  return { zmin, zmax, colorscale: "Viridis", colorbar, showscale: known.length > 0 };
}

function plotMap(target, map, zoom) {
  const beside = target.clientWidth >= NAMES_BESIDE;
  const every = Math.ceil(map.rows.length / (beside ? 45 : 30));
  // From the top down. A line with no cells is room for a name.
  const lines = map.rows.flatMap((row, at) => (beside || at % every ? [{ ...row, named: beside && at % every === 0 }] : [{ name: row.name, named: true }, row]));
  const y = [0];
  for (const line of lines) y.push(y.at(-1) + (line.cells ? Math.max((beside ? 20 : 16) / every, 1) : 17));
  const named = lines.flatMap((line, at) => (line.named ? [{ name: line.name, y: (y[at] + y[at + 1]) / 2 }] : []));
  const most = beside ? 44 : Math.floor(target.clientWidth / 7);
  const label = (name) => plain(name.length > most ? `…${name.slice(1 - most)}` : name);
  const each = (valueOf) => lines.map((line) => map.x.map((_, column) => valueOf(line.cells?.[column])));
  const powers = each((cell) => (cell?.high && !isBad(cell) ? Math.log10(cell.high) : null));
  // The last column is as wide as the one before it, or a sparsely recorded run would hide its latest step.
  const end = Math.max(map.end + 1, 2 * map.x.at(-1) - (map.x.at(-2) ?? map.x.at(-1)));
  const shared = { type: "heatmap", x: [...map.x, end].map((edge) => edge - 0.5), y };

  function tell([row, column]) {
    const { name, cells } = lines[row];
    if (!cells) return null;
    const cell = cells[column];
    const steps = cell ? stepsText(map.mode, cell.first, cell.last) : span("step", map.x[column]);
    return { heading: `${name} · ${steps}`, text: cellText(cell, map.mode), go: () => open({ tap: name, mode: map.mode, step: cell && cellStep(cell), replica: cell && !isBad(cell) ? cellReplica(cell) : null }) };
  }

  const steps = alongSteps(axisTitle(map), zoom, [map.x[0], end - 1]);
  return plot(target, [
    { ...shared, z: each((cell) => (!cell ? 0 : isBad(cell) ? 2 : cell.high === 0 ? 1 : 0)), zmin: 0, zmax: 2, colorscale: [[0, CLEAR], [0.5, GREY], [1, RED]], showscale: false, tell },
    { ...shared, z: powers, ...colorScale(powers, map.measure, beside) },
  ], {
    ...steps,
    height: Math.max(y.at(-1), beside ? 120 : 60) + (beside ? 48 : 84),
    margin: { l: 4, r: 12, t: beside ? 8 : 44, b: 38 },
    xaxis: { ...steps.xaxis, showgrid: false },
    yaxis: { range: [y.at(-1), 0], fixedrange: true, showgrid: false, zeroline: false, visible: beside, ticks: "", tickvals: named.map((one) => one.y), ticktext: named.map((one) => `${label(one.name)} `) },
    annotations: beside ? [] : named.map((one) => ({ text: label(one.name), y: one.y, x: 0, xref: "paper", xanchor: "left", showarrow: false })),
  });
}

function mapTable(map, zoom, step) {
  const inZoom = (column) => !zoom || ((map.x[column + 1] ?? map.end + 1) > zoom[0] && map.x[column] <= zoom[1]);
  const rows = map.rows.map(({ name, cells: all }) => {
    const cells = all.filter((cell, column) => cell && inZoom(column));
    const to = (kind, at, text, replica) => link({ tap: name, mode: map.mode, step: at, replica }, `map ${kind} ${name}`, text);
    const best = (side, sign) => {
      const cell = cells.filter((one) => one[side] !== null).sort((a, b) => sign * (a[side] - b[side]))[0];
      return cell ? to(side, cell[`${side}_step`], `${figure(cell[side])} at ${stepsText(map.mode, cell[`${side}_step`])}`, cellReplica(cell, side)) : "–";
    };
    const chosen = step === null ? cells.at(-1) : all.find((cell) => cell && cell.first <= step && step <= cell.last);
    const bad = cells.find(isBad);
    return [
      to("name", step, el("span", { className: "name" }, name)),
      cellText(chosen, map.mode), best("low", 1), best("high", -1),
      bad ? to("bad", cellStep(bad), `${nonfiniteText(bad)} at ${stepsText(map.mode, cellStep(bad))}`) : "–",
    ];
  });
  const heads = ["Tap", `${MEASURES[map.measure]}, ${step === null ? "latest" : `at ${stepsText(map.mode, step)}`}`, "Lowest", "Highest", "First NaN or Inf"];
  return table("Layers by steps", heads, rows);
}

function mapCard() {
  const { element, controls, note, body } = card("Layers by steps", { wide: true });
  const picture = el("div");
  let map;
  const load = whenChanged(async (title, zoom) => (map = mapOf(await SOURCE.map(title, zoom))));
  const drawPicture = whenChanged((_title, zoom) => plotMap(picture, map, zoom));
  const drawTable = whenChanged((_title, zoom, step) => replace(rows, mapTable(map, zoom, step)));
  const rows = el("div", { className: "tall" });
  body.append(picture, rows);

  async function update({ map: wanted, as, zoom, step }) {
    const title = RUN.maps.includes(wanted) ? wanted : RUN.maps[0];
    const tabled = as === "table";
    replace(controls,
      choice("Map", RUN.maps, title, (chosen) => change({ map: chosen })),
      choice("Form", ["Picture", "Table"], tabled ? "Table" : "Picture", (chosen) => change({ as: chosen === "Table" ? "table" : null })),
    );
    await load(title, zoom, RUN.version);
    const shown = (cell) => cell && (!zoom || map.placed || (cell.last >= zoom[0] && cell.first <= zoom[1]));
    const cells = map.rows.flatMap((row) => row.cells.filter(shown));
    const most = cells.reduce((found, cell) => Math.max(found, cell.records), 0);
    note.textContent = present([
      `${MEASURES[map.measure]} of a record.`,
      most > 1 && `Merged: each cell shows the highest of up to ${whole(most)} records, over replicas and steps.`,
      zoom && !SOURCE.served && cells.some((cell) => cell.first < cell.last) && "capture view shows single steps.",
      map.refusal,
      !tabled && "Grey is zero, red NaN or Inf. Click a cell to open its record.",
    ]).join(" ");
    [picture.hidden, rows.hidden] = [tabled, !tabled];
    if (tabled) return drawTable(title, zoom, step, RUN.version);
    await drawPicture(title, zoom, look());
    await markSteps(picture, [], !map.placed && step >= map.x[0] && step <= map.end ? step : null, map);
  }
  return { element, update, extent: () => map.extent };
}
