// Everything that reaches the page goes through these, as text nodes and never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Unlike `disabled`, this leaves the keyboard's focus where it is.
export const setAvailable = (button, isAvailable) => (button.ariaDisabled = String(!isAvailable));
export const onPress = (button, action) =>
  button.addEventListener("click", (event) => button.ariaDisabled === "true" || action(event));

// Makes each text box as tall as its text, so that no line in it acts unseen.
export function fitTextareas() {
  for (const box of document.querySelectorAll("textarea")) {
    box.style.height = "";
    if (box.scrollHeight > box.clientHeight) box.style.height = `${box.scrollHeight + 2 * box.clientTop}px`;
  }
}
