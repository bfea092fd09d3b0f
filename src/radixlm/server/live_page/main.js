// Reads the server once a second, for as long as the page can be seen.

import { configureChat } from "./chat.js";
import { byId } from "./dom.js";
import { showGauges } from "./gauges.js";
import { call, hasKey, setKey } from "./server.js";
import { showTree } from "./tree.js";

const PERIOD_MS = 1000;
const STATES = { 401: "Locked", 503: "Not ready" };

async function refresh() {
  let reading;
  try {
    reading = await (await call(`live${location.search}`)).json();
  } catch (error) {
    return showState(STATES[error.status] ?? "Unreachable");
  }
  showState("Live");
  document.title = `${reading.model} · radixlm`;
  byId("model").textContent = reading.model;
  byId("device").textContent = reading.device;
  configureChat(reading);
  showGauges(reading);
  showTree(reading.tree);
}

function showState(state) {
  if (byId("state").textContent !== state) byId("state").textContent = state;
  byId("state").classList.toggle("live", state === "Live");
  byId("live").classList.toggle("stale", state !== "Live");
  byId("unlock").hidden = state !== "Locked";
  byId("key-error").textContent = state === "Locked" && hasKey() ? "That key is wrong." : "";
}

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
