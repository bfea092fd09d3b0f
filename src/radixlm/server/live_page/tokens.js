// Writes a reply's text, shading each token by how unlikely it was. Pointing at one shows the alternatives.
// So does the keyboard's focus: a reply is one stop for Tab, and the arrow keys move among its tokens.

import { byId, html } from "./dom.js";

const entries = new WeakMap();

export class TokenWriter {
  #pending = []; // logprobs whose text has not come: the server holds back half a character, or a possible marker

  write(parent, text, logprobs) {
    this.#pending.push(...logprobs);
    while (text && this.#pending.length) {
      // A token that is not the start of the text is a marker if a later one is, or else a part of a character.
      const next = this.#pending.findIndex(({ token }) => token && text.startsWith(token));
      const taken = this.#pending.splice(0, next < 0 ? Infinity : next + 1);
      const entry = next < 0 ? taken.reduce((a, b) => (b.logprob < a.logprob ? b : a)) : taken.at(-1);
      const span = html("span", { class: "token", tabindex: parent.firstElementChild ? -1 : 0, "aria-describedby": "alternatives" }, next < 0 ? text : entry.token);
      span.style.setProperty("--doubt", 1 - Math.exp(entry.logprob));
      entries.set(span, entry);
      parent.append(span);
      text = text.slice(span.textContent.length);
    }
    if (text) parent.append(text);
  }
}

function row({ token, logprob }, isChosen) {
  const share = `${(100 * Math.exp(logprob)).toFixed(1)}%`;
  const spelled = token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
  const line = html("div", isChosen ? { class: "chosen" } : {}, html("span", {}, spelled), html("span", {}, share));
  line.style.setProperty("--share", share);
  return line;
}

function showAlternatives(target) {
  const [entry, tip] = [entries.get(target), byId("alternatives")];
  tip.hidden = !entry;
  if (!entry) return;
  const isChosen = ({ token }) => token === entry.token;
  const listed = entry.top_logprobs.some(isChosen) ? entry.top_logprobs : [...entry.top_logprobs, entry];
  tip.replaceChildren(...listed.map((each) => row(each, isChosen(each))));
  const { left, top, bottom } = target.getBoundingClientRect();
  tip.style.left = `${Math.min(left, innerWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${bottom + tip.offsetHeight + 12 < innerHeight ? bottom + 6 : top - tip.offsetHeight - 6}px`;
}

document.addEventListener("pointerover", ({ target }) => showAlternatives(target));
document.addEventListener("focusin", ({ target }) => showAlternatives(target));
document.addEventListener("keydown", ({ key, target }) => {
  if (key === "Escape") showAlternatives(null);
  if (entries.has(target)) ({ ArrowLeft: target.previousElementSibling, ArrowRight: target.nextElementSibling })[key]?.focus();
});
