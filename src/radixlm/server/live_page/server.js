// Requests to the server, with the key that this tab was given. Paths are relative, so a proxy may add a prefix.

const KEY = "radixlm-key";

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

export function setKey(key) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  sessionStorage.setItem(KEY, String.fromCharCode(...new TextEncoder().encode(key)));
}

export async function call(path, options = {}) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw Object.assign(new Error(body.message ?? `The server answered ${response.status}.`), { status: response.status });
}

export async function* stream(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const frames = (rest + part.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames.filter(Boolean)) {
      if (frame === "data: [DONE]") return;
      const event = JSON.parse(frame.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection ended before the reply did.");
}
