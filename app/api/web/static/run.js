// Runs one request at a time, and records its answer.

import { startStream } from "./api.js";
import { abandonAnswer, addChoice, beginAnswer } from "./conversation.js";
import { byId, setAvailable } from "./dom.js";
import { apiKey, isModelOffered, loadModels } from "./models.js";
import { say } from "./notices.js";
import { buildRequest } from "./request.js";
import { saveSoon, state } from "./state.js";
import { scrollToEnd, showProgress } from "./transcript.js";
import { show } from "./view.js";
import { rewordError, rewordWarning } from "./wording.js";

let running = null;

export const cancel = () => running?.abort();

function setRunning(controller) {
  running = controller;
  setAvailable(byId("cancel"), Boolean(controller));
  for (const id of ["run", "reset"]) setAvailable(byId(id), !controller);
}

async function receive(answer, request, signal) {
  const { requestId, warnings, choices } = await startStream(request, apiKey(), signal);
  answer.notes = [...new Set(warnings.map((warning) => rewordWarning(warning, answer.model)))];
  let last;
  for await (const choice of choices) {
    addChoice(answer, choice);
    last = choice;
    showProgress();
    saveSoon();
  }
  const { explanation, finish_reason, stop_reason } = last;
  const isPattern = Boolean(request.body.stop_regex?.includes(stop_reason));
  answer.details = { ...explanation, finish_reason, stop_reason, isPattern, requestId };
  Object.assign(answer, { status: "done", ending: explanation.summary, isCutShort: finish_reason === "length" });
}

async function ask(signal) {
  const request = await buildRequest(signal);
  const { mode } = state;
  const answer = beginAnswer(mode, request.asked, request.body);
  say("Running…");
  show();
  scrollToEnd();
  byId("desk").scrollIntoView({ block: "nearest" });
  try {
    await receive(answer, request, signal);
    say("Done");
    byId("spoken").textContent = `${answer.message.content}\n${answer.ending}`;
  } catch (error) {
    if (signal.aborted) abandonAnswer(mode, "cancelled", "you cancelled it");
    else abandonAnswer(mode, "failed", "the request failed");
    throw rewordError(error, answer.model);
  } finally {
    show();
    if (answer.status === "failed" || !isModelOffered()) loadModels().catch(() => {}); // the run reports its own error
  }
}

export async function run() {
  if (running) return;
  setRunning(new AbortController());
  try {
    await ask(running.signal);
  } catch (error) {
    say(running.signal.aborted ? "Cancelled" : "");
    if (!running.signal.aborted) throw error;
  } finally {
    setRunning(null);
  }
}
