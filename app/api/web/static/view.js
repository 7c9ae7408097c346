// Draws the page from its state.

import { showAttachments } from "./attachments.js";
import { answerOf, lastTurn } from "./conversation.js";
import { byId, fitTextareas } from "./dom.js";
import { showExplanation } from "./explanation.js";
import { isChat, saveSoon, state } from "./state.js";
import { showTranscript } from "./transcript.js";

const form = byId("form");
const prompt = byId("prompt");

// The parts are moved, not restyled, so that Tab and a screen reader follow the order that is seen.
function arrange() {
  form.className = form.elements.mode.value = state.mode;
  byId("composer")[isChat() ? "before" : "after"](byId("output"));
  byId("transcript")[isChat() ? "after" : "before"](byId("notices"));
  byId("prompt-label").textContent = isChat() ? "Message" : "Prompt";
  byId("reset").textContent = isChat() ? "New chat" : "Clear";
}

export function show() {
  if (form.className !== state.mode) arrange();
  if (prompt.value !== state.drafts[state.mode]) prompt.value = state.drafts[state.mode];
  prompt.placeholder = isChat() && lastTurn() ? "Reply, or leave empty to run it again" : "";
  byId("curl").hidden = byId("undo").hidden = true;
  showAttachments();
  showTranscript();
  showExplanation(answerOf(lastTurn())?.details);
  fitTextareas();
  saveSoon();
}
