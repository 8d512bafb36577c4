// The card for one step of a tap: a row for each of its records, and the value of the chosen one.
"use strict";

const STATISTICS = ["mean", "std", "min", "max", "L2 norm", "zeros", "NaN", "Inf"];

// As `chosen` in records.py.
function chosenRecord(records, address) {
  const matching = records.filter((record) => RECORD_KEYS.every((key) => address[key] === null || record[key] === address[key]));
  return matching.find((record) => record.nonfinite === "found") ?? matching[0];
}

function statisticCells(one, digits) {
  if (one.count === null) return STATISTICS.map(() => "–");
  const norm = one.records > 1 ? `${figure(one.l2_low)} to ${figure(one.l2_high)}` : figure(one.mean === null ? null : one.l2, digits);
  const count = (number) => (number ? el("span", { className: "bad" }, whole(number)) : "0");
  return [...["mean", "std", "min", "max"].map((key) => figure(one[key], digits)), norm, percent(one.zeros, one.count), count(one.nans), count(one.infs)];
}

const binLabels = ({ lower, upper }) => lower.map((low, bin) => (low === upper[bin] ? "0" : `${figure(low ?? -Infinity)} to ${figure(upper[bin] ?? Infinity)}`));

function binAxis({ lower, upper }) {
  const ticks = lower.map((_, bin) => bin).filter((bin) => bin % Math.ceil(lower.length / 7) === 0);
  return { tickvals: ticks, ticktext: ticks.map((bin) => figure(lower[bin] ?? upper[bin], 2)), zeroline: false };
}

function histogramOf({ histogram }, owner) {
  const labels = binLabels(histogram);
  const tell = (bin) => ({ heading: labels[bin], text: counted(histogram.counts[bin], "element") });
  return {
    above: el("div", { className: "bar" }, el("b", { className: "caption" }, capital(owner)), el("span", { className: "note" }, "Only statistics were kept. This is its histogram, in powers of two.")),
    draw: (target) => plot(target, [{ type: "bar", y: histogram.counts, marker: { color: COLORS[0] }, tell }], { height: 150, hovermode: "x", xaxis: binAxis(histogram), margin: { l: 44, r: 10, t: 8, b: 20 } }),
    below: fold("bins", "As a table", () => table("Histogram", ["bin", "elements"], labels.map((label, bin) => [label, whole(histogram.counts[bin])]))),
  };
}

// Where else to look, for a step that has nothing to draw.
function elsewhere({ step, near, nearValues, records, covering }, { mode }, offered) {
  const links = (steps) => present(steps).map((one, at) => [at > 0 && ", ", changeLink({ ...NO_RECORD, step: one }, `near ${one}`, whole(one))]);
  const others = present(nearValues).filter((one) => one !== step);
  const word = STEP_WORDS[mode];
  return [
    !records.length && !covering?.length && present(near).length > 0 && [` The nearest ${word}s: `, links(near), "."],
    (records.length > 0 || covering?.length > 0) && others.length > 0 && [SOURCE.served ? ` The nearest ${word}s with values: ` : ` This file draws these ${word}s: `, links(others), "."],
    offered && [" Use ", el("code", {}, `capture report --step ${step}`), " to add it, or ", el("code", {}, "capture view"), " to see any step."],
  ];
}

const GAVE_WAY = "The run reached its max_size, so the values of this step gave way to later ones. Their statistics are left.";

// Where a cause names examples of this record's batch by other numbers than the picture does.
function otherNumbers({ replica }, { mode }, step) {
  const examples = RUN.findings.filter((one) => one.mode === mode && one.step === step).flatMap((one) => one.examples);
  const own = examples.filter((one) => one.replica === replica).slice(0, MOST_EXAMPLES);
  return own.length > 0 && el("p", { className: "note" }, `The cause names: ${own.map(exampleText).join("; ")}.`);
}

