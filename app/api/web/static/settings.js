// Reads the side panel into request fields. The server judges their ranges.

import { byId } from "./dom.js";

const ESCAPES = { n: "\n", t: "\t", r: "\r", "\\": "\\" };

const lines = (input) => input.value.split("\n").filter((line) => line !== "");
const unescape = (line) => line.replace(/\\([ntr\\])/g, (_, letter) => ESCAPES[letter]);
const unlessEmpty = (list) => (list.length ? list : undefined);
const labelOf = (input) => input.labels[0].firstChild.textContent.trim();

function toNumber(text, input) {
  const number = Number(text);
  const label = labelOf(input);
  if (!Number.isFinite(number)) throw new Error(`${label}: "${text}" is not a number.`);
  if (Math.abs(number) > Number.MAX_SAFE_INTEGER) throw new Error(`${label}: ${text} is too large for a browser.`);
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
    throw new Error(`${labelOf(input)}: ${error.message}`);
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
