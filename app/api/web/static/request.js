// Builds the request that Run sends and Copy as curl copies.

import { picturesRead } from "./attachments.js";
import { answerOf, lastTurn, messagesOf, openCalls, withoutLostPictures } from "./conversation.js";
import { byId } from "./dom.js";
import { loadModels } from "./models.js";
import { fieldError } from "./notices.js";
import { readSettings, readTools } from "./settings.js";
import { isChat, state } from "./state.js";
import { firstUnfilledResult } from "./tools.js";

// The results of all the last answer's calls, or of none.
function readResults() {
  const answer = answerOf(lastTurn());
  if (!answer?.results.some(Boolean)) return [];
  const unfilled = firstUnfilledResult();
  unfilled?.focus();
  if (unfilled) throw fieldError(unfilled, `${unfilled.ariaLabel} is empty. Give each call its result.`);
  return openCalls(answer).map(({ id }, index) => ({ role: "tool", tool_call_id: id, content: answer.results[index] }));
}

function readMessage() {
  const text = state.drafts.chat;
  const parts = state.pictures.map((picture) => ({ type: "image_url", image_url: picture }));
  if (state.pictures.some(({ url }) => !url)) {
    throw new Error("A picture was not kept over the reload. Remove it, and attach it again.");
  }
  if (text) parts.push({ type: "text", text });
  return parts.length ? [{ role: "user", content: state.pictures.length ? parts : text }] : [];
}

// `asked` is what the request adds to the chat: nothing, when it runs the last turn again.
export async function buildRequest(signal) {
  await picturesRead();
  if (!state.model) await loadModels(signal);
  if (!state.model) throw new Error("The server lists no model to run.");
  const fields = { model: state.model, ...readSettings() };
  if (!isChat()) return { path: "v1/completions", body: { prompt: state.drafts.completion, ...fields }, asked: [] };

  const asked = [...readResults(), ...readMessage()];
  const earlier = messagesOf(state.turns.chat);
  if (!asked.length && !earlier.pop()) throw fieldError(byId("prompt"), "Type a message first.");
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  const messages = [...system, ...earlier.map(withoutLostPictures), ...asked];
  return { path: "v1/chat/completions", body: { messages, tools: readTools(), ...fields }, asked };
}
