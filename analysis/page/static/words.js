// Numbers and steps in words.
"use strict";

const whole = (number) => number.toLocaleString("en-US");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const capital = (text) => text[0].toUpperCase() + text.slice(1);

// A whole number is never rounded: it may be an id. A series comes rounded, and is not rounded twice.
function figure(number, digits = 9) {
  if (number === null) return "–";
  if (!Number.isFinite(number)) return String(number).replace("Infinity", "Inf");
  if (Number.isSafeInteger(number)) return String(number);
  const short = Number(number.toPrecision(digits));
  return Math.abs(number) < 1e-3 || Math.abs(number) >= 1e9 ? short.toExponential() : String(short);
}

// Never 0% for a few, nor 100% for nearly all.
function percent(part, all) {
  if (!all || part === null) return "–";
  const text = figure((100 * part) / all, 3);
  return part < all && text === "100" ? "over 99.9%" : `${text}%`;
}

function duration(seconds) {
  const [size, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([one]) => seconds >= 2 * one) ?? [1, "second"];
  return counted(Math.max(Math.floor(seconds / size), 0), unit);
}

const STEP_WORDS = { train: "step", eval: "validation step", predict: "prediction step", other: "step" };

const span = (noun, first, last = first) =>
  first === last ? `${noun} ${whole(first)}` : `${noun}${/^axis /.test(noun) ? ":" : "s"} ${whole(first)} to ${whole(last)}`;
const stepsText = (mode, first, last) => span(STEP_WORDS[mode], first, last);
const nonfiniteText = ({ nans, infs }) => [nans && "NaN", infs && "Inf"].filter(Boolean).join(" and ");
