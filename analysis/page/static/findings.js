// Cards for the causes of the verdict, for the models' layers, and for what a run lacks.
"use strict";

const nameText = (text) => el("span", { className: "name" }, text);

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) groups.get(keyOf(item))?.push(item) ?? groups.set(keyOf(item), [item]);
  return [...groups.values()];
}

// To the very record. A replay or a user's check may name what is no tap of the run.
function findingLink(finding, withName = true) {
  const { name, step, mode, call, opens } = finding;
  const text = [
    withName && tapNamed(name) && nameText(name),
    step !== null && ` at ${stepsText(mode, step)}`,
    opens.replica !== null && `, replica ${opens.replica}`,
    call > 0 && `, call ${call}`,
  ];
  if (tapNamed(name)) return link(opens, `finding ${finding.rule} ${hashOf(opens)}`, text);
  return el("span", {}, name !== finding.layer && name !== "replay" && nameText(name), text);
}

const findingRows = (findings) => findings.map((one) => el("p", {}, el("b", {}, one.rule), " ", findingLink(one), `: ${one.message}`));

// A cause counts examples through the whole batch, and a record through its replica's share.
const exampleText = ({ example, id, replica, row }) =>
  `Example ${example}${replica === null ? "" : ` of the whole batch, which is example ${row} of replica ${replica}`}${id === null ? "" : ` (id ${id})`}`;

// What the step was given of one example. A plot can be drawn only once it is in the page, by `drawExamples`.
function exampleFold(example, at) {
  if (!example.tensors.length) return muted(exampleText(example));
  const build = () => el("div", { className: "example" }, example.tensors.map((tensor, place) => {
    const { above, draw, below } = pictureOf(tensor, `input ${place}`, null, `example ${example.example} ${place}`);
    return el("div", {}, above, draw && el("div", { className: "undrawn", draw }), below);
  }));
  const details = fold(`example ${example.example}`, exampleText(example), build, at === 0);
  details.addEventListener("toggle", () => drawExamples(details));
  return details;
}

async function drawExamples(parent) {
  for (const target of [...parent.querySelectorAll("details[open] .undrawn")]) {
    if (target.classList.replace("undrawn", "drawn")) await target.draw(target);
  }
}

const MOST_EXAMPLES = 8;

// One card for each rule in each model: its first finding whole, and the others and their symptoms folded.
function findingCards(findings, { overview }) {
  return grouped(findings, ({ model, rule }) => JSON.stringify([model, rule])).map(([first, ...others]) => {
    const { rule, model, layer, line, examples } = first;
    const symptoms = overview ? RUN.findings.filter(({ cause }) => [first, ...others].includes(RUN.findings[cause])) : [];
    const kinds = grouped(symptoms, (one) => one.rule).map((same) => same[0].rule + (same.length > 1 ? ` (${whole(same.length)})` : ""));
    const cause = RUN.findings[first.cause];
    const rest = examples.slice(MOST_EXAMPLES);
    return el("section", { className: "card finding wide" },
      el("div", { className: "bar" },
        el("h3", {}, rule),
        layer !== null && el("span", {}, "in the layer ", nameText(layer)),
        RUN.models.length > 1 && model !== null && el("span", {}, "of the model ", nameText(model)),
        el("span", { className: "controls" }, findingLink(first, overview)),
      ),
      el("p", {}, first.message),
      line && el("p", { className: "name line", title: first.source ?? "" }, line),
      first.advice && el("p", { className: "advice" }, first.advice),
      cause && muted("It follows from ", el("b", {}, cause.rule), " ", findingLink(cause), "."),
      overview && examples.slice(0, MOST_EXAMPLES).map(exampleFold),
      overview && rest.length > 0 && fold("examples", counted(rest.length, "more example"), () => rest.map((one) => muted(exampleText(one)))),
      others.length > 0 && fold(`more ${model} ${rule}`, `${whole(others.length)} more of ${rule}`, () => findingRows(others)),
      symptoms.length > 0 && fold(`symptoms ${model} ${rule}`, `It leads to: ${kinds.join(", ")}`, () => findingRows(symptoms)),
    );
  });
}

const LAYERS_UNFOLDED = 40;

