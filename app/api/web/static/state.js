// All that was typed, chosen or answered, but the API key. The page is drawn from this.

import { byId } from "./dom.js";
import { restore, save } from "./storage.js";

const SAVE_DELAY_MS = 300;

export const state = {
  mode: "completion",
  model: null,
  settings: {},
  drafts: { completion: "Machine learning is", chat: "Name three rivers." },
  turns: { completion: [], chat: [] }, // all completions are answers of one turn, which asks nothing
  pictures: [], // for the next message, each as `{ url }`
  ...restore(),
};

export const isChat = () => state.mode === "chat";

let timer = null;

function saveNow() {
  clearTimeout(timer);
  timer = null;
  const isSaved = save(state);
  byId("unsaved").hidden = isSaved;
  return isSaved;
}

// A phone may discard a tab with no event, so saving cannot wait for the page to close.
export function saveSoon() {
  timer ??= setTimeout(saveNow, SAVE_DELAY_MS);
}

addEventListener("pagehide", saveNow);
addEventListener("beforeunload", (event) => saveNow() || event.preventDefault());
