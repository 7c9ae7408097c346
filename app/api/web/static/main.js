// The page's state: the conversation so far, and the request that is running.

import { addChoice, asCurl, stream } from "./api.js";
import { byId, element, fitTextareas } from "./dom.js";
import { showExplanation } from "./explanation.js";
import { chosenModel, loadModels } from "./models.js";
import { readPicture } from "./pictures.js";
import { readSettings, readTools } from "./settings.js";
import { restore, save } from "./storage.js";
import { drawPicture, following, messagesOf, readResults, showAnswer, showResults, showTurns } from "./transcript.js";

const form = byId("form");
const prompt = byId("prompt");
const state = {
  mode: "completion",
  model: undefined,
  drafts: { chat: "Name three rivers." }, // of the mode that is not shown
  turns: { completion: [], chat: [] }, // a completion is one turn that asks nothing
  pictures: [], // for the next message
  ...restore(),
};
let running = null;

const key = () => byId("key").value.trim();
const say = (text) => (byId("status").textContent = text);
const isChat = () => state.mode === "chat";

function showError(message) {
  following(() => Object.assign(byId("error"), { textContent: message, hidden: !message }));
}

function show() {
  byId("pictures").replaceChildren(...state.pictures.map(drawAttachment));
  prompt.placeholder = isChat() && state.turns.chat.length ? "Reply, or leave empty to run it again" : "";
  fitTextareas();
  showTurns(state.turns[state.mode]);
}

// The messages that the user has ready: the results of tool calls, and then their own.
function readMessages() {
  const results = readResults();
  const calls = results.some(Boolean) ? state.turns.chat.at(-1).answer.tool_calls : [];
  const messages = calls.map(({ id }, index) => ({ role: "tool", tool_call_id: id, content: results[index] }));
  const parts = state.pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  if (prompt.value) parts.push({ type: "text", text: prompt.value });
  if (parts.length) messages.push({ role: "user", content: state.pictures.length ? parts : prompt.value });
  return messages;
}

// The request that Run would send, the turns that it follows, and what it adds to them.
function plan() {
  const fields = { model: chosenModel(), ...readSettings() };
  if (!isChat()) return { path: "v1/completions", body: { prompt: prompt.value, ...fields }, earlier: [], asked: [] };
  const [turns, ready] = [state.turns.chat, readMessages()];
  if (!ready.length && !turns.length) throw new Error("Type a message first.");
  const [earlier, asked] = ready.length ? [turns, ready] : [turns.slice(0, -1), turns.at(-1).asked];
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  const messages = [...system, ...messagesOf(earlier), ...asked];
  return { path: "v1/chat/completions", body: { messages, tools: readTools(), ...fields }, earlier, asked, isRerun: !ready.length };
}

// Starts a turn. The function that it returns takes the turn back, and keeps what was typed meanwhile.
function begin(turns) {
  const before = { turns: state.turns[state.mode], pictures: state.pictures, text: prompt.value, results: readResults() };
  const wasExplained = !byId("why").hidden;
  state.turns[state.mode] = turns;
  if (isChat()) [prompt.value, state.pictures] = ["", []];
  byId("why").hidden = byId("curl").hidden = true;
  show();
  byId("desk").scrollIntoView({ block: "nearest" });
  return () => {
    state.turns[state.mode] = before.turns;
    if (isChat()) {
      prompt.value = [before.text, prompt.value].filter(Boolean).join("\n");
      state.pictures = [...before.pictures, ...state.pictures];
    }
    byId("why").hidden = !wasExplained;
    show();
    showResults(before.results);
  };
}

function setRunning(controller) {
  running = controller;
  byId("cancel").disabled = !controller;
  for (const control of [byId("run"), byId("reset"), ...form.elements.mode]) control.disabled = Boolean(controller);
  byId("answer").setAttribute("aria-busy", Boolean(controller));
}

async function run() {
  const request = plan();
  const answer = { role: "assistant", content: "" };
  const takeBack = begin([...request.earlier, { asked: request.asked, answer }]);
  let last = null;
  say("Running…");
  setRunning(new AbortController());
  try {
    const requestId = await stream(request, key(), running.signal, (choice) => {
      last = choice;
      addChoice(answer, choice);
      following(() => showAnswer(answer));
    });
    showExplanation(last, requestId);
    say(save(state) ? "Done" : "Done. The browser cannot keep this chat over a reload");
  } catch (error) {
    if (!last || (request.isRerun && !running.signal.aborted)) takeBack();
    if (!running.signal.aborted) throw error;
    say("Cancelled");
  } finally {
    setRunning(null);
  }
  if (!chosenModel()) await showModels(); // the server was out of reach when the page opened
}

async function copyCurl() {
  const command = asCurl(plan(), Boolean(key()));
  following(() => Object.assign(byId("curl"), { textContent: command, hidden: false }));
  try {
    await navigator.clipboard.writeText(command);
    say("Copied");
  } catch {
    // Browsers keep the clipboard from a page that is neither local nor on HTTPS.
    getSelection().selectAllChildren(byId("curl"));
    say("Selected; copy it with Ctrl+C");
  }
}

function setPictures(pictures) {
  state.pictures = pictures;
  following(() => byId("pictures").replaceChildren(...pictures.map(drawAttachment)));
}

function drawAttachment(url, index) {
  const button = Object.assign(element("button", "", drawPicture(url)), { type: "button", ariaLabel: "Remove this picture" });
  button.addEventListener("click", () => setPictures(state.pictures.toSpliced(index, 1)));
  return button;
}

async function attach(files) {
  const chosen = [...files];
  byId("file").value = ""; // or the same file could not be chosen twice
  const added = await Promise.all(chosen.map(readPicture));
  setPictures([...state.pictures, ...added]);
}

const showModels = () => loadModels(key(), state.model);

function showAfresh() {
  form.className = form.elements.mode.value = state.mode;
  byId("prompt-label").textContent = isChat() ? "Message" : "Prompt";
  byId("why").hidden = byId("curl").hidden = true;
  show();
}

function newChat() {
  state.turns.chat = [];
  showAfresh();
}

function switchMode() {
  state.drafts[state.mode] = prompt.value;
  state.mode = form.elements.mode.value;
  prompt.value = state.drafts[state.mode];
  showAfresh();
}

const reporting = (action) => async (event) => {
  event?.preventDefault();
  showError("");
  try {
    await action(event);
  } catch (error) {
    say("");
    showError(error.message);
  }
};

const attachFrom = (source) => (event) => {
  if (isChat() && event[source].files.length) reporting(() => attach(event[source].files))(event);
};

form.addEventListener("submit", reporting(run));
form.addEventListener("input", () => following(fitTextareas));
form.addEventListener("paste", attachFrom("clipboardData"));
form.addEventListener("drop", attachFrom("dataTransfer"));
form.addEventListener("dragover", (event) => isChat() && event.dataTransfer.types.includes("Files") && event.preventDefault());
byId("attach").addEventListener("click", () => byId("file").click());
byId("file").addEventListener("change", reporting(({ target }) => attach(target.files)));
byId("copy").addEventListener("click", reporting(copyCurl));
byId("key").addEventListener("change", reporting(showModels));
byId("models").addEventListener("change", () => (state.model = chosenModel()));
byId("cancel").addEventListener("click", () => running?.abort());
byId("reset").addEventListener("click", reporting(newChat));
for (const tab of form.elements.mode) tab.addEventListener("change", reporting(switchMode));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("run").click();
});
addEventListener("resize", fitTextareas);
addEventListener("pagehide", () => save(state));
showAfresh();
reporting(showModels)();
