// Requests to the server, with the key that this tab was given. Paths are relative, so a proxy may add a prefix.

const KEY = "radixlm-key";
const LOST = "The connection to the server was lost.";

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

export function setKey(key) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  sessionStorage.setItem(KEY, String.fromCharCode(...new TextEncoder().encode(key)));
}

// An error with `isServers` is one that the server's return, or the right key, would cure.
const failure = (message, fields = {}) => Object.assign(new Error(message), { isServers: true, ...fields });

function rethrow(message) {
  return (error) => {
    throw ["AbortError", "TimeoutError"].includes(error.name) ? error : failure(message);
  };
}

export async function call(path, options = {}) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(rethrow("The server cannot be reached."));
  if (response.ok) return response;
  const { status } = response;
  const body = await response.json().catch(() => ({}));
  throw failure(body.message ?? `The server answered ${status}.`, { status, isServers: status === 401 || status > 501 });
}

export async function* stream(path, body, signal) {
  const response = await call(path, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read().catch(rethrow(LOST))).done; ) {
    const frames = (rest + part.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames.filter(Boolean)) {
      if (frame === "data: [DONE]") return;
      const event = JSON.parse(frame.slice("data: ".length));
      if (event.error) throw failure(event.error.message, { isServers: event.error.code > 501 });
      yield event;
    }
  }
  throw failure(LOST);
}
