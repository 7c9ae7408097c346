// Connects the controls to what they do.

import { abandonAnswer, lastTurn } from "./conversation.js";
import { copyCurl } from "./curl.js";
import { byId, fitTextareas, onPress } from "./dom.js";
import { isFleetShown } from "./fleet.js";
import { apiKey, isModelOffered, loadModels } from "./models.js";
import { reporting, say } from "./notices.js";
import { buildRequest } from "./request.js";
import { cancel, run } from "./run.js";
import { isChat, saveSoon, state } from "./state.js";
import { scrollToEnd, showQuestion } from "./transcript.js";
import { show } from "./view.js";

const form = byId("form");
let undoReset = null;

function reset() {
  const turns = state.turns[state.mode].splice(0);
  const pictures = isChat() ? state.pictures.splice(0) : [];
  if (!turns.length && !pictures.length) return; // a double click keeps its Undo
  undoReset = () => {
    state.turns[state.mode] = turns;
    state.pictures.unshift(...pictures);
    show();
    byId("reset").focus();
  };
  say("");
  show();
  byId("undo").hidden = false;
}

async function switchMode() {
  state.mode = form.elements.mode.value;
  show();
  scrollToEnd();
  if (!isModelOffered()) await loadModels(); // a missing key is still missing
}

function turnPage(step) {
  lastTurn().shown += step;
  show();
}

const refreshModels = reporting(() => loadModels());

byId("prompt").addEventListener("input", ({ target }) => {
  state.drafts[state.mode] = target.value;
  showQuestion();
});
form.addEventListener("input", () => {
  fitTextareas();
  saveSoon();
});
form.addEventListener("submit", (event) => event.preventDefault());
byId("key").addEventListener("change", refreshModels);
for (const tab of form.elements.mode) tab.addEventListener("change", reporting(switchMode));
onPress(byId("run"), reporting((event) => isFleetShown() || run(event))); // Enter in a one-line field presses it too
onPress(byId("cancel"), cancel);
onPress(byId("copy"), reporting(async () => copyCurl(await buildRequest(), Boolean(apiKey()))));
onPress(byId("reset"), reporting(reset));
onPress(byId("undo"), () => undoReset());
onPress(byId("earlier"), reporting(() => turnPage(-1)));
onPress(byId("later"), reporting(() => turnPage(1)));
document.addEventListener("keydown", (event) => {
  if (event.isComposing || isFleetShown()) return;
  if (event.key === "Escape") cancel();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    byId("run").click();
  }
});
addEventListener("resize", fitTextareas);

for (const mode in state.turns) abandonAnswer(mode, "interrupted", "the page was reloaded");
show();
refreshModels();
