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

function fileSource(data) {
  let latest = {};
  async function held({ tap, mode }) {
    if (latest.tap !== tap) latest = { tap, modes: unpack(data.taps[data.summary.taps.findIndex(({ name }) => name === tap)]) };
    return (await latest.modes)[mode];
  }
  // A step that the file lacks has `covering` in place of records: the points of the series that take it in.
  async function step(address) {
    const { steps, series } = await held(address);
    const { lanes } = seriesOf(series);
    const shown = steps.filter(({ records }) => records.some((record) => record.window || record.histogram)).map((one) => one.step);
    const number = address.step ?? shown.at(-1) ?? steps.at(-1)?.step ?? lanes[0].points.at(-1).last;
    const known = [...steps.map((one) => one.step), ...lanes.flatMap((lane) => lane.points.flatMap((point) => [point.first, point.last]))];
    const covering = lanes.flatMap((lane) =>
      lane.points.filter((point) => point.first <= number && number <= point.last).map((point) => ({ ...point, lane: { ...lane, points: null } })),
    );
    const found = steps.find((one) => one.step === number) ?? { step: number, records: [], count: 0, covering };
    return { ...found, near: eitherSide(known, number), nearValues: shown };
  }
  return {
    served: false,
    summary: async () => data.summary,
    map: (title) => unpack(data.maps[data.summary.maps.indexOf(title)]),
    series: async (address) => seriesOf((await held(address)).series),
    distribution: async (address) => (await held(address)).distribution,
    step,
    abort() {},
  };
}

// The server's reason for not answering, to be shown as it is.
class Refusal extends Error {}

function serverSource() {
  let requests = new AbortController();
  async function ask(route, address, keys, signal = requests.signal) {
    let response;
    try {
      response = await fetch(`${location.pathname.replace(/\/?$/, "/")}${route}?${queryOf(address, keys)}`, { signal });
    } catch (error) {
      throw signal?.aborted ? error : new Refusal("The viewer does not answer. If it was stopped, run capture view again and open its new address.");
    }
    if (!response.ok) throw new Refusal(await response.text());
    return response.json();
  }
  return {
    served: true,
    summary: (version) => ask("summary", { version }, ["version"], null),
    map: (title) => ask("map", { title }),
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