// The layers in the order of their calls. Those that hold a cause are marked, and stay in view where the rest is folded.
function layersCard({ label, layers, verdict, headline }) {
  const roots = RUN.findings.filter(({ model, cause }) => model === label && cause === null);
  const rulesOf = ({ path }) => [...new Set(roots.filter(({ layer }) => layer === path).map(({ rule }) => rule))];
  function item(layer) {
    const { path, type, activation, shape, tap } = layer;
    const rules = rulesOf(layer);
    const about = present([type, activation !== "linear" && activation, shape && `(${shape.map((extent) => extent ?? "None").join(", ")})`]);
    return el("li", { className: rules.length ? "faulty" : "" },
      tap === null ? nameText(path) : link({ tap }, `layer ${label} ${path}`, nameText(path)),
      el("span", { className: "note" }, about.join(" · ")),
      rules.length > 0 && el("b", {}, rules.join(", ")),
    );
  }
  const list = (shown) => el("ol", { className: "layers" }, shown.map(item));
  const faulty = layers.filter((layer) => rulesOf(layer).length).slice(0, LAYERS_UNFOLDED);
  return el("section", { className: "card wide", ariaLabel: "Layers" },
    el("div", { className: "bar" }, el("h3", {}, "Layers"), nameText(label), RUN.models.length > 1 && el("span", { className: `verdict ${verdict}` }, headline)),
    layers.length <= LAYERS_UNFOLDED ? list(layers) : [list(faulty), fold(`layers ${label}`, `All ${counted(layers.length, "layer")}, in order`, () => list(layers))],
  );
}

// What could not be judged is the whole answer where the verdict is unknown, and a footnote otherwise.
function unjudgedCard() {
  const { unjudged, verdict, taps, unreadable, fingerprinted } = RUN;
  if (verdict === "unknown" && !(taps.length || unreadable.length || fingerprinted.length)) {
    return el("section", { className: "card wide unknown" }, "This run has no records yet, so there is nothing to check.");
  }
  const rows = (some) => some.map(([why, rules]) => el("p", {}, el("b", {}, rules.join(", ")), `: ${why}`));
  const count = (some) => counted(some.flatMap(([, rules]) => rules).length, some.length < unjudged.length ? "more rule" : "rule");
  const folded = (some) => some.length > 0 && fold("unjudged", `${count(some)} could not judge this run`, () => rows(some));
  if (verdict !== "unknown" || !unjudged.length) return unjudged.length > 0 && el("div", { className: "wide" }, folded(unjudged));
  return el("section", { className: "card wide unknown" }, el("h3", {}, "Not judged"), rows(unjudged.slice(0, 3)), folded(unjudged.slice(3)));
}

function tapLink(name, place) {
  return tapNamed(name) ? link({ tap: name }, `${place} ${name}`, nameText(name)) : nameText(name);
}

const troubleCard = (title, ...children) => el("section", { className: "card wide finding" }, el("h3", {}, title), children);

function unreadableCard(problems) {
  const rows = problems.map(([name, problem]) => el("p", {}, tapLink(name, "unreadable"), `: ${problem}`));
  return rows.length > 0 && troubleCard("Some values could not be read, and are left out", rows);
}

const ONLY_FINGERPRINTS = "A fingerprint has no statistics to draw. Use capture diff to compare fingerprints, or capture show to print them.";

function lossOfRecords(counts, key, what) {
  const rows = () => counts.map(([name, count]) => el("p", {}, tapLink(name, key), `: ${counted(count, "record")}`));
  return counts.length > 0 && troubleCard(`${counted(counts.reduce((sum, [, count]) => sum + count, 0), "record")} ${what}`, fold(key, counted(counts.length, "tap"), rows));
}

function runCards() {
  const { findings, dropped, droppedValues, unreadable, missing, models, fingerprinted } = RUN;
  return [
    findingCards(findings.filter(({ cause }) => cause === null), { overview: true }),
    unjudgedCard(),
    models.filter(({ layers }) => layers.length).map(layersCard),
    lossOfRecords(dropped, "dropped", "could not be kept"),
    lossOfRecords(droppedValues, "dropped values", "kept only statistics, for want of room"),
    unreadableCard(unreadable),
    fingerprinted.length > 0 &&
      el("section", { className: "card wide" }, el("h3", {}, "Taps with only fingerprints"), muted(ONLY_FINGERPRINTS),
        fold("fingerprinted", counted(fingerprinted.length, "tap"), () => fingerprinted.map((name) => el("p", { className: "name" }, name))),
      ),
    missing.length > 0 && troubleCard("Files of the run are missing", missing.map((file) => el("p", {}, file))),
  ];
}