function recordParts(found, address) {
  const { step, records, count, covering, gaveWay } = found;
  const at = stepsText(address.mode, step);
  if (covering?.length) {
    const title = ({ lane, first, last, records: merged }) => (merged > 1 ? `${lane.label}, ${stepsText(address.mode, first, last)}: ${whole(merged)} records merged` : lane.label);
    const current = address.replica === null ? -1 : covering.findIndex(({ lane }) => lane.first <= address.replica && address.replica <= lane.last);
    return {
      rows: table("Records", ["Record", ...STATISTICS], covering.map((point) => [title(point), ...statisticCells(point)]), current),
      above: muted(gaveWay ? GAVE_WAY : `This file holds no values of ${at}.`, elsewhere(found, address, !gaveWay)),
    };
  }
  if (!records.length) return { above: notice(`This tap has no record at ${at}.`, elsewhere(found, address, false)) };

  const keys = RECORD_KEYS.filter((key) => key === "replica" || records.some((record) => record[key] !== records[0][key]));
  const nameOf = (record) => keys.map((key) => `${key} ${record[key]}`).join(", ");
  const linkTo = (record) => changeLink({ ...NO_RECORD, step, ...Object.fromEntries(keys.map((key) => [key, record[key]])) }, `record ${nameOf(record)}`, nameOf(record));
  const chosen = chosenRecord(records, address);
  const cells = (record) => [linkTo(record), `(${JSON.parse(record.shape).join(", ")})`, ...statisticCells(record, 6)];
  const rows = [table("Records", ["Record", "shape", ...STATISTICS], records.map(cells), records.indexOf(chosen))];
  if (count > records.length) {
    const call = numberField("Call", "call", (number) => change({ call: number }), { min: 0 });
    call.show(address.call);
    rows.push(el("div", { className: "bar" }, muted(`${whole(records.length)} of this step's ${whole(count)} records are listed.`), SOURCE.served && call.element));
  }
  if (!chosen) {
    const wanted = RECORD_KEYS.filter((key) => address[key] !== null).map((key) => `${key} ${address[key]}`).join(", ");
    return { rows, above: notice(`No record ${count > records.length && !SOURCE.served ? "in this file " : ""}at ${at} has ${wanted}.`) };
  }
  if (chosen.window) return { rows: [rows, otherNumbers(chosen, address, step)], ...pictureOf(chosen, nameOf(chosen), address.at) };
  if (chosen.histogram) return { rows: [rows, gaveWay && muted(GAVE_WAY, elsewhere(found, address, false))], ...histogramOf(chosen, nameOf(chosen)) };
  if (chosen.problem ?? chosen.damage) return { rows, above: notice(chosen.problem ?? chosen.damage) };
  const kept = chosen.kind !== "stats";
  return { rows, above: muted(kept ? "This file had no room for this record's value." : gaveWay ? GAVE_WAY : "Only statistics were kept of this record.", elsewhere(found, address, kept)) };
}

function recordCard() {
  const { element, subtitle, body } = card("Record", { wide: true });
  // The plot outlives a change of step: redrawing one is quicker than making one, and the page doesn't jump.
  const [above, picture, below] = [el("div", { className: "stack" }), el("div"), el("div")];
  body.append(above, picture, below);
  subtitle.role = "status";
  let found;

  const draw = whenChanged(async (shown, address) => {
    const { epoch = null, train_step: after = null } = shown.records[0] ?? {};
    subtitle.textContent = present([
      capital(stepsText(address.mode, shown.step)),
      address.mode !== "train" && after !== null && `after training step ${whole(after)}`,
      epoch !== null && `epoch ${whole(epoch)}`,
    ]).join(" · ");
    const parts = recordParts(shown, address);
    replace(above, parts.rows, parts.above);
    replace(below, parts.below);
    picture.hidden = !parts.draw;
    if (parts.draw) await parts.draw(picture);
  });
  const load = whenChanged(async (address) => (found = await SOURCE.step(address)));

  async function update(address) {
    const wanted = Object.fromEntries(["tap", "mode", "step", ...RECORD_KEYS, "at"].map((key) => [key, address[key]]));
    await load(wanted, RUN.version);
    // Its neighbours change as a run grows, and matter to this card only where it has nothing to draw.
    const drawable = chosenRecord(found.records, wanted)?.window;
    await draw(drawable ? { ...found, near: [], nearValues: [] } : found, wanted, look().slice(1));
    return found;
  }
  return { element, update };
}
