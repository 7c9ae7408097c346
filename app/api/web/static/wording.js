// Puts the server's errors and warnings, which name the API's fields, in the page's words.

import { fieldError } from "./notices.js";
import { findField, labelOf } from "./settings.js";

const PART = /^messages\[\d+\]\.content\[\d+\]/;

export function rewordError(error, model) {
  const { message, param, code, status } = error;
  if (code === "model_not_found") {
    return new Error(`${model} is not on this server, or not open to this API key. Choose a model at the top of the page.`);
  }
  if (status === 413) return new Error(`This is too much to send. Remove a picture, or start a new chat: ${message}`);
  if (!param) return error;
  if (PART.test(param)) {
    if (param.endsWith(".type")) return new Error(`${model} cannot see pictures. Remove them, or choose another model.`);
    return new Error(`A picture was refused: ${message.replaceAll(param, "it")}`);
  }
  const field = findField(param.match(/^\w*/)[0]);
  return field ? fieldError(field, `The server refused ${labelOf(field)}: ${message}`) : error;
}

export function rewordWarning(warning, model) {
  if (!warning.includes("'image_url'")) return `The server warns: ${warning}`;
  return `${model} cannot see pictures, so it got a note in place of each.`;
}
