// Talks to the server. Paths are relative, so the page works under any route prefix.

// A header carries bytes, and the server reads the key's as UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function call(path, key, options = {}) {
  const headers = key ? { Authorization: `Bearer ${asBytes(key)}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("This server needs its API key. Enter it at the top of the page.");
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
}

export async function getModelName(key) {
  const response = await call("v1/models", key);
  return (await response.json()).data[0].id;
}

// Calls `onChoice` for each chunk of the answer, and returns the request's id.
export async function stream({ path, body }, key, signal, onChoice) {
  const options = { method: "POST", body: JSON.stringify({ ...body, stream: true, explain: true }), signal };
  const response = await call(path, key, options);
  for await (const line of readLines(response)) {
    if (line === "data: [DONE]") return response.headers.get("x-request-id");
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Error(chunk.error.message);
    chunk.choices.forEach(onChoice);
  }
  throw new Error("The connection closed before the answer ended.");
}

async function* readLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = part.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    yield* lines;
  }
}

// The key stays out of the command, which people paste into chats and tickets.
export function asCurl({ path, body }, hasKey) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quote(new URL(path, location.href).href)}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey ? ['-H "Authorization: Bearer $STOPLINE_API_KEY"'] : []),
    `-d ${quote(JSON.stringify(body))}`,
  ].join(" \\\n  ");
}
