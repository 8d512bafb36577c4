// The first view: findings, the loss, and maps of layers by steps.
"use strict";

const MARKS = ["not recorded", "zero", "NaN or Inf"];

function findingCards(findings, { linked }) {
  const byRule = new Map();
  for (const finding of findings) byRule.set(finding.rule, [...(byRule.get(finding.rule) ?? []), finding]);
  const place = ({ name, step, mode }) => [
    linked && tapLink(name),
    step !== null && el("span", { className: "muted" }, ` at ${mode === "eval" || mode === "predict" ? mode : ""} step ${whole(step)}`),
  ];
  return [...byRule].map(([rule, [first, ...others]], at) =>
    el("section", { className: at % 2 === 0 && at === byRule.size - 1 ? "card finding wide" : "card finding" },
      el("div", { className: "bar" }, el("h3", {}, rule), el("span", {}, place(first))),
      el("p", {}, first.message),
      first.advice && el("p", { className: "muted" }, first.advice),
      others.length > 0 &&
        el("details", {},
          el("summary", {}, counted(others.length, "more tap")),
          others.map((finding) => el("p", {}, place(finding), `: ${finding.message}`)),
        ),
    ),
  );
}

function noFindings() {
  const text = DATA.taps.length || DATA.unreadable.length
    ? "No rule found a fault in the taps listed here."
    : "This run has no records yet, so there is nothing to check.";
  return el("section", { className: "card wide healthy" }, el("h3", {}, "No findings"), el("p", {}, text));
}

function droppedCard() {
  const rows = DATA.dropped.map(([name, count]) => el("p", {}, tapLink(name), `: ${counted(count, "record")}`));
  const total = DATA.dropped.reduce((sum, [, count]) => sum + count, 0);
  return el("section", { className: "card wide finding" },
    el("h3", {}, `${counted(total, "record")} could not be kept`),
    el("details", {}, el("summary", {}, counted(rows.length, "tap")), rows),
  );
}

function unreadableCard(problems) {
  return el("section", { className: "card wide finding" },
    el("h3", {}, "Some values could not be read, and are left out"),
    problems.map(([name, problem]) => el("p", {}, tapLink(name), `: ${problem}`)),
  );
}

function missingCard() {
  return el("section", { className: "card wide finding" },
    el("h3", {}, "Files of the run are missing"),
    DATA.missing.map((file) => el("p", {}, file)),
  );
}

async function lossCard(cards, tap, wide) {
  const series = await unpack(tap.packed);
  const { element, body } = card("Loss", tapLink(tap.name), { wide });
  cards.append(element);
  const shown = series.filter((one) => one.axis === series[0].axis);
  await plot(body, shown.map((one) => line(one.x, one.mean, one.mode, MODE_COLORS[one.mode])), {
    height: 210, hovermode: "x unified", showlegend: true, xaxis: stepAxis(series[0].axis),
    yaxis: { type: scaleFor(shown.flatMap((one) => one.mean)) },
    shapes: findingMarks(DATA.findings.filter((finding) => finding.name === tap.name)),
  });
}

async function mapCard(cards) {
  const titles = DATA.maps.map((map) => map.title);
  const { element, body } = card("Layers by steps", "Grey is zero, red NaN or Inf. Click a row.", {
    wide: true, controls: [choice(titles, titles[0], draw)],
  });
  cards.append(element);

  async function draw(title) {
    const { names, x, powers, marks, unit } = await unpack(DATA.maps[titles.indexOf(title)].packed);
    const rows = names.map((_, row) => row);
    const labelled = rows.filter((row) => row % Math.ceil(rows.length / 45) === 0);
    const label = (name) => plain(name.length > 48 ? `…${name.slice(-47)}` : name);
    // A few outliers must stand out, but not take the whole range of colours.
    const known = Float64Array.from(powers.flat().filter((power) => power !== null)).sort();
    const quantile = (share) => known[Math.round((known.length - 1) * share)] ?? 0;
    const [zmin, zmax] = [Math.max(quantile(0), quantile(0.002) - 1), Math.min(quantile(1), quantile(0.998) + 1)];
    const stride = Math.max(Math.ceil((zmax - zmin) / 8), 1);
    const ticks = [];
    for (let power = Math.ceil(zmin); power <= zmax; power += stride) ticks.push(power);
    if (ticks.length < 2) ticks.splice(0, 1, zmin, zmax);
    const cell = (row, column) => (powers[row][column] === null ? MARKS[marks[row][column]] : short(10 ** powers[row][column]));
    const shared = { type: "heatmap", x, y: rows };
    await plot(body, [
      { ...shared, z: marks.map((row) => row.map((mark) => mark || null)), zmin: 1, zmax: 2, colorscale: [[0, "#b4bac4"], [1, "#e0352b"]], showscale: false, hoverinfo: "skip" },
      {
        ...shared, z: powers, zmin, zmax, colorscale: "Viridis",
        text: rows.map((row) => x.map((_, column) => `${plain(names[row])}<br>${cell(row, column)}`)),
        hovertemplate: "%{text}<br>step %{x:,d}<extra></extra>",
        colorbar: { title: { text: unit, side: "right" }, thickness: 10, outlinewidth: 0, tickvals: ticks, ticktext: ticks.map((power) => (Number.isInteger(power) ? `1e${power}` : short(10 ** power))) },
      },
    ], {
      height: Math.min(Math.max(70 + 20 * rows.length, 170), 720),
      xaxis: { ...stepAxis(), showgrid: false, zeroline: false },
      yaxis: { autorange: "reversed", showgrid: false, zeroline: false, tickvals: labelled, ticktext: labelled.map((row) => label(names[row])) },
    });
    body.removeAllListeners("plotly_click");
    body.on("plotly_click", ({ points }) => (location.hash = addressOf(names[points[0].y])));
  }
  await draw(titles[0]);
}

async function showOverview(view) {
  const cards = el("div", { className: "cards" }, DATA.findings.length ? findingCards(DATA.findings, { linked: true }) : noFindings());
  if (DATA.dropped.length) cards.append(droppedCard());
  if (DATA.unreadable.length) cards.append(unreadableCard(DATA.unreadable));
  if (DATA.missing.length) cards.append(missingCard());
  const idle = DATA.idleRules.length ? [el("p", { className: "muted" }, `No taps to judge: ${DATA.idleRules.join(", ")}.`)] : [];
  const plots = el("div", { className: "cards" });
  view.append(el("h2", {}, "Findings"), cards, ...idle, plots);
  const losses = DATA.taps.filter((tap) => tap.role === "loss").slice(0, 4);
  if (DATA.maps.length) await mapCard(plots);
  for (const tap of losses) await lossCard(plots, tap, losses.length === 1);
}
