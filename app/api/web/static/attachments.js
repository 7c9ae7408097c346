// The pictures that wait for the next message: chosen, pasted or dropped.

import { byId, element } from "./dom.js";
import { reporting } from "./notices.js";
import { drawPicture, readPicture } from "./pictures.js";
import { isChat, saveSoon, state } from "./state.js";

let reading = Promise.resolve();

// A message waits for this, or it would leave without a picture that is still being read.
export const picturesRead = () => reading;

export function showAttachments() {
  byId("pictures").replaceChildren(...state.pictures.map(drawAttachment));
  saveSoon();
}

function drawAttachment(picture, index) {
  const button = Object.assign(element("button", "", drawPicture(picture)), { type: "button", ariaLabel: "Remove this picture" });
  button.addEventListener("click", () => {
    state.pictures.splice(index, 1);
    showAttachments();
    (byId("pictures").children[index] ?? byId("attach")).focus();
  });
  return button;
}

const attach = reporting(async (files) => {
  if (!isChat()) throw new Error("Pictures go with a chat message. Switch to Chat to attach one.");
  reading = reading.then(() => Promise.allSettled(files.map(readPicture)));
  const results = await reading;
  state.pictures.push(...results.filter(({ value }) => value).map(({ value }) => ({ url: value })));
  showAttachments();
  const problems = results.flatMap(({ reason }) => reason?.message ?? []);
  if (problems.length) throw new Error(problems.join("\n"));
});

byId("attach").addEventListener("click", () => byId("file").click());
byId("file").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = ""; // or the same file could not be chosen twice
});
// Text that comes with a picture, as from a spreadsheet, is pasted as well.
byId("prompt").addEventListener("paste", ({ clipboardData: { files } }) => isChat() && files.length && attach([...files]));
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault(); // the browser would open the file in place of the page
  attach([...event.dataTransfer.files]);
});
