// The Fleet tab: asks for the server's status while it is in view, and switches between the page's two tabs.

import { getStatus } from "./api.js";
import { byId, fitTextareas } from "./dom.js";
import { drawFleet } from "./groups.js";
import { apiKey } from "./models.js";

const POLL_MS = 1000, GIVE_UP_MS = 10000;
let timer, latestPoll;

export const isFleetShown = () => location.hash === "#fleet";

async function poll() {
  clearTimeout(timer);
  const own = (latestPoll = Symbol());
  if (!isFleetShown() || document.hidden) return;
  const [{ value: status, reason }] = await Promise.allSettled([getStatus(apiKey(), AbortSignal.timeout(GIVE_UP_MS))]);
  if (own !== latestPoll) return; // which may be for another key
  timer = setTimeout(poll, POLL_MS);
  const message = reason?.message ?? "", box = byId("fleet-error");
  if (box.textContent !== message) Object.assign(box, { textContent: message, hidden: !message });
  byId("fleet-models").classList.toggle("stale", Boolean(reason));
  if (status) drawFleet(status);
}

function switchTab() {
  byId("form").classList.toggle("on-fleet", isFleetShown());
  byId("to-fleet").ariaCurrent = isFleetShown() ? "page" : null;
  byId("to-playground").ariaCurrent = isFleetShown() ? null : "page";
  fitTextareas();
  poll();
}

addEventListener("hashchange", switchTab);
document.addEventListener("visibilitychange", poll);
byId("key").addEventListener("change", poll);
switchTab();
