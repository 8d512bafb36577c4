// The view of one tap in one mode.
"use strict";

// Figures of all steps together. An extreme links to its record, since a keyboard can't click on a spike.
function totalsList(tap, { total, mode, replicas }) {
  const to = (term, step, replica) => changeLink({ ...NO_RECORD, step, replica: replicas.length > 1 ? (replica ?? null) : null }, `total ${term}`, stepsText(mode, step));
  const extreme = (key) => [figure(total[key]), (total[`${key}_step`] ?? null) !== null && [" at ", to(key, total[`${key}_step`], total[`${key}_replica`])]];
  const firstBad = total.faulty_step ?? total.nonfinite_step;
  const facts = {
    dtype: tap.dtype, records: whole(total.records), replicas: replicas.length > 1 ? `all ${whole(replicas.length)}` : "1",
    [`${STEP_WORDS[mode]}s`]: `${whole(total.first)} to ${whole(total.last)}`,
    mean: figure(total.mean), std: figure(total.std), min: extreme("min"), max: extreme("max"),
    zeros: percent(total.zeros, total.count), "NaN in all steps": whole(total.nans), "Inf in all steps": whole(total.infs),
    ...(firstBad === null ? {} : { "first NaN or Inf": to("NaN", firstBad) }),
  };
  return el("dl", {}, Object.entries(facts).map(([term, value]) => el("div", {}, el("dt", {}, term), el("dd", {}, value))));
}

// The plots that have steps along x, by title. Lines of different replicas are never averaged.
function stepPlots(tap, series, lane, zoom) {
  const { mode } = series;
  const [color, points] = [MODE_COLORS[mode], within((lane ?? {}).points ?? series.all, zoom)];
  const go = (step, replica = readAddress().replica) => change({ ...NO_RECORD, step, replica });
  const goTo = ({ first, last }) => (step, replica) => go(step, replica ?? (first === last && series.replicas.length > 1 ? first : undefined));
  const drawn = curves(series, points, go);
  const width = (one) => one.last - one.first + 1;
  const note = (how) => mergeNote(points, lane ? width(lane) : series.replicas.length, mode, how);
  const lanes = lane ? [lane] : series.lanes.filter((one, at, all) => all.findIndex(({ first }) => first === one.first) === at);
  const byReplica = (key, about) => {
    const traces = lanes.flatMap((one) => curves(series, within(one.points, zoom), goTo(one)).ofRecords(key, one.label, lanes.length > 1 ? COLORS[one.first % COLORS.length] : color));
    const notes = present(lanes.map((one) => mergeNote(within(one.points, zoom), width(one), mode)));
    const shared = lanes.length > 1 && lanes.find((one) => width(one) > 1);
    const merged = shared ? `${capital(shared.label)} share a line. ${notes.at(-1)}` : (notes[0] ?? "");
    return { note: `${about} ${merged}`, traces: [...traces, ...drawn.nonfinite()], yaxis: { type: scaleFor(traces) } };
  };
  const shares = drawn.shares(color);
  return {
    Values: { note: note(), traces: [...drawn.values(color), ...drawn.nonfinite()], yaxis: { type: "linear", ...(/int/.test(tap.dtype) ? { exponentformat: "none" } : {}) } },
    Norm: byReplica("l2", "L2, of one record."),
    "Zeros, NaN and Inf": shares.length > 0 && { note: `Share of elements. ${note("")}`, traces: shares, yaxis: { tickformat: "~%", rangemode: "tozero" } },
    "Mean by replica": lanes.length > 1 && byReplica("mean", ""),
  };
}

function plotDistribution(target, distribution, mode) {
  const { steps, lower, centers, shares } = distribution;
  const labels = lower ? binLabels(distribution) : centers.map((center) => `around ${figure(center, 4)}`);
  // Later steps are drawn darker, over the earlier ones.
  const traces = steps.map((step, at) => {
    const last = at === steps.length - 1;
    const opacity = Math.round(255 * (last ? 1 : 0.2 + (0.5 * at) / steps.length)).toString(16).padStart(2, "0");
    return {
      x: centers ?? labels.map((_, bin) => bin), y: shares[at].map((share) => share || null), name: stepsText(mode, step), mode: "lines+markers",
      marker: { size: at === 0 || last ? 3 : 2 }, showlegend: at === 0 || last,
      line: { shape: "hvh", width: last ? 2 : 1.2, color: at === 0 && !last ? COLORS[7] : `${MODE_COLORS[mode]}${opacity}` },
      tell: (bin) => ({ heading: capital(stepsText(mode, step)), text: `${labels[bin]}: ${percent(shares[at][bin], 1)}` }),
    };
  });
  return plot(target, traces, { showlegend: true, xaxis: lower ? binAxis(distribution) : {}, yaxis: { type: scaleFor(traces), tickformat: "~%", rangemode: "tozero" } });
}

