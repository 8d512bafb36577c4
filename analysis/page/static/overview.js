// The first view: findings, the loss, and the map of layers by steps.
"use strict";

const MOST_LOSSES = 4;

function lossCard(tap, wide) {
  const { element, subtitle, note, body } = card("Loss", { wide });
  subtitle.append(tapLink(tap.name, "loss"));
  let shown;
  const draw = whenChanged(async (zoom) => {
    const all = await Promise.all(tap.modes.map((mode) => seriesFor({ tap: tap.name, mode, zoom })));
    // Only validation that knows its training step shares the axis of training.
    shown = all.filter((series, at) => at === 0 || (series.placed && all[0].mode === "train"));
    const traces = shown.flatMap((series) => {
      const { mode } = series;
      const drawn = curves(series, within(series.all, zoom), (step) => open({ tap: tap.name, mode, step }));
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
    await markSteps(body, RUN.findings.filter(({ name }) => name === tap.name).flatMap(placeOfFinding), placeOf(shown[0], step));
  }
  return { element, update, extent: () => extentOf(shown[0]) };
}

function overview() {
  const [findings, plots] = [el("div"), el("div", { className: "cards" })];
  const step = numberField("Step", "step", (number) => change({ step: number }), { min: 0 });
  const zoom = zoomControls();
  const controls = el("div", { className: "bar toolbar" }, step.element, zoom.element);
  let cards = [];

  const drawFindings = whenChanged(() =>
    replace(findings, el("div", { className: "cards" }, runCards()), RUN.idleRules.length > 0 && muted(`Not judged: ${RUN.idleRules.join(", ")}.`)),
  );
  const makeCards = whenChanged((hasMap, losses) => {
    cards = present([hasMap && mapCard(), losses.map((tap) => lossCard(tap, losses.length === 1))]);
    replace(plots, cards.map((one) => one.element));
    controls.hidden = !cards.length;
  });

  async function update(address) {
    await drawFindings(RUN.findings, RUN.dropped, RUN.unreadable, RUN.missing, RUN.idleRules, RUN.fingerprinted, RUN.taps.length);
    const losses = RUN.taps.filter((tap) => tap.role === "loss").slice(0, MOST_LOSSES);
    await makeCards(RUN.maps.length > 0, losses.map(({ name, modes }) => ({ name, modes })));
    step.show(address.step);
    for (const one of cards) await one.update(address);
    if (cards.length) zoom.show(address.zoom, cards[0].extent());
  }
  return { update, children: [el("h2", { id: "heading", tabIndex: -1 }, "Findings"), findings, controls, plots] };
}
