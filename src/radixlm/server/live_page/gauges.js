// The four figures and their last minute. The server sends running totals, and rates are their differences.

import { byId, count, svg } from "./dom.js";

const NUM_POINTS = 60;
const RECENT_SECONDS = 10; // that latency is averaged over
const HIT_SECONDS = 60;

let readings = [];
let trends = {};

export function clearGauges() {
  [readings, trends] = [[], {}];
  for (const gauge of document.querySelectorAll(".gauge")) {
    show(gauge.id, NaN, "");
    gauge.querySelector("svg").replaceChildren();
  }
}

export function showGauges(now) {
  const last = readings.at(-1);
  if (last?.time === now.time) return;
  // After a restart, or a pause long enough for the server to stop counting, the totals begin again.
  if (last && (now.num_generated < last.num_generated || now.totals.since !== last.totals.since)) readings = [];
  readings = [...readings.slice(1 - NUM_POINTS), now];

  const before = readings.at(-3) ?? readings[0];
  const rate = (now.num_generated - before.num_generated) / (now.time - before.time);
  show("throughput", rate, `${now.num_running} running, ${now.num_waiting} waiting`);

  const gap = 1000 * ratio("gap_seconds", "num_gaps", RECENT_SECONDS);
  const first = 1000 * ratio("first_token_seconds", "num_first_tokens", RECENT_SECONDS);
  show("latency", first, Number.isFinite(gap) ? `then ${round(gap)} ms a token` : "no requests yet");

  const { used, cached, size } = now.pool;
  show("pool", (100 * used) / size, `and ${round((100 * cached) / size)}% cached`);
  byId("pool").title = `Of ${count(size, "token")}`;

  show("hits", 100 * ratio("cached_tokens", "prompt_tokens", HIT_SECONDS), "of prompt tokens", 100);
}

// Over the last seconds, or back to the latest request. If no reading came before that, over all that was counted.
function ratio(numerator, denominator, seconds) {
  const { time, totals } = readings.at(-1);
  const earlier = readings.filter((old) => old.totals[denominator] < totals[denominator]);
  const base = earlier.findLast((old) => time - old.time >= seconds) ?? earlier[0];
  return (totals[numerator] - (base?.totals[numerator] ?? 0)) / (totals[denominator] - (base?.totals[denominator] ?? 0));
}

function round(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

function show(id, value, note, ceiling = 0) {
  const gauge = byId(id);
  gauge.querySelector("b").textContent = Number.isFinite(value) ? round(value) : "–";
  gauge.querySelector("small").textContent = note;
  if (!Number.isFinite(value)) return;

  const values = (trends[id] = [...(trends[id] ?? []).slice(1 - NUM_POINTS), value]);
  const top = Math.max(ceiling, ...values) || 1;
  const line = values.map((each, index) => `${index},${96 - (90 * each) / top}`).join(" ");
  const chart = gauge.querySelector("svg");
  chart.setAttribute("viewBox", `0 0 ${values.length - 1 || 1} 100`);
  chart.setAttribute("preserveAspectRatio", "none");
  chart.replaceChildren(
    svg("polygon", { class: "area", points: `0,100 ${line} ${values.length - 1},100` }),
    svg("polyline", { class: "trend", points: line }),
  );
}
