// The first view: the verdict and its causes, the layers, the loss, and the map of layers by steps.
"use strict";

const MOST_LOSSES = 4;

function lossCard(tap) {
  const { element, subtitle, note, body } = card("Loss");
  subtitle.append(tapLink(tap.name, "loss"));
  let shown;
  const draw = whenChanged(async (zoom) => {
    const all = await Promise.all(tapNamed(tap.name).modes.map((mode) => seriesFor({ tap: tap.name, mode, zoom })));
    // Only validation that knows its training step shares the axis of training.
    shown = all.filter((series, at) => at === 0 || (series.placed && all[0].mode === "train"));
    const traces = shown.flatMap((series) => {
      const { mode } = series;
      const drawn = curves(series, within(series.all, zoom), (step, replica) => open({ tap: tap.name, mode, step, replica }));
      return [...drawn.ofRecords("mean", mode === "eval" ? "validation" : mode, MODE_COLORS[mode]), ...drawn.nonfinite()];
    });
    const notes = present(shown.map((series) => mergeNote(within(series.all, zoom), series.replicas.length, series.mode, "")));
    note.textContent = present([
      notes.map((text, at) => (at ? text.replace("Merged: each", "In validation each") : text)),
      notes.length > 0 && "A line is the mean, and its band keeps the extremes.",
      all[0].refusal,
    ]).join(" ");
    await plotCurves(body, traces, shown[0], zoom, { type: scaleFor(traces) });
  });
  async function update({ zoom, step }) {
    await draw(zoom, look());
    const placeOfFinding = ({ mode, step: at }) => shown.filter((series) => series.mode === mode).map((series) => placeOf(series, at));
    await markSteps(body, RUN.findings.filter(({ name }) => name === tap.name).flatMap(placeOfFinding), placeOf(shown[0], step), shown[0]);
  }
  return { element, update, extent: () => extentOf(shown[0]) };
}

function overview() {
  const [findings, plots] = [el("div"), el("div", { className: "cards" })];
  const step = numberField("Step", "step", (number) => change({ step: number }), { min: 0 });
  const zoom = zoomControls();
  const controls = el("div", { className: "bar toolbar pinned" }, step.element, zoom.element);
  let cards = [];

  const drawFindings = whenChanged(() => replace(findings, el("div", { className: "cards" }, runCards())));
  // A card outlives the coming of another, with all that the reader has done to it.
  const made = new Map();
  const once = (key, make) => made.get(key) ?? made.set(key, make()).get(key);
  const makeCards = whenChanged((hasMap, losses) => {
    const curves = losses.map((name) => once(name, () => lossCard(tapNamed(name))));
    for (const one of curves) one.element.classList.toggle("wide", curves.length === 1);
    cards = present([curves, hasMap && once(null, mapCard)]);
    replace(plots, cards.map((one) => one.element));
    controls.hidden = !cards.length;
  });

  async function update(address) {
    [heading.textContent, heading.className] = [RUN.headline, `verdict ${RUN.verdict}`];
    const { facts, latest, taps, version, ...drawn } = RUN;
    await drawFindings(drawn, taps.length, look().slice(1));
    await drawExamples(findings);
    await makeCards(RUN.maps.length > 0, RUN.taps.filter((tap) => tap.role === "loss").slice(0, MOST_LOSSES).map(({ name }) => name));
    step.show(address.step);
    for (const one of cards) await one.update(address);
    if (cards.length) zoom.show(address.zoom, cards[0].extent());
  }
  const heading = el("h2", { id: "heading", tabIndex: -1 });
  return { update, children: [heading, findings, controls, plots] };
}
