// The model picker. Every request names `state.model`, and only the user changes it once it is set.
// The menu lies unseen over the name, which can then wrap on a phone.

import { getModelNames } from "./api.js";
import { byId } from "./dom.js";
import { saveSoon, state } from "./state.js";

const menu = byId("models");
let offered, offeredTo; // the names that the server lists, if known, and for which key
let latestLoad;

export const apiKey = () => byId("key").value.trim();
export const isModelOffered = () => Boolean(offered?.includes(state.model));

function showModels() {
  const names = [...new Set([...(offered ?? []), state.model])].filter(Boolean);
  menu.replaceChildren(...names.map((name) => new Option(name, name, false, name === state.model)));
  const isGone = Boolean(offered && state.model) && !isModelOffered();
  if (isGone) menu.selectedOptions[0].append(" (unavailable)");
  menu.hidden = names.length < 2;
  byId("model").textContent = state.model;
  byId("gone").hidden = !isGone;
}

export function loadModels(signal) {
  const key = apiKey();
  const load = Promise.allSettled([getModelNames(key, signal)]).then(([{ value: names, reason }]) => {
    if (load !== latestLoad) return latestLoad; // which may be for another key
    if (names || key !== offeredTo) [offered, offeredTo] = [names, key];
    state.model ??= names?.[0] ?? null;
    showModels();
    if (reason) throw reason;
  });
  return (latestLoad = load);
}

menu.addEventListener("change", () => {
  state.model = menu.value;
  showModels();
  saveSoon();
});
showModels();
