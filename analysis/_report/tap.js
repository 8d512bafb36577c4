// The view of one tap.
"use strict";

function summaryCard(series) {
  const { total } = series;
  const facts = {
    dtype: series.dtype, shape: series.shape, records: whole(total.records),
    steps: `${whole(total.first_step)} to ${whole(total.last_step)}`,
    mean: short(total.mean), std: short(total.std), min: short(total.min), max: short(total.max),
    zeros: total.zeros === null ? "–" : `${short(Math.round(1000 * total.zeros) / 10)}%`,
    NaN: whole(total.nans), Inf: whole(total.infs),
  };
  const entries = Object.entries(facts).map(([term, value]) => el("div", {}, el("dt", {}, term), el("dd", {}, value)));
  return el("section", { className: "card wide" }, el("dl", {}, entries));
}

// The plots that have steps along x, each as [title, note, traces, y axis].
function stepPlots(series) {
  const { x, mean, std, l2, replicas } = series;
  const color = MODE_COLORS[series.mode];
  const offset = (sign, limit, pick) => mean.map((value, at) => (value === null ? null : pick(value + sign * std[at], limit[at])));
  const unseen = { showlegend: false, mode: "lines", line: { width: 0, color } };
  const plots = [
    ["Values", "Drag to zoom, double-click to go back.", [
      band(x, series.min, series.max, "min to max", `${color}38`),
      band(x, offset(-1, series.min, Math.max), offset(1, series.max, Math.min), "mean ± std", `${color}55`),
      line(x, series.max, "max", color, unseen), line(x, mean, "mean", color), line(x, series.min, "min", color, unseen),
    ], {}],
    ["Norm", "L2, of one record", [
      ...(series.total.records > x.length ? [band(x, series.l2_min, series.l2_max, "least to greatest", `${color}38`)] : []),
      line(x, l2, "norm", color),
    ], { type: scaleFor([...series.l2_min, ...series.l2_max]) }],
  ];
  const shares = [["zeros", "zero", color], ["nans", "NaN", themed("bad")], ["infs", "Inf", COLORS[4]]]
    .filter(([key]) => series[key].some(Boolean))
    .map(([key, name, tint]) => line(x, series[key], name, tint, { hovertemplate: "%{y:.3~%}" }));
  if (shares.length) plots.push(["Zeros, NaN and Inf", "share of elements", shares, { tickformat: "~%", rangemode: "tozero" }]);
  if (replicas.length > 1) {
    for (const [key, title] of [["l2", "Norm by replica"], ["mean", "Mean by replica"]]) {
      const lines = replicas.map((one, at) => line(one.x, one[key], one.label, COLORS[at % COLORS.length]));
      plots.push([title, "", lines, { type: scaleFor(replicas.flatMap((one) => one[key])) }]);
    }
  }
  return plots;
}

async function distributionCard(cards, { distribution, mode }) {
  const { steps, lower, upper, centers, shares } = distribution;
  const labels = lower?.map((low, bin) => `${short(low ?? -Infinity)} to ${short(upper[bin] ?? Infinity)}`);
  const { element, body } = card("Distribution", `at ${counted(steps.length, "step")}${labels ? ", in powers of two" : ""}`);
  cards.append(element);
  const x = labels ? labels.map((_, bin) => bin) : centers;
  const ticks = labels && x.filter((bin) => bin % Math.ceil(x.length / 9) === 0);
  // Later steps are drawn darker, over the earlier ones.
  const traces = steps.map((step, at) => {
    const last = at === steps.length - 1;
    const opacity = Math.round(255 * (last ? 1 : 0.2 + (0.5 * at) / steps.length)).toString(16).padStart(2, "0");
    return {
      x, y: shares[at].map((share) => share || null), name: `step ${whole(step)}`, text: labels, mode: "lines+markers",
      marker: { size: at === 0 || last ? 3 : 2 }, showlegend: at === 0 || last,
      line: { shape: "hvh", width: last ? 2 : 1.2, color: at === 0 && !last ? COLORS[7] : `${MODE_COLORS[mode]}${opacity}` },
      hovertemplate: `${labels ? "%{text}" : "%{x:.3~g}"}: %{y:.3~%}`,
    };
  });
  await plot(body, traces, {
    showlegend: true,
    xaxis: labels ? { tickvals: ticks, ticktext: ticks.map((bin) => (lower[bin] ?? upper[bin]).toPrecision(1)), zeroline: false } : {},
    yaxis: { type: scaleFor(traces.flatMap((trace) => trace.y)), tickformat: "~%", rangemode: "tozero" },
  });
}

