// Talks to the server. Paths are relative, so the page works under any route prefix.

// A header carries bytes, and the server reads the key's as UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

const failWith = (message) => () => {
  throw new Error(message);
};
const UNREACHABLE = "Cannot reach the server. Check that it is running, then try again.";
const BROKEN = "The connection to the server failed before the answer ended.";

async function call(path, key, options = {}) {
  const headers = key ? { Authorization: `Bearer ${asBytes(key)}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(failWith(UNREACHABLE));
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Error(
      key ? "That API key is wrong, or no longer valid." : "This server needs an API key. Enter it at the top of the page.",
    );
  }
  const reply = await response.json().catch(() => null); // a proxy's own error page is no JSON
  const otherwise = response.status > 501 ? `${UNREACHABLE} (${response.status})` : `The server answered ${response.status}.`;
  throw new Error(reply?.error?.message ?? otherwise);
}

export async function getModelNames(key) {
  const response = await call("v1/models", key);
  const { data } = await response.json();
  const writers = data.filter((model) => model.task === "generate");
  return (writers.length ? writers : data).map((model) => model.id);
}

// Adds a chunk to an assistant's message, in place.
export function addChoice(message, { text, delta = {} }) {
  message.content += text ?? delta.content ?? "";
  if (delta.reasoning_content) message.reasoning_content = (message.reasoning_content ?? "") + delta.reasoning_content;
  for (const { index, id, function: part } of delta.tool_calls ?? []) {
    message.tool_calls ??= [];
    message.tool_calls[index] ??= { id, type: "function", function: { name: part.name, arguments: "" } };
    message.tool_calls[index].function.arguments += part.arguments;
  }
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
  throw new Error(BROKEN);
}

async function* readLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  const read = () => reader.read().catch(failWith(BROKEN));
  for (let part = await read(); !part.done; part = await read()) {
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