function distributionCard() {
  const { element, note, body } = card("Distribution");
  element.hidden = true;
  const update = whenChanged(async (tap, mode) => {
    let found;
    try {
      found = await SOURCE.distribution({ tap, mode });
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      [element.hidden, body.hidden, note.textContent] = [false, true, error.message];
      return;
    }
    element.hidden = body.hidden = !found;
    if (!found) return;
    const merged = found.records > 1 ? ` Merged: each step's ${whole(found.records)} records, of all replicas, count together.` : "";
    note.textContent = `At ${counted(found.steps.length, STEP_WORDS[mode])}${found.lower ? ", in powers of two" : ""}.${merged}`;
    await plotDistribution(body, found, mode);
  });
  return { element, update };
}

function stepControls(mode) {
  const field = numberField(capital(STEP_WORDS[mode]), "step", (step) => change({ ...NO_RECORD, step }), { min: 0 });
  const buttons = [["Previous step", "‹"], ["Next step", "›"]].map(([name, sign]) => el("button", { type: "button", key: name, ariaLabel: name, title: name }, sign));
  function show(asked, { step, near }) {
    field.show(asked);
    field.input.placeholder = step;
    buttons.forEach((button, at) => {
      button.ariaDisabled = String(near[at] === null);
      button.onclick = () => near[at] !== null && change({ step: near[at] });
    });
  }
  return { show, element: el("span", { className: "group" }, field.element, buttons) };
}

// Lets the browser paint, or carries on in a hidden tab, where it never would.
const painted = () => new Promise((resolve) => (requestAnimationFrame(() => setTimeout(resolve)), setTimeout(resolve, 100)));

function tapView(name, mode) {
  const [modes, findings, remarks] = [el("span", { className: "controls" }), el("div"), el("div")];
  const totals = el("section", { className: "card wide totals", ariaLabel: "All records" });
  const replicas = el("select", { key: "replica", onchange: () => change({ ...NO_RECORD, replica: replicas.value === "" ? null : Number(replicas.value) }) });
  const [step, zoom, record, distribution] = [stepControls(mode), zoomControls(), recordCard(), distributionCard()];
  const plots = Object.fromEntries(["Values", "Norm", "Zeros, NaN and Inf", "Mean by replica"].map((title) => [title, card(title)]));
  const [values, norm, ...further] = Object.values(plots);
  for (const { body } of [values, norm]) body.style.height = "240px";
  for (const { element } of further) element.hidden = true;
  const own = () => RUN.findings.filter((finding) => finding.name === name);
  let series;
  let opened = false;

  const drawHead = whenChanged((all, found, problems) => {
    replace(modes, choice("Mode", all, mode, (chosen) => open({ tap: name, mode: chosen, replica: readAddress().replica })));
    const cards = present([findingCards(found, { overview: false }), unreadableCard(problems)]);
    replace(findings, cards.length > 0 && el("div", { className: "cards" }, cards));
  });
  const drawReplicas = whenChanged((all) =>
    replace(replicas, el("option", { value: "" }, "all"), all.map((replica) => el("option", { value: replica }, replica))),
  );
  const drawPlots = whenChanged(async (replica, range) => {
    series = await seriesFor({ tap: name, mode, replica, zoom: range });
    const lane = replica === null ? null : series.lanes.find(({ first, last }) => first <= replica && replica <= last);
    await drawReplicas(series.replicas);
    replicas.value = replica ?? "";
    zoom.show(range, extentOf(series));
    replace(totals, totalsList(tapNamed(name), series));
    replace(remarks, present([series.refusal, lane === undefined && `Replica ${replica} has no record here, so the plots show all replicas.`]).map((text) => notice(text)));
    for (const [title, wanted] of Object.entries(stepPlots(tapNamed(name), series, lane, range))) {
      const { element, subtitle, note, body } = plots[title];
      element.hidden = !wanted;
      if (!wanted) continue;
      subtitle.textContent = lane?.label ?? "";
      note.textContent = wanted.note;
      await plotCurves(body, wanted.traces, series, range, wanted.yaxis);
    }
  });

  async function update(address) {
    await drawHead(tapNamed(name).modes, own(), RUN.unreadable.filter(([tap]) => tap === name));
    // The record comes first, since it is what a finding or a click has asked for.
    step.show(address.step, await record.update({ ...address, mode }));
    const reveal = !opened && address.step !== null;
    if (reveal) record.element.scrollIntoView({ block: "nearest" });
    await painted();
    record.element.dataset.shows = address.hash;
    await drawPlots(address.replica, address.zoom, look());
    if (reveal) record.element.scrollIntoView({ block: "nearest" });
    opened = true;
    const marks = own().filter(({ opens }) => opens.mode === mode).map(({ opens }) => placeOf(series, opens.step));
    for (const { element, body } of Object.values(plots)) if (!element.hidden) await markSteps(body, marks, placeOf(series, address.step), series);
    await distribution.update(name, mode, look());
  }

  const children = [
    el("div", { className: "pinned" },
      el("div", { className: "bar" }, el("h2", { className: "name", id: "heading", tabIndex: -1 }, name), el("span", { className: "badge" }, tapNamed(name).role), modes),
      el("div", { className: "bar toolbar" }, step.element, el("label", { className: "field" }, "Replica", replicas), zoom.element),
    ),
    remarks,
    findings,
    el("div", { className: "cards" }, totals, values.element, norm.element, record.element, distribution.element, further.map((one) => one.element)),
  ];
  return { update, children };
}
