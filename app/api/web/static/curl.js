// Copies a request as a shell command.

import { byId } from "./dom.js";
import { say } from "./notices.js";

// The key stays out of the command, which people paste into chats and tickets. The body goes on standard input,
// since one picture is more than an argument can hold.
function asCurl({ path, body }, hasKey) {
  const url = new URL(path, location.href).href;
  return [
    `curl '${url.replaceAll("'", "%27")}'`,
    "-H 'Content-Type: application/json'",
    ...(hasKey ? ['-H "Authorization: Bearer $STOPLINE_API_KEY"'] : []),
    `--data-binary @- <<'JSON'\n${JSON.stringify(body)}\nJSON\n`,
  ].join(" \\\n  ");
}

export async function copyCurl(request, hasKey) {
  const command = asCurl(request, hasKey);
  Object.assign(byId("curl"), { textContent: command, hidden: false });
  try {
    await navigator.clipboard.writeText(command);
    say("Copied");
  } catch {
    // Browsers keep the clipboard from a page that is neither local nor on HTTPS.
    getSelection().selectAllChildren(byId("curl"));
    say("Selected; copy it with Ctrl+C");
  }
}
