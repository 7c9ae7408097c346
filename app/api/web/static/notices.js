// The status line and the error box.

import { byId } from "./dom.js";

// An error that the user can mend in `field`.
export const fieldError = (field, message) => Object.assign(new Error(message), { field });

export const say = (text) => (byId("status").textContent = text);

function showError({ message, field }) {
  Object.assign(byId("error"), { textContent: message, hidden: !message });
  for (const each of document.querySelectorAll("[aria-invalid]")) each.ariaInvalid = null;
  if (field) field.ariaInvalid = "true";
  if (field === document.activeElement) field.scrollIntoView({ block: "nearest" }); // the box may have covered it
}

// Makes a listener of an action that may fail.
export const reporting = (action) => async (event) => {
  showError({ message: "" });
  try {
    await action(event);
  } catch (error) {
    showError(error);
  }
};
