// Draws the conversation: the earlier messages, and the last answer with the reason why it ended.

import { answerOf, lastTurn, partsOf } from "./conversation.js";
import { byId, element, setAvailable } from "./dom.js";
import { drawPicture } from "./pictures.js";
import { isChat, state } from "./state.js";
import { drawCall, drawResult, showCalls } from "./tools.js";

const NEAR_END_PX = 40;

const box = byId("transcript");
let isFollowing = true;

// The end stays in sight, whatever grows or shrinks, until the reader scrolls up from it.
let lastTop = 0;
box.addEventListener("scroll", () => {
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_END_PX;
  isFollowing = isAtEnd || (isFollowing && box.scrollTop >= lastTop);
  lastTop = box.scrollTop;
});
const follow = () => isFollowing && (box.scrollTop = box.scrollHeight);
const resizes = new ResizeObserver(follow);
for (const each of [box, byId("content")]) resizes.observe(each);
// A reader who opens the reasoning or types a result wants to stay there.
box.addEventListener("focusin", ({ target }) => target.matches("summary, textarea") && (isFollowing = false));

const drawPart = (part) => (part.type === "text" ? element("div", "", part.text) : drawPicture(part.image_url));
const drawItem = (role, speaker, ...children) => Object.assign(element("li", `text ${role}`, ...children), { ariaLabel: speaker });

function drawAsked(message) {
  if (message.role === "tool") return drawItem("tool", "Tool", drawResult(message.content));
  return drawItem("user", "You", ...partsOf(message).map(drawPart));
}

function drawAnswered({ message, model, status, ending, isCutShort }, namesModel) {
  const { content, reasoning_content: reasoning, tool_calls: calls = [] } = message;
  const item = drawItem("assistant", model, content, ...calls.map(drawCall));
  if (reasoning) item.prepend(element("details", "aside", element("summary", "", "Reasoning"), reasoning));
  if (status !== "done" || isCutShort) item.append(element("small", "mark unfinished", ending));
  if (namesModel) item.append(element("small", "mark", model));
  return item;
}

function showHistory(turns) {
  const namesModel = new Set(turns.map((turn) => answerOf(turn).model)).size > 1;
  const drawTurn = (turn) => [...turn.asked.map(drawAsked), drawAnswered(answerOf(turn), namesModel)];
  byId("history").replaceChildren(...turns.flatMap(drawTurn).slice(0, -1));
}

function showEnding(turn) {
  const { status, ending, model, details } = answerOf(turn);
  byId("ending").className = ["done", "running"].includes(status) ? "" : "unfinished";
  byId("summary").textContent = ending;
  byId("author").textContent = model;
  byId("more").hidden = !details;
  byId("pager").hidden = turn.answers.length < 2;
  byId("place").textContent = `${turn.shown + 1} of ${turn.answers.length}`;
  setAvailable(byId("earlier"), status !== "running" && turn.shown > 0);
  setAvailable(byId("later"), turn.shown < turn.answers.length - 1);
}

// A completion says so when the prompt in the box is not the one that it answers.
export function showQuestion() {
  const prompt = answerOf(lastTurn())?.prompt;
  byId("question").hidden = isChat() || prompt === undefined || prompt === state.drafts.completion;
  byId("asked").textContent = prompt;
}

// Draws what a chunk can change.
export function showProgress() {
  const answer = answerOf(lastTurn());
  if (answer?.status === "running") showMessage(answer);
}

function showMessage(answer) {
  const { content = "", reasoning_content: reasoning = "" } = answer?.message ?? {};
  for (const [id, text] of Object.entries({ answer: content, reasoning })) {
    const shown = byId(id).textContent; // appending keeps the reader's selection
    if (text.startsWith(shown)) byId(id).append(text.slice(shown.length));
    else byId(id).textContent = text;
  }
  byId("thought").hidden = !reasoning;
  byId("notes").replaceChildren(...(answer?.notes ?? []).map((note) => element("p", "note", note)));
  showCalls(answer);
}

export function showTranscript() {
  const turn = lastTurn();
  const answer = answerOf(turn);
  showHistory(state.turns[state.mode]);
  showQuestion();
  showMessage(answer);
  byId("answer").ariaBusy = String(answer?.status === "running");
  byId("empty").hidden = Boolean(turn);
  byId("ending").hidden = !turn;
  if (turn) showEnding(turn);
}

export function scrollToEnd() {
  isFollowing = true;
  follow();
}
