// Draws a status. A model's card stays between polls, so that what is open, focused or scrolled stays so.

import { drawLatency, SPAN_S } from "./chart.js";
import { byId, element } from "./dom.js";

const MEASURES = { first_token_s: "First token", token_s: "Later tokens" };
const cards = new Map(); // by model

const percent = (share) => (share === null ? "–" : `${Math.round(share * 100)}%`);
const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const badge = (state) => element("span", `badge ${state}`, state);

function ago(seconds) {
  if (seconds < 120) return `${Math.max(0, Math.round(seconds))} s ago`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min ago` : `${Math.round(seconds / 3600)} h ago`;
}

function gauge(share) {
  const bar = Object.assign(element("meter"), { value: share, high: 0.9, optimum: 0, ariaHidden: "true" });
  return element("span", "gauge", bar, percent(share));
}

const COLUMNS = {
  Group: (group) => group.id,
  Node: (group) => group.node,
  State: (group) => badge(group.state),
  Role: (group) => group.role,
  Weights: (group) => group.weight_version ?? (group.weights || "–"),
  Running: (group) => group.running,
  Waiting: (group) => group.waiting,
  "KV use": (group) => gauge(group.kv_use),
  "Hit rate": (group) => percent(group.hit_rate),
  Adapters: (group) => group.adapters.join(", ") || "–",
};

// Leaves equal content alone, so that it can be selected and copied.
function fill(parent, ...children) {
  const wanted = element("div", "", ...children).childNodes;
  if (wanted.length !== parent.childNodes.length) return parent.replaceChildren(...wanted);
  for (const [index, node] of [...wanted].entries()) {
    const shown = parent.childNodes[index];
    if (shown.isEqualNode(node)) continue;
    if (shown.nodeName === "TR" && node.nodeName === "TR") fill(shown, ...node.childNodes);
    else shown.replaceWith(node);
  }
}

function makeCard(name) {
  const [head, charts, notes, rows, settings] = [
    ["div", "model-head"], ["div", "charts"], ["div", "model-notes"], ["tbody"], ["dl", "in-force"],
  ].map((each) => element(each[0], each[1]));
  const titles = element("tr", "", ...Object.keys(COLUMNS).map((title) => element("th", "", title)));
  const table = element("div", "scrolls", element("table", "", element("thead", "", titles), rows));
  Object.assign(table, { tabIndex: 0, role: "region", ariaLabel: `Groups of ${name}` });
  const details = element("details", "", element("summary", "", "Settings in force"), settings);
  const root = element("article", "card", head, charts, table, notes, details);
  return { root, head, charts, table, rows, notes, settings, history: { first_token_s: [], token_s: [] } };
}

function drawModel(card, model, now) {
  const { settings, scaling, groups } = model;
  const fewest = settings.min_replicas, most = settings.max_replicas ?? Math.max(1, fewest);
  const size = `${fewest < most ? `${fewest} to ` : ""}${count(most, "group")} of ${count(model.ranks, "rank")}`;
  fill(card.head, element("h2", "", model.name), badge(model.state), element("small", "", `${settings.engine} on ${settings.device}, ${size}`));

  const charts = Object.entries(MEASURES).map(([name, title]) => {
    const latest = model.latency[name];
    card.history[name] = card.history[name].filter((each) => now - each.time < SPAN_S);
    if (latest) card.history[name].push({ time: now, ...latest });
    return drawLatency(title, card.history[name], latest, model.targets[name], now);
  });
  fill(card.charts, ...(model.task === "generate" ? charts : []));

  card.table.hidden = !groups.length;
  fill(card.rows, ...groups.map((group) => element("tr", "", ...Object.values(COLUMNS).map((cell) => element("td", "", cell(group))))));
  const notes = [
    model.reason && model.state !== "unloaded" && element("p", "problem", model.reason),
    model.state === "idle" && element("p", "", "No group is running. The next request starts one."),
    scaling && element("p", "", `Scaled ${ago(now - scaling.at)}, ${scaling.reason}`),
  ];
  fill(card.notes, ...notes.filter(Boolean));

  const isGiven = (name) => model.settings_given.includes(name);
  const names = Object.keys(settings).filter((name) => settings[name] !== null);
  const entries = names.sort((a, b) => isGiven(b) - isGiven(a) || a.localeCompare(b)).map((name) => {
    const value = JSON.stringify(settings[name]).slice(0, 200);
    return element("div", isGiven(name) ? "given" : "", element("dt", "", name), element("dd", "", value));
  });
  fill(card.settings, ...entries);
}

function describeChange({ kind, state, error, steps, started_at }, now) {
  const detail = error ?? (state === "running" ? steps.at(-1) : null);
  return `Last change: ${kind}, begun ${ago(now - started_at)}, ${state}${detail ? `: ${detail}` : ""}`;
}

export function drawFleet({ models, change, time }) {
  for (const name of cards.keys()) if (!models.some((model) => model.name === name)) cards.delete(name);
  for (const model of models) {
    if (!cards.has(model.name)) cards.set(model.name, makeCard(model.name));
    drawModel(cards.get(model.name), model, time);
  }
  const list = byId("fleet-models"), roots = models.map((model) => cards.get(model.name).root);
  if (roots.length !== list.children.length || roots.some((root, index) => root !== list.children[index])) list.replaceChildren(...roots);
  const line = Object.assign(byId("fleet-change"), { hidden: !change, className: { failed: "problem", done: "done" }[change?.state] ?? "note" });
  if (change) fill(line, describeChange(change, time));
}
