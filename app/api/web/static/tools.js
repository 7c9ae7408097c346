// Draws tool calls, and takes the results that the user types under them.

import { openCalls } from "./conversation.js";
import { byId, element } from "./dom.js";

const labelled = (label, text) => element("div", "call", element("small", "", label), element("code", "", text));

export const drawCall = ({ function: call }) => labelled("Tool call", `${call.name}(${call.arguments})`);
export const drawResult = (text) => labelled("Tool result", text);

export const firstUnfilledResult = () => [...byId("calls").querySelectorAll("textarea")].find((box) => !box.value);

// Enter goes on to an empty result, and runs when there is none. Shift+Enter breaks the line.
function goOn(event) {
  if (event.key !== "Enter" || event.shiftKey || event.ctrlKey || event.metaKey || event.isComposing) return;
  event.preventDefault();
  const unfilled = firstUnfilledResult();
  if (unfilled) unfilled.focus();
  else byId("run").click();
}

function drawResultBox({ function: call }, results, index) {
  const box = Object.assign(element("textarea"), { rows: 1, placeholder: "Its result", value: results[index] ?? "" });
  box.ariaLabel = `Result of ${call.name}(${call.arguments})`;
  box.addEventListener("input", () => (results[index] = box.value));
  box.addEventListener("keydown", goOn);
  return box;
}

export function showCalls(answer) {
  const drawn = (answer?.message.tool_calls ?? []).map(drawCall);
  openCalls(answer).forEach((call, index) => drawn[index].append(drawResultBox(call, answer.results, index)));
  if (byId("calls").contains(document.activeElement)) byId("prompt").focus();
  byId("calls").replaceChildren(...drawn);
}
