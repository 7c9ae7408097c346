// The page's state: the conversation so far, and the request that is running.

import { asCurl, getModelName, stream } from "./api.js";
import { byId, element } from "./dom.js";
import { showExplanation } from "./explanation.js";
import { readSettings } from "./settings.js";

const form = byId("form");
const drafts = { completion: byId("prompt").value, chat: "Name three rivers." };
let mode = "completion";
let history = [];
let lastTurn = []; // joins the history once there is a next message; until then it can be run again
let running = null;

const key = () => byId("key").value.trim();
const say = (text) => (byId("status").textContent = text);

function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
}

function earlierAndNext() {
  const content = byId("prompt").value;
  if (!content && lastTurn.length) return [history, lastTurn[0]];
  return [[...history, ...lastTurn], { role: "user", content }];
}

function makeRequest() {
  if (mode === "completion") {
    return { path: "v1/completions", body: { prompt: byId("prompt").value, ...readSettings() } };
  }
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  return { path: "v1/chat/completions", body: { messages: [...system, ...earlierAndNext().flat()], ...readSettings() } };
}

function showConversation() {
  const shown = [...history, ...lastTurn.slice(0, 1)];
  byId("history").replaceChildren(...shown.map(({ role, content }) => element("li", `text ${role}`, content)));
  byId("prompt").placeholder = mode === "chat" && lastTurn.length ? "Reply, or leave empty to run it again" : "";
}

function clearAnswer() {
  showError("");
  for (const id of ["answer", "reasoning"]) byId(id).replaceChildren();
  for (const id of ["why", "curl"]) byId(id).hidden = true;
}

function setRunning(controller) {
  running = controller;
  byId("cancel").disabled = !controller;
  for (const control of [byId("run"), byId("reset"), ...form.elements.mode]) control.disabled = Boolean(controller);
  byId("answer").setAttribute("aria-busy", Boolean(controller));
}

async function run() {
  const request = makeRequest();
  const [earlier, next] = earlierAndNext();
  let last = null;
  clearAnswer();
  say("Running…");
  setRunning(new AbortController());
  try {
    const requestId = await stream(request, key(), running.signal, (choice) => {
      if (mode === "chat" && !last) {
        [history, lastTurn] = [earlier, [next]];
        byId("prompt").value = "";
        showConversation();
      }
      last = choice;
      byId("answer").append(choice.text ?? choice.delta?.content ?? "");
      if (choice.delta?.reasoning_content) byId("reasoning").append(choice.delta.reasoning_content);
    });
    showExplanation(last, requestId);
    say("Done");
  } catch (error) {
    if (!running.signal.aborted) throw error;
    say("Cancelled");
  } finally {
    if (mode === "chat" && last) lastTurn.push({ role: "assistant", content: byId("answer").textContent });
    setRunning(null);
  }
}

async function copyCurl() {
  const command = asCurl(makeRequest(), Boolean(key()));
  byId("curl").textContent = command;
  byId("curl").hidden = false;
  try {
    await navigator.clipboard.writeText(command);
    say("Copied");
  } catch {
    // Browsers keep the clipboard from a page that is neither local nor on HTTPS.
    getSelection().selectAllChildren(byId("curl"));
    say("Selected; copy it with Ctrl+C");
  }
}

async function showModel() {
  byId("model").textContent = await getModelName(key());
}

function newChat() {
  [history, lastTurn] = [[], []];
  showConversation();
  clearAnswer();
}

function switchMode() {
  drafts[mode] = byId("prompt").value;
  mode = form.elements.mode.value;
  byId("prompt").value = drafts[mode];
  byId("prompt-label").textContent = mode === "chat" ? "Message" : "Prompt";
  byId("chat").hidden = byId("reset").hidden = mode !== "chat";
  showConversation();
  clearAnswer();
  if (mode === "chat" && lastTurn[1]) byId("answer").append(lastTurn[1].content);
}

const reporting = (action) => async (event) => {
  event?.preventDefault();
  showError("");
  try {
    await action();
  } catch (error) {
    say("");
    showError(error instanceof TypeError ? `The connection failed: ${error.message}` : error.message);
  }
};

form.addEventListener("submit", reporting(run));
byId("copy").addEventListener("click", reporting(copyCurl));
byId("key").addEventListener("change", reporting(showModel));
byId("cancel").addEventListener("click", () => running?.abort());
byId("reset").addEventListener("click", newChat);
for (const tab of form.elements.mode) tab.addEventListener("change", switchMode);
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("run").click();
});
reporting(showModel)();
