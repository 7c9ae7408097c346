// Draws the conversation. A turn is `{ asked, answer }`: the messages that were sent, and the one that came.

import { byId, element } from "./dom.js";

const NEAR_END_PX = 40;

export const drawPicture = (url) => Object.assign(element("img", "picture"), { src: url, alt: "Attached picture" });

function drawContent(content) {
  if (typeof content === "string") return [content];
  return content.map((part) => (part.type === "text" ? element("div", "", part.text) : drawPicture(part.image_url.url)));
}

const labelled = (label, ...children) => element("div", "call", element("small", "", label), ...children);
const drawCall = ({ function: call }) => labelled("Tool call", element("code", "", `${call.name}(${call.arguments})`));

function drawMessage({ role, content, reasoning_content: reasoning, tool_calls: calls = [] }) {
  if (role === "tool") return element("li", "text tool", labelled("Tool result", element("code", "", content)));
  const thought = reasoning ? [element("details", "reasoning", element("summary", "", "Reasoning"), reasoning)] : [];
  return element("li", `text ${role}`, ...thought, ...drawContent(content), ...calls.map(drawCall));
}

function drawOpenCall(call) {
  const drawn = drawCall(call);
  drawn.append(Object.assign(element("input"), { placeholder: "Its result", ariaLabel: `Result of ${call.function.name}` }));
  return drawn;
}

// What was typed under each of the last answer's tool calls.
export const readResults = () => [...byId("calls").querySelectorAll("input")].map((input) => input.value);
export const showResults = (results) => byId("calls").querySelectorAll("input").forEach((input, i) => (input.value = results[i] ?? ""));

// Keeps the end in sight while `change` runs, unless the reader has scrolled away from it.
export function following(change) {
  const box = byId("transcript");
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_END_PX;
  change();
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}

export function showAnswer({ content = "", reasoning_content: reasoning = "", tool_calls: calls = [] } = {}) {
  for (const [id, text] of Object.entries({ answer: content, reasoning })) {
    const shown = byId(id).textContent; // appending keeps the reader's selection
    if (text.startsWith(shown)) byId(id).append(text.slice(shown.length));
    else byId(id).textContent = text;
  }
  byId("thought").hidden = !reasoning;
  byId("calls").replaceChildren(...calls.map(drawOpenCall));
}

export const messagesOf = (turns) => turns.flatMap(({ asked, answer }) => [...asked, answer]);

export function showTurns(turns) {
  byId("history").replaceChildren(...messagesOf(turns).slice(0, -1).map(drawMessage));
  showAnswer(turns.at(-1)?.answer);
  byId("transcript").scrollTop = byId("transcript").scrollHeight;
}
