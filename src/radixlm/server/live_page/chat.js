// The conversation. It lives in this tab alone, and is sent whole with each turn.

import { byId, count, html } from "./dom.js";
import { stream } from "./server.js";
import { TokenWriter } from "./tokens.js";

const NUM_ALTERNATIVES = 5;

let model;
let messages = [];
let replying = null; // an AbortController

export function configureChat(reading) {
  model = reading.model;
  byId("controls").disabled = !reading.can_chat;
  byId("attach").hidden = !reading.can_see;
  if (!reading.can_chat) byId("welcome").textContent = "This server does not generate text, so there is no chat.";
}

async function send() {
  const text = byId("message").value.trim();
  const thumbnails = [...byId("attached").children];
  const urls = thumbnails.map((button) => button.firstChild.src);
  if (!text && !urls.length) return;
  const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const asked = { role: "user", content: urls.length ? parts : text };
  const question = html("div", { class: "turn user" }, ...urls.map((src) => html("img", { src, alt: "Your image" })), text);
  const [reasoning, content, note] = [html("div", { class: "reasoning" }), html("div", { class: "content" }), html("small", {}, "…")];
  const answer = html("div", { class: "turn assistant" }, reasoning, content, note);

  const history = messages;
  byId("message").value = byId("error").textContent = "";
  byId("attached").replaceChildren();
  following(() => byId("log").append(question, answer), true);
  setReplying(new AbortController());
  try {
    const body = request([...history, asked]);
    content.classList.toggle("structured", "response_format" in body);
    note.textContent = await read(stream("v1/chat/completions", body, replying.signal), reasoning, content);
  } catch (error) {
    note.textContent = "Stopped";
    if (error.name !== "AbortError") {
      byId("error").textContent = error.message;
      if (!content.textContent) {
        // Nothing came of it, so the turn goes back to where it can be changed.
        question.remove();
        answer.remove();
        byId("message").value ||= text;
        byId("attached").append(...thumbnails);
        return;
      }
    }
  } finally {
    setReplying(null);
  }
  history.push(asked, { role: "assistant", content: content.textContent });
}

function request(turns) {
  const [system, schema] = [byId("system").value.trim(), byId("schema").value.trim()];
  const number = (id) => (byId(id).value === "" ? undefined : Number(byId(id).value));
  return {
    model,
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    stream: true,
    stream_options: { include_usage: true },
    ...(byId("probabilities").checked && { logprobs: true, top_logprobs: NUM_ALTERNATIVES }),
    ...(schema && { response_format: { type: "json_schema", json_schema: { name: "reply", schema: parseSchema(schema) } } }),
  };
}

function parseSchema(text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`The schema is not JSON: ${error.message}`);
  }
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
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) send();
});
byId("message").addEventListener("paste", (event) => byId("attach").hidden || attach(event.clipboardData.files));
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
  messages = [];
  byId("error").textContent = "";
  byId("log").replaceChildren(byId("welcome"));
});
