// The model picker. The menu lies unseen over the chosen name, which can then be cut short on a phone.

import { getModelNames } from "./api.js";
import { byId } from "./dom.js";

const menu = byId("models");
const showChoice = () => (byId("model").textContent = menu.value);

export const chosenModel = () => menu.value || undefined;

export async function loadModels(key, wanted) {
  const names = await getModelNames(key);
  menu.replaceChildren(...names.map((name) => new Option(name, name, false, name === wanted)));
  menu.hidden = names.length < 2;
  showChoice();
}

menu.addEventListener("change", showChoice);
