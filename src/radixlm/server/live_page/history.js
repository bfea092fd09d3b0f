// The exchanges of the conversation. They are kept for this tab alone, outlast a reload, and are sent with each turn.

const KEY = "radixlm-chat";

// Each is {text, urls, reasoning, content, note}, where the URLs hold the user's pictures.
export const loadHistory = () => JSON.parse(sessionStorage.getItem(KEY)) ?? [];

// Says whether there was room. If not, what was saved before stays.
export function saveHistory(exchanges) {
  try {
    sessionStorage.setItem(KEY, JSON.stringify(exchanges));
    return true;
  } catch {
    return false;
  }
}

// An exchange without an answer is left out, since a model would learn from it to give none.
export function toMessages(exchanges, next) {
  const answered = exchanges.filter(({ content }) => content.trim());
  return [...answered.flatMap((each) => [ask(each), { role: "assistant", content: each.content }]), ask(next)];
}

function ask({ text, urls }) {
  const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  return { role: "user", content: urls.length ? parts : text };
}
