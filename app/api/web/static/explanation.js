// Draws why an answer stopped where it did.

import { byId, element } from "./dom.js";

const VISIBLE = { " ": "·", "\n": "↵", "\t": "⇥", "\r": "␍" };
// The server spells a byte that is only part of a character as \xf0.
const UNIT = /\\x[89a-f][0-9a-f]|[^]/gu;

const quote = (value) => (value === null || value === "" ? "none" : JSON.stringify(value));

function duration(seconds) {
  if (seconds === null) return "none";
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(2)} s`;
}

function hex(unit) {
  if (unit.length === 4) return unit.slice(2);
  return Array.from(new TextEncoder().encode(unit), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

const units = (text) => text.match(UNIT) ?? [];

// Splits each token into what the answer kept and what was cut. `cutText` is the end of what they spell, less
// any hidden special token: one that does not fit it is such a token, lying within the cut.
function splitAtCut(tokens, cutText) {
  let cut = [...cutText].map(hex).join("");
  const split = tokens.map(({ id, text }) => ({ id, kept: text, lost: "" }));
  for (let index = split.length - 1; index >= 0 && cut; index--) {
    const kept = units(split[index].kept);
    const spelled = kept.map(hex).join("");
    const isHidden = !(cut.endsWith(spelled) || spelled.endsWith(cut));
    const lost = isHidden ? kept.splice(0) : [];
    while (kept.length && cut) {
      lost.unshift(kept.pop());
      cut = cut.slice(0, -hex(lost[0]).length);
    }
    Object.assign(split[index], { kept: kept.join(""), lost: lost.join("") });
  }
  return split;
}

function spell(text) {
  const parts = text.split(/([ \n\t\r])/).filter(Boolean);
  return parts.map((part) => (Object.hasOwn(VISIBLE, part) ? element("span", "blank", VISIBLE[part]) : part));
}

function drawToken({ id, kept, lost }) {
  const text = element("bdi", "", ...spell(kept), ...(lost ? [element("del", "", ...spell(lost))] : []));
  return element("span", "token", text, element("small", "", String(id)));
}

function drawTokens(box, tokens) {
  box.replaceChildren();
  for (const token of tokens) box.append(drawToken(token));
}

export function showExplanation(explanation) {
  byId("why").hidden = !explanation;
  if (!explanation) return;
  const { tokens, prompt_tokens, first_token_s, total_s, finish_reason, stop_reason, isPattern, requestId } = explanation;
  const rate = (tokens.length - 1) / (total_s - first_token_s);
  const facts = {
    "Finish reason": finish_reason,
    "Stop reason": isPattern ? stop_reason : quote(stop_reason),
    Matched: quote(explanation.matched_text),
    Cut: quote(explanation.cut_text),
    Tokens: `${prompt_tokens.length} in, ${tokens.length} out`,
    ...(explanation.fetched_tokens ? { Fetched: `${explanation.fetched_tokens} tokens, from a ${explanation.prompt_source} group` } : {}),
    Queued: duration(explanation.queued_s),
    "First token": duration(first_token_s),
    Total: duration(total_s),
    Speed: rate > 0 && Number.isFinite(rate) ? `${Math.round(rate)} tokens/s` : "none",
    "Request id": requestId,
  };
  byId("facts").replaceChildren(
    ...Object.entries(facts).map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))),
  );
  drawTokens(byId("prompt-tokens"), splitAtCut(prompt_tokens, ""));
  drawTokens(byId("tokens"), splitAtCut(tokens, explanation.cut_text));

  const line = element("i", "line");
  const firstCut = byId("tokens").querySelector("del");
  if (firstCut) firstCut.before(line);
  else byId("tokens").append(line);
  byId("tokens").scrollTop = byId("tokens").scrollHeight;
}