async function heatMapCard(cards, pictures) {
  const labels = pictures.map((picture) => `step ${whole(picture.step)}`);
  const note = el("span");
  const { element, body } = card("Heat map", note, { wide: true, controls: [choice(labels, labels.at(-1), draw)] });
  cards.append(element);
  // One scale for all steps and panels, so that they can be compared.
  let [zmin, zmax] = [0, 0];
  for (const value of pictures.flatMap((picture) => picture.panels.flatMap((panel) => panel.z.flat()))) {
    [zmin, zmax] = [Math.min(zmin, value), Math.max(zmax, value)];
  }
  const reach = Math.max(-zmin, zmax);
  const colors = zmin < 0 ? { zmin: -reach, zmax: reach, colorscale: SIGNED } : { zmin, zmax, colorscale: "Viridis" };

  async function draw(label) {
    const { panels, rows, columns, caption } = pictures[labels.indexOf(label)];
    note.textContent = caption;
    body.querySelectorAll(".js-plotly-plot").forEach((old) => Plotly.purge(old));
    body.className = panels.length > 1 ? "maps" : "";
    body.replaceChildren(...panels.map(() => el("div")));
    const axis = (title, size) => ({ title: { text: plain(title), standoff: 4 }, showgrid: false, zeroline: false, dtick: size < 12 ? 1 : undefined });
    await Promise.all(panels.map(({ z, title }, at) =>
      plot(body.children[at], [{
        type: "heatmap", z, ...colors, colorbar: { thickness: 8, outlinewidth: 0, exponentformat: "e" },
        hovertemplate: "[%{y}, %{x}]: %{z:.4~g}<extra></extra>",
      }], {
        height: panels.length > 1 ? 230 : Math.min(110 + 18 * z.length, 380),
        title: { text: plain(title), font: { size: 12 } }, margin: { l: 40, r: 10, t: title ? 28 : 12, b: 36 },
        xaxis: axis(columns, z[0].length), yaxis: { ...axis(rows, z.length), autorange: "reversed" },
      }),
    ));
  }
  await draw(labels.at(-1));
}

async function showTap(view, tap, wantedMode) {
  const all = await unpack(tap.packed);
  const series = all.find((one) => one.mode === wantedMode) ?? all[0];
  const findings = DATA.findings.filter((finding) => finding.name === tap.name);
  const modes = choice(all.map((one) => one.mode), series.mode, (mode) => (location.hash = `${addressOf(tap.name)}&mode=${mode}`));
  const cards = el("div", { className: "cards" }, summaryCard(series));
  view.append(
    el("div", { className: "bar" }, el("h2", { className: "name" }, tap.name), el("span", { className: "badge" }, tap.role), el("span", { className: "spacer" }), modes),
    findings.length ? el("div", { className: "cards" }, findingCards(findings, { linked: false })) : "",
    cards,
  );
  const problems = DATA.unreadable.filter(([name]) => name === tap.name);
  if (problems.length) cards.append(unreadableCard(problems));

  const plots = stepPlots(series);
  const odd = (plots.length + (series.distribution ? 1 : 0)) % 2 === 1;
  const targets = [];
  for (const [at, [title, note, traces, yaxis]] of plots.entries()) {
    const { element, body } = card(title, note, { wide: odd && at === 0 });
    cards.append(element);
    const shapes = findingMarks(findings.filter((finding) => finding.mode === series.mode && series.mode !== "eval"));
    targets.push(await plot(body, traces, { hovermode: "x unified", showlegend: true, xaxis: stepAxis(series.axis), yaxis, shapes }));
    if (at === 1 && series.distribution) await distributionCard(cards, series);
  }
  linkSteps(targets);
  if (series.pictures.length) await heatMapCard(cards, series.pictures);
  if (series.span > 1) view.append(el("p", { className: "muted footnote" }, `Each point covers up to ${whole(series.span)} steps. Its band holds their extremes.`));
}
