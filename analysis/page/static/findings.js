// Cards for findings, and for what a run lacks.
"use strict";

// To the very record. A user's check may name a tap that the run doesn't have.
function findingLink(finding, named) {
  const { name, step, mode, replica, call, opens } = finding;
  const text = [
    named && el("span", { className: "name" }, name),
    step !== null && ` at ${stepsText(mode, step)}`,
    replica !== null && `, replica ${replica}`,
    call > 0 && `, call ${call}`,
  ];
  return tapNamed(name) ? link(opens, `finding ${finding.rule} ${hashOf(opens)}`, text) : el("span", {}, text);
}

function findingCards(findings, { named }) {
  const byRule = new Map();
  for (const finding of findings) byRule.set(finding.rule, [...(byRule.get(finding.rule) ?? []), finding]);
  return [...byRule].map(([rule, [first, ...others]], at) =>
    el("section", { className: at % 2 === 0 && at === byRule.size - 1 ? "card finding wide" : "card finding" },
      el("div", { className: "bar" }, el("h3", {}, rule), findingLink(first, named)),
      el("p", {}, first.message),
      first.advice && muted(first.advice),
      others.length > 0 &&
        fold(`more ${rule}`, counted(others.length, "more finding"), () =>
          others.map((finding) => el("p", {}, findingLink(finding, named), `: ${finding.message}`)),
        ),
    ),
  );
}

function tapLink(name, place) {
  const text = el("span", { className: "name" }, name);
  return tapNamed(name) ? link({ tap: name }, `${place} ${name}`, text) : text;
}

const troubleCard = (title, ...children) => el("section", { className: "card wide finding" }, el("h3", {}, title), children);

function unreadableCard(problems) {
  const rows = problems.map(([name, problem]) => el("p", {}, tapLink(name, "unreadable"), `: ${problem}`));
  return rows.length > 0 && troubleCard("Some values could not be read, and are left out", rows);
}

const ONLY_FINGERPRINTS = "A fingerprint has no statistics to draw. Use capture diff to compare fingerprints, or capture show to print them.";

function runCards() {
  const { findings, dropped, unreadable, missing, taps, fingerprinted } = RUN;
  const healthy = taps.length || unreadable.length || fingerprinted.length ? "No rule found a fault in the taps listed here." : "This run has no records yet, so there is nothing to check.";
  const droppedRows = () => dropped.map(([name, count]) => el("p", {}, tapLink(name, "dropped"), `: ${counted(count, "record")}`));
  return [
    findings.length
      ? findingCards(findings, { named: true })
      : el("section", { className: "card wide healthy" }, el("h3", {}, "No findings"), el("p", {}, healthy)),
    dropped.length > 0 &&
      troubleCard(`${counted(dropped.reduce((sum, [, count]) => sum + count, 0), "record")} could not be kept`, fold("dropped", counted(dropped.length, "tap"), droppedRows)),
    unreadableCard(unreadable),
    fingerprinted.length > 0 &&
      el("section", { className: "card wide" }, el("h3", {}, "Taps with only fingerprints"), muted(ONLY_FINGERPRINTS),
        fold("fingerprinted", counted(fingerprinted.length, "tap"), () => fingerprinted.map((name) => el("p", { className: "name" }, name))),
      ),
    missing.length > 0 && troubleCard("Files of the run are missing", missing.map((file) => el("p", {}, file))),
  ];
}
