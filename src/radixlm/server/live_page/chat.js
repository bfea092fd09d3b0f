// The chat: its form, and the turns in its log.

import { byId, count, html } from "./dom.js";
import { loadHistory, saveHistory, toMessages } from "./history.js";
import { stream } from "./server.js";
import { TokenWriter } from "./tokens.js";

const NUM_ALTERNATIVES = 5;
const WELCOME = byId("welcome").textContent;
const NO_PICTURES = "This model takes no pictures";

let served = {}; // the last reading of the model
let history = loadHistory();
let replying = null; // an AbortController
let isServerAtFault = false; // for the error that is shown

export function configureChat(reading) {
  served = reading;
  byId("controls").disabled = !reading.can_chat;
  byId("attach").hidden = !reading.can_see;
  byId("welcome").textContent = reading.can_chat ? WELCOME : "This model does not generate text, so there is no chat.";
  showNotice();
}

// For when the server is back: an error that came from losing it no longer holds.
export function clearServerError() {
  if (isServerAtFault) showError("");
}

function showError(message, isServers = false) {
  byId("error").textContent = message;
  isServerAtFault = isServers;
}

function showNotice() {
  byId("unseen").hidden = !served.can_chat || served.can_see || !history.some(({ urls }) => urls.length);
}

function showExchange({ text, urls, reasoning, content, note }) {
  const question = html("div", { class: "turn user" }, ...urls.map((src) => html("img", { src, alt: "Your image" })), text);
  const parts = [html("div", { class: "reasoning" }, reasoning), html("div", { class: "content" }, content), html("small", {}, note)];
  const answer = html("div", { class: "turn assistant" }, ...parts);
  following(() => byId("log").append(question, answer), true);
  return [question, answer, ...parts];
}

async function send() {
  const text = byId("message").value.trim();
  const thumbnails = [...byId("attached").children];
  const urls = thumbnails.map((button) => button.firstChild.src);
  if (!text && !urls.length) return;
  if (urls.length && !served.can_see) return showError(`${NO_PICTURES}. Click each one to remove it.`);
  const [question, answer, reasoning, content, note] = showExchange({ text, urls, reasoning: "", content: "", note: "…" });

  const exchanges = history;
  byId("message").value = "";
  byId("attached").replaceChildren();
  showError("");
  setReplying(new AbortController());
  try {
    const body = writeBody(toMessages(exchanges, { text, urls }));
    content.classList.toggle("structured", byId("schema").value.trim() !== "");
    note.textContent = await read(stream("v1/chat/completions", body, replying.signal), reasoning, content);
  } catch (error) {
    const isStopped = error.name === "AbortError";
    note.textContent = isStopped ? "Stopped" : `Cut off: ${error.message}`;
    if (!content.textContent && !reasoning.textContent && exchanges === history) {
      // Nothing came of it, so the turn goes back to where it can be changed.
      if (!isStopped) showError(error.message, error.isServers);
      question.remove();
      answer.remove();
      byId("message").value ||= text;
      byId("attached").append(...thumbnails);
      return;
    }
  } finally {
    setReplying(null);
  }
  if (!content.textContent.trim()) note.append(" · no answer, so later turns leave this one out");
  exchanges.push({ text, urls, reasoning: reasoning.textContent, content: content.textContent, note: note.textContent });
  if (!saveHistory(history)) note.append(" · too large for the browser to keep after a reload");
}

function writeBody(turns) {
  const [system, schema] = [byId("system").value.trim(), byId("schema").value.trim()];
  const number = (id) => (byId(id).value === "" ? undefined : Number(byId(id).value));
  const body = JSON.stringify({
    model: served.model,
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    stream: true,
    stream_options: { include_usage: true },
    ...(byId("probabilities").checked && { logprobs: true, top_logprobs: NUM_ALTERNATIVES }),
  });
  if (!schema) return body;
  try {
    JSON.parse(schema);
  } catch (error) {
    throw new Error(`The schema is not JSON: ${error.message}`);
  }
  // The schema goes as it was typed: JavaScript would round its large numbers, and reorder keys that are digits.
  return `${body.slice(0, -1)},"response_format":{"type":"json_schema","json_schema":{"name":"reply","schema":${schema}}}}`;
}

// Returns the line that goes under the reply.
async function read(events, reasoning, content) {
  const [writer, began] = [new TokenWriter(), performance.now()];
  let first, usage, ending;
  for await (const event of events) {
    first ??= performance.now();
    usage = event.usage ?? usage;
    for (const { delta, logprobs, finish_reason } of event.choices) {
      ending = finish_reason ?? ending;
      const [parent, text] = delta.reasoning_content ? [reasoning, delta.reasoning_content] : [content, delta.content];
      following(() => writer.write(parent, text ?? "", logprobs?.content ?? []));
    }
  }
  const rate = (1000 * (usage.completion_tokens - 1)) / (performance.now() - first);
  const facts = [count(usage.completion_tokens, "token"), `first after ${Math.round(first - began)} ms`];
  if (rate > 0 && Number.isFinite(rate)) facts.push(`${rate.toFixed(rate < 10 ? 1 : 0)} a second`);
  const remark = { length: "cut at the limit", abort: "aborted by the server" }[ending];
  return [...facts, ...(remark ? [remark] : [])].join(" · ");
}

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change, always = false) {
  const log = byId("log");
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (always || wasAtEnd) log.scrollTop = log.scrollHeight;
}

function setReplying(controller) {
  replying = controller;
  byId("send").textContent = controller ? "Stop" : "Send";
}

function attach(files) {
  if (files.length && !served.can_see) return showError(`${NO_PICTURES}, so the pasted one was left out.`);
  for (const file of files) {
    const [reader, image] = [new FileReader(), html("img", { alt: file.name })];
    const button = html("button", { type: "button", title: "Remove" }, image);
    button.addEventListener("click", () => button.remove());
    reader.addEventListener("load", () => {
      image.src = reader.result;
      byId("attached").append(button);
    });
    reader.readAsDataURL(file);
  }
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (replying) replying.abort();
  else send();
});
// The second click of a double click would find Stop where Send was.
byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) send();
});
byId("message").addEventListener("paste", (event) => attach(event.clipboardData.files));
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach(target.files);
  target.value = "";
});
byId("show-settings").addEventListener("click", ({ target }) => {
  target.ariaExpanded = String(byId("settings").hidden);
  byId("settings").hidden = !byId("settings").hidden;
});
byId("clear").addEventListener("click", () => {
  replying?.abort();
  saveHistory((history = []));
  showError("");
  showNotice();
  byId("log").replaceChildren(byId("welcome"));
});

history.forEach(showExchange);
