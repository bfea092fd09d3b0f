// Reads the server once a second, for as long as the page can be seen.

import { clearServerError, configureChat } from "./chat.js";
import { byId, html } from "./dom.js";
import { clearGauges, showGauges } from "./gauges.js";
import { call, hasKey, setKey } from "./server.js";
import { showTiers, showTree } from "./tree.js";

const PERIOD_MS = 1000;
const TIMEOUT_MS = 5000;
const STATES = { 401: "Locked", 503: "Not ready", TimeoutError: "Not responding" };

async function refresh() {
  const query = location.search;
  let reading;
  try {
    reading = await (await call(`live${query}`, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
  } catch (error) {
    if (error.status === 404 && query) return choose(null); // a model that the server no longer lists
    return showState(STATES[error.status ?? error.name] ?? "Unreachable");
  }
  if (query !== location.search) return;
  showState(reading.tree ? "Live" : "Not loaded");
  showModels(reading);
  configureChat(reading);
  reading.tree ? showGauges(reading) : clearGauges();
  showTree(reading.tree ?? { branches: [], num_nodes: 0 });
  showTiers(reading);
}

function showModels({ model, models, device }) {
  const menu = byId("models");
  document.title = `${model} · radixlm`;
  byId("model").textContent = model;
  byId("device").textContent = device ?? "";
  byId("model").hidden = !(menu.hidden = models.length === 1);
  if (menu.textContent !== models.join("")) menu.replaceChildren(...models.map((name) => html("option", { value: name }, name)));
  if (menu.value !== model) menu.value = model;
  if (!menu.hidden && !location.search) choose(model); // or another client's request would change it
}

// The choice is kept in the address, so it outlasts a reload.
function choose(model) {
  history.replaceState(null, "", model ? `?${new URLSearchParams({ model })}` : location.pathname);
}

function showState(state) {
  byId("key-error").textContent = state === "Locked" && hasKey() ? "That key is wrong." : "";
  if (byId("state").textContent === state) return;
  if (["Live", "Not loaded"].includes(state)) clearServerError();
  byId("state").textContent = state;
  byId("state").classList.toggle("live", state === "Live");
  byId("live").classList.toggle("stale", state !== "Live");
  byId("unlock").hidden = state !== "Locked";
}

byId("models").addEventListener("change", ({ target }) => {
  choose(target.value);
  clearGauges();
  refresh();
});
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  refresh();
});

while (true) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
}
