// Where the page gets its documents: from its own file, or from `capture view`.
"use strict";

// Each tap's numbers are compressed on their own, and unpacked when it is shown.
async function unpack(packed) {
  return new Response(new Blob([bytesOf(packed)]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

// Columns of numbers as one object for each point, with whole steps in place of distances.
function pointsOf(columns, originOf = (point) => point.x) {
  const keys = Object.keys(columns).filter((key) => Array.isArray(columns[key]));
  return columns.first.map((_, at) => {
    const point = Object.fromEntries(keys.map((key) => [key, columns[key][at]]));
    point.x = originOf(point);
    point.until = point.x + (point.until ?? 0);
    point.first += point.x;
    for (const key of keys) if ((key === "last" || key.endsWith("_step")) && point[key] !== null) point[key] += point.first;
    return point;
  });
}

function seriesOf({ all, total, lanes, ...rest }) {
  const points = pointsOf(all);
  const laneOf = (lane) => ({ ...lane, label: span("replica", lane.first, lane.last), points: lane.points ? pointsOf(lane.points) : points });
  return { ...rest, all: points, total: pointsOf(total)[0], lanes: lanes.map(laneOf) };
}

function eitherSide(steps, step) {
  const sorted = [...steps].sort((a, b) => a - b);
  return [sorted.findLast((other) => other < step) ?? null, sorted.find((other) => other > step) ?? null];
}

// Why there is no answer, to be shown as it is.
class Refusal extends Error {}

function fileSource(file) {
  const dataOf = (only) => (only === null ? file : file.earlier[only]);
  let latest = {};
  async function held({ tap, mode }) {
    const data = dataOf(RUN.only);
    if (latest.tap !== tap || latest.data !== data) latest = { tap, data, modes: unpack(data.taps[data.summary.taps.findIndex(({ name }) => name === tap)]) };
    return (await latest.modes)[mode];
  }
  // A step that the file lacks has `covering` in place of records: the points of the series that take it in.
  async function step(address) {
    const { steps, series, gaveWayUntil } = await held(address);
    const { lanes, total } = seriesOf(series);
    const shown = steps.filter(({ records }) => records.some((record) => record.window || record.histogram)).map((one) => one.step);
    const number = address.step ?? total.last;
    const known = [...steps.map((one) => one.step), ...lanes.flatMap((lane) => lane.points.flatMap((point) => [point.first, point.last]))];
    const covering = lanes.flatMap((lane) =>
      lane.points.filter((point) => point.first <= number && number <= point.last).map((point) => ({ ...point, lane: { ...lane, points: null } })),
    );
    const found = steps.find((one) => one.step === number) ?? { step: number, records: [], count: 0, covering };
    return { ...found, near: eitherSide(known, number), nearValues: shown, gaveWay: gaveWayUntil !== null && number <= gaveWayUntil };
  }
  async function summary(only) {
    if (!dataOf(only)) throw new Refusal(`This file does not hold attempt ${only} on its own. Use capture report --attempt ${only}, or capture view.`);
    return { ...dataOf(only).summary, only };
  }
  return {
    served: false,
    now: () => file.written,
    has: (attempt) => attempt in file.earlier,
    summary,
    // A map of many rows is there twice, and a zoom gets the finer one.
    map: (title, zoom) => unpack(dataOf(RUN.only).maps[RUN.maps.indexOf(title)].at(zoom ? -1 : 0)),
    series: async (address) => seriesOf((await held(address)).series),
    distribution: async (address) => (await held(address)).distribution,
    step,
    abort() {},
  };
}

function serverSource() {
  let requests = new AbortController();
  async function ask(route, address, keys, signal = requests.signal) {
    let response;
    try {
      response = await fetch(`${location.pathname.replace(/\/?$/, "/")}${route}?${queryOf({ only: RUN?.only, ...address }, keys && ["only", ...keys])}`, { signal });
    } catch (error) {
      throw signal?.aborted ? error : new Refusal("The viewer does not answer. If it was stopped, run capture view again and open its new address.");
    }
    if (!response.ok) throw new Refusal(await response.text());
    return response.json();
  }
  return {
    served: true,
    now: () => Date.now() / 1000,
    has: () => true,
    // Null if the run is still at that version.
    summary: (only, version) => ask("summary", { only, version }, ["version"], null).then((found) => found && { ...found, only }),
    map: (title, zoom) => ask("map", { title, zoom }),
    series: async (address) => seriesOf(await ask("series", address, ["tap", "mode", "replica", "zoom"])),
    distribution: (address) => ask("distribution", address, ["tap", "mode"]),
    step: (address) => ask("step", address, ["tap", "mode", "step", ...RECORD_KEYS, "at"]),
    // What was asked for an address that has been left must not hold up the next.
    abort() {
      requests.abort();
      requests = new AbortController();
    },
  };
}

const SOURCE = ((data) => (data ? fileSource(data) : serverSource()))(JSON.parse(byId("data").textContent));

// The run's state, findings and taps. main.js replaces it as a served run grows.
let RUN = null;
const tapNamed = (name) => RUN.taps.find((tap) => tap.name === name);

// The series for an address. If a finer one is refused, the whole one serves, and says why.
async function seriesFor(address) {
  try {
    return await SOURCE.series(address);
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    return { ...(await SOURCE.series({ tap: address.tap, mode: address.mode })), refusal: error.message };
  }
}
