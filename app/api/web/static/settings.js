// Reads the side panel into request fields. The server judges their ranges.

import { byId } from "./dom.js";
import { fieldError } from "./notices.js";
import { state } from "./state.js";

const ESCAPES = { n: "\n", t: "\t", r: "\r", "\\": "\\" };

const panel = byId("settings");

// A box that holds nothing but line breaks means just those.
const lines = ({ value }) => (/^\n+$/.test(value) ? [value] : value.split("\n").filter(Boolean));
const unescape = (line) => line.replace(/\\([ntr\\])/g, (_, letter) => ESCAPES[letter]);
const unlessEmpty = (list) => (list.length ? list : undefined);

export const labelOf = (input) => [...input.labels[0].childNodes].find((node) => node instanceof Text).data.trim();

// The control that fills a field of the request.
export const findField = (name) => [...panel.querySelectorAll("input, textarea")].find((each) => each.name === name);

function toNumber(text, input) {
  const number = Number(text);
  const label = labelOf(input);
  if (!Number.isFinite(number)) throw fieldError(input, `${label}: "${text}" is not a number.`);
  if (Math.abs(number) > Number.MAX_SAFE_INTEGER) throw fieldError(input, `${label}: ${text} is too large for a browser.`);
  return number;
}

// Each gives undefined for a field that was left empty, which JSON then omits.
const READERS = {
  flag: (input) => input.checked || undefined,
  number: (input) => (input.value.trim() ? toNumber(input.value, input) : undefined),
  numbers: (input) => input.value.match(/[^\s,[\]]+/g)?.map((text) => toNumber(text, input)),
  lines: (input) => unlessEmpty(lines(input)),
  texts: (input) => unlessEmpty(lines(input).map(unescape)),
};

// One JSON object, or a list of them.
function readObjects(input) {
  try {
    return [JSON.parse(input.value.trim() || "[]")].flat();
  } catch (error) {
    throw fieldError(input, `${labelOf(input)}: ${error.message}`);
  }
}

function readCriteria() {
  const criteria = ["json", "repetition"].filter((type) => byId(type).checked).map((type) => ({ type }));
  const seconds = READERS.number(byId("deadline"));
  if (seconds !== undefined) criteria.push({ type: "deadline", seconds });
  return unlessEmpty([...criteria, ...readObjects(byId("criteria"))]);
}

export const readTools = () => unlessEmpty(readObjects(byId("tools")));

export function readSettings() {
  const inputs = [...document.querySelectorAll("[data-kind]")];
  const fields = Object.fromEntries(inputs.map((input) => [input.name, READERS[input.dataset.kind](input)]));
  return { ...fields, stop_criteria: readCriteria() };
}

const valueKey = (control) => (control.type === "checkbox" ? "checked" : "value");

for (const control of panel.querySelectorAll("input, textarea")) {
  const name = control.id || control.name;
  control[valueKey(control)] = state.settings[name] ?? control[valueKey(control)];
  control.addEventListener("input", () => (state.settings[name] = control[valueKey(control)]));
}

// Enter on an empty line asks for a line break as the stop, so it is written as one that can be seen.
function spellLineBreak(event) {
  const { value, selectionStart: start, selectionEnd: end } = event.target;
  const isEmptyLine = [value[start - 1], value[end]].every((neighbour) => (neighbour ?? "\n") === "\n");
  if (event.inputType !== "insertLineBreak" || !isEmptyLine) return;
  event.preventDefault();
  event.target.setRangeText("\\n", start, end, "end");
  event.target.dispatchEvent(new Event("input", { bubbles: true }));
}

for (const box of panel.querySelectorAll("textarea[data-kind]")) box.addEventListener("beforeinput", spellLineBreak);
