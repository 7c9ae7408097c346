// Talks to the server. Paths are relative, so the page works under any route prefix.

const UNREACHABLE = "Cannot reach the server. Check that it is running, then try again.";
const BROKEN = "The connection to the server failed before the answer ended.";

// A header carries bytes, and the server reads the key's as UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

const failWith = (message) => () => {
  throw new Error(message);
};
const asError = ({ message, param, code }, status) => Object.assign(new Error(message), { param, code, status });

async function call(path, key, options) {
  // The server would break a failed stream's connection, and a browser then discards what it has yet to read.
  const headers = { Prefer: "error-event", ...(key && { Authorization: `Bearer ${asBytes(key)}` }) };
  const response = await fetch(path, { ...options, headers }).catch(failWith(UNREACHABLE));
  if (response.ok) return response;
  const { status } = response;
  if (status === 401) {
    throw new Error(
      key ? "That API key is wrong, or no longer valid." : "This server needs an API key. Enter it at the top of the page.",
    );
  }
  const reply = await response.json().catch(() => null); // a proxy's own error page is no JSON
  if (reply?.error?.message) throw asError(reply.error, status);
  throw new Error(status > 501 ? `${UNREACHABLE} (${status})` : `The server answered ${status}.`);
}

export async function getModelNames(key, signal) {
  const response = await call("v1/models", key, { signal });
  const { data } = await response.json();
  const writers = data.filter((model) => model.task === "generate");
  return (writers.length ? writers : data).map((model) => model.id);
}

export const getStatus = async (key, signal) => (await call("admin/status", key, { signal })).json();

// Returns once the server has accepted the request. `choices` yields each chunk of the answer.
export async function startStream({ path, body }, key, signal) {
  const options = { method: "POST", body: JSON.stringify({ ...body, stream: true, explain: true }), signal };
  const response = await call(path, key, options);
  const warnings = (response.headers.get("warning") ?? "").matchAll(/299 stopline "([^"]*)"/g);
  return {
    requestId: response.headers.get("x-request-id"),
    // A query string's decoder, since it forgives a warning that was cut short within an escape.
    warnings: Array.from(warnings, ([, text]) => new URLSearchParams(`=${text.replace(/[&+]/g, encodeURIComponent)}`).get("")),
    choices: readChoices(response),
  };
}

async function* readChoices(response) {
  for await (const line of readLines(response)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw asError(chunk.error);
    yield* chunk.choices;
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
