// The turns of a conversation. A turn is `{ asked, answers, shown }`: the messages that were sent, every answer
// that they got, and the index of the one that counts. An answer's `status` is "running", "done", "cancelled",
// "failed" or "interrupted".

import { state } from "./state.js";

const LOST_PICTURE = { type: "text", text: "[picture omitted]" };

export const answerOf = (turn) => turn?.answers[turn.shown];
export const lastTurn = () => state.turns[state.mode].at(-1);
export const partsOf = ({ content }) => (typeof content === "string" ? [{ type: "text", text: content }] : content);
const isLost = (part) => part.image_url?.url === null;

// The calls that the user can give a result.
export const openCalls = (answer) => (answer?.status === "done" && answer.message.tool_calls) || [];

const isEmpty = ({ message }) => !(message.content || message.reasoning_content || message.tool_calls);

export const messagesOf = (turns) => turns.flatMap((turn) => [...turn.asked, answerOf(turn).message]);

export function withoutLostPictures(message) {
  if (!partsOf(message).some(isLost)) return message;
  return { ...message, content: message.content.map((part) => (isLost(part) ? LOST_PICTURE : part)) };
}

// Adds an answer to a new turn or, if nothing is asked, to the last one.
export function beginAnswer(mode, asked, { model, prompt }) {
  const turns = state.turns[mode];
  if (asked.length || !turns.length) turns.push({ asked, answers: [], shown: 0 });
  if (asked.length) [state.drafts.chat, state.pictures] = ["", []];
  const turn = turns.at(-1);
  const before = answerOf(turn);
  turn.answers = turn.answers.filter((each) => each.status === "done" || !isEmpty(each));
  const message = { role: "assistant", content: "" };
  const replaces = turn.answers.indexOf(before);
  const answer = { model, prompt, message, replaces, status: "running", ending: "", notes: [], results: [] };
  turn.shown = turn.answers.push(answer) - 1;
  return answer;
}

export function addChoice({ message }, { text, delta = {} }) {
  message.content += text ?? delta.content ?? "";
  if (delta.reasoning_content) message.reasoning_content = (message.reasoning_content ?? "") + delta.reasoning_content;
  for (const { index, id, function: part } of delta.tool_calls ?? []) {
    message.tool_calls ??= [];
    message.tool_calls[index] ??= { id, type: "function", function: { name: part.name, arguments: "" } };
    message.tool_calls[index].function.arguments += part.arguments;
  }
}

// Puts the last turn's message back in its box, ahead of what was typed meanwhile.
function takeBack() {
  const parts = state.turns.chat.pop().asked.filter(({ role }) => role === "user").flatMap(partsOf);
  state.drafts.chat = [...parts.map((part) => part.text), state.drafts.chat].filter(Boolean).join("\n");
  state.pictures.unshift(...parts.map((part) => part.image_url).filter(Boolean));
}

// Marks the running answer, if any, as a fragment. A whole answer to the same question takes its place again.
export function abandonAnswer(mode, status, reason) {
  const turn = state.turns[mode].at(-1);
  const answer = answerOf(turn);
  if (answer?.status !== "running") return;
  Object.assign(answer, { status, ending: `${isEmpty(answer) ? "No answer" : "Unfinished"}: ${reason}.` });
  const before = turn.answers[answer.replaces];
  const isSameQuestion = before && (mode === "chat" || (status !== "failed" && before.prompt === answer.prompt));
  if (isSameQuestion && (before.status === "done" || isEmpty(answer))) {
    turn.shown = answer.replaces;
    if (isEmpty(answer)) turn.answers.pop();
  } else if (mode === "chat" && isEmpty(answer)) {
    takeBack();
  }
}
